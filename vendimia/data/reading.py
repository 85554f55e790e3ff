"""Decide whether a source's folders or its label tables give the labels."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from vendimia.config.schema import Dataset
from vendimia.data import label_tables
from vendimia.data.columns import is_same_partition, labels_in
from vendimia.data.layouts import DOCUMENTATION, read_folders, read_heap
from vendimia.data.lookup import Files
from vendimia.data.names import is_picture, label_key, listed, split_of_path
from vendimia.data.records import NONE, OK, SPLITS, SYSTEM_FILE, SourceFile
from vendimia.data.table_rows import Matched, NamesNoFiles, Rows, check_columns
from vendimia.errors import UserError
from vendimia.listing import is_system_file

Reading = tuple[list[SourceFile], str]  # the rows, and a phrase that says how they were read
MAX_LOOSE_FILES = 20  # more .txt or .json files than this are not tables, but notes on single pictures
# Kaggle's sample_submission.csv and a sorted folder's decisions.csv hold no one's labels.
_GUESSES = re.compile(r"submission|^sample[-_ ]?(sub|sol)|^(predictions?|decisions)\.", re.IGNORECASE)
_GUESSED_COLUMNS = re.compile(rb"label\W+confidence\W+(reason|status)")  # nor does what `queue` and `predict` print


def read_table(name: str, data: bytes, files: Files, settings: Dataset) -> Reading:
    check_columns(tables := [Matched.read(data, name, files, settings)], settings)
    return _from_tables(tables, settings)


def read_listing(names: Sequence[str], read: Callable[[str], bytes], settings: Dataset) -> Reading:
    """A row for every file of a folder, archive or prefix. `read` gives a table's bytes."""
    part = posixpath.normpath((settings.part or ".").replace("\\", "/")).strip("/")
    prefix = "" if part == "." or part in names else f"{part}/"
    inside = [name for name in names if name.startswith(prefix)]
    if prefix and not inside:
        there = listed(list(dict.fromkeys(name.partition("/")[0] for name in names)))
        raise UserError(f"The setting 'part' is '{settings.part}', which is not in the source. It holds {there}.")
    if part in names:
        rows, how = read_table(part, read(part), Files(lambda: names), settings)
    elif settings.classes:
        rows, how = _read_heap(inside, read, settings)
    else:
        rows, how = _read_part(inside, prefix, read, settings)
    named = {row.file for row in rows}
    for name in names:
        if name not in named:
            status = "not in the table" if name.startswith(prefix) else "outside the chosen part"
            rows.append(SourceFile(file=name, status=SYSTEM_FILE if is_system_file(name) else status))
    return rows, how


def _read_part(names: Sequence[str], prefix: str, read: Callable[[str], bytes], settings: Dataset) -> Reading:
    tables, unrelated = _find_tables(names, read, settings)
    check_columns(tables, settings)
    if settings.columns.label and not settings.layout:
        return _from_tables(tables, settings)
    try:
        rows, how = read_folders(names, settings.layout, prefix)
    except UserError as error:
        if not tables:
            raise UserError(" ".join(map(str, [*unrelated[:1], error]))) from None
        return _from_tables(tables, settings)
    classes = {row.file: row.label for row in rows if row.label}
    views = [Rows([table], settings) for table in tables]
    if len(set(classes.values())) < 2 and not settings.layout:
        if any(view.label_options for view in views):
            return _from_tables(tables, settings)
        if unrelated:
            raise unrelated[0]
    for view in () if settings.layout else views:
        if _contradicts(view, classes):
            raise UserError(
                f"The folders ({listed(sorted(set(classes.values())), 4)}) and {view.name} label the pictures "
                f"differently. Choose with --set layout=classes for the folders, or --set part={view.name}."
            )
    return rows, how + _complete(rows, views)


def _read_heap(names: Sequence[str], read: Callable[[str], bytes], settings: Dataset) -> Reading:
    """A heap's folders and tables are of anything, so only those that use the classes' names give labels."""
    known = set(map(label_key, (*settings.classes, *settings.rename, *settings.rename.values(), NONE)))
    tables = _find_tables(names, read, settings.model_copy(update={"layout": "classes"}))[0]
    check_columns(tables, settings)

    def has_labels(table: Matched) -> bool:
        view = Rows([table], settings)
        values = (
            each for option in view.label_options for labels in labels_in(view.columns, option) for each in labels
        )
        return any(settings.columns.label or label_key(value) in known for value in values)

    tables = [] if settings.layout else list(filter(has_labels, tables))
    rows, how = _from_tables(tables, settings) if tables else ([], "")
    in_table = {row.file for row in rows if row.label}
    others = read_heap([name for name in names if name not in in_table], known)
    groups = {row.file: row.group for row in rows}
    for row in others:
        row.group = groups.get(row.file, "")
    sources = [how] * bool(how) + ["folders with a class's name"] * any(row.label for row in others)
    how = f"a heap, with labels from {' and from '.join(sources)}" if sources else "a heap without labels"
    return [row for row in rows if row.label] + others, how


def _find_tables(
    names: Sequence[str], read: Callable[[str], bytes], settings: Dataset
) -> tuple[list[Matched], list[UserError]]:
    """The tables that name pictures here, and why other CSVs are none. A broken one stops the run."""
    candidates = [name for name in names if name.lower().endswith(label_tables.SUFFIXES) and not is_system_file(name)]
    counts = Counter(name.lower().rpartition(".")[2] for name in candidates)
    stems = {name.rpartition(".")[0] for name in names if is_picture(name)} if len(candidates) > MAX_LOOSE_FILES else ()
    files, tables, unrelated = Files(lambda: names), [], list[UserError]()
    for name in candidates:
        stem, _, suffix = name.rpartition(".")
        is_loose = suffix.lower() in ("txt", "json") and counts[suffix.lower()] > MAX_LOOSE_FILES
        if is_loose or stem in stems or _GUESSES.search(posixpath.basename(name)):
            continue
        if _GUESSED_COLUMNS.search((data := read(name))[:200].replace(b"\0", b"")):
            continue
        try:
            tables += _as_table(data, name, files, settings)
        except NamesNoFiles as error:
            unrelated += [error] if suffix.lower() == "csv" else []
        except UserError as error:
            is_meant = suffix.lower() != "txt" and label_tables.mentions_pictures(data)
            if (is_meant or suffix.lower() == "csv") and not settings.layout:
                raise UserError(f"{error} To go by the folders alone, add --set layout=classes.") from None
    return tables, unrelated


def _as_table(data: bytes, name: str, files: Files, settings: Dataset) -> list[Matched]:
    """Text that mentions a picture, or class numbers that match numbered files, make no table of them."""
    if len(data) > 2**20:  # a large table of something else is told by its start
        Matched.read(data, name, files, settings, limit=500)
    table = Matched.read(data, name, files, settings)
    if 2 * sum(map(bool, table.matches)) > len(table.matches) and len(table.files) > 1:
        is_of_figures = all(not DOCUMENTATION.isdisjoint(file.lower().split("/")) for file in table.files)
        return [] if is_of_figures and len(table.files) < len(files.pictures) / 2 else [table]
    missing = [c for c, found in zip(table.table.columns[table.heading], table.matches, strict=True) if not found]
    if any(map(is_picture, missing)) and Rows([table], settings).label_options:
        raise UserError(f"Most files that {name} names are not in the source, such as '{missing[0]}'.")
    return []


def _contradicts(table: Rows, classes: Mapping[str, str]) -> bool:
    """Whether the table has labels that are not the class folders', for their pictures or for more than they hold."""
    folders = [classes.get(file, "") for file in table.files]
    if not any(folders):
        return bool(table.label_options) and len(folders) > len(classes) and not _class_column(table, classes)
    options = (["+".join(each) for each in labels_in(table.columns, option)] for option in table.label_options)
    return not all(is_same_partition(folders, labels) for labels in options)


def _class_column(table: Rows, classes: Mapping[str, str]) -> list[str]:
    """The cells of the column, if any, that holds the names of several of the classes and nothing else."""
    known = set(map(label_key, set(classes.values())))
    for heading in [option[0] for option in table.label_options]:
        values = set(map(label_key, set(table.columns[heading]))) - {""}
        if len(values) > 1 and values <= known:
            return table.columns[heading]
    return []


def _from_tables(tables: Sequence[Matched], settings: Dataset) -> Reading:
    views = [Rows([table], settings) for table in tables] if len(tables) > 1 else []
    # A list such as holdout.txt only says what is held out. Kaggle's test.csv has some of train.csv's columns.
    headings = {heading for view in views if view.label_options for heading in view.columns}
    lists = [view for view in views if headings and headings.isdisjoint(view.columns)]
    tables = [table for table in tables if all(table is not view.tables[0] for view in lists)]
    if _overlapping(tables):
        by_split = [each for each in tables if split_of_path(each.table.name)]
        tables = by_split if len({split_of_path(each.table.name) for each in by_split}) > 1 else tables
    if pair := _overlapping(tables):
        readings = [_from_tables([each], settings) for each in tables]
        if not all(_is_same(readings[0][0], rows) for rows, _ in readings):
            first, second = (each.table.name for each in pair)
            raise UserError(f"{first} and {second} list the same pictures differently: add --set part={first}.")
        rows, how = min(readings, key=lambda reading: all(row.label.isdigit() for row in reading[0]))
    else:
        rows, how = Rows(tables, settings).labelled()
    return rows, how + _complete(rows, lists)


def _overlapping(tables: Sequence[Matched]) -> tuple[Matched, Matched] | None:
    """Two tables that share more pictures than a slip explains."""
    owners: dict[str, int] = {}
    for number, table in enumerate(tables if len(tables) > 1 else ()):
        shared = Counter(owners.setdefault(file, number) for file in table.files)
        for other, count in sorted(shared.items()):
            if other != number and count > len(table.files) / 10:
                return tables[other], table
    return None


def _is_same(*readings: Sequence[SourceFile]) -> bool:
    """Apart from the words for the classes."""
    first, second = (sorted((row.file, row.split, row.group, row.label) for row in rows) for rows in readings)
    is_aligned = [row[:3] for row in first] == [row[:3] for row in second]
    return is_aligned and is_same_partition([row[3] for row in first], [row[3] for row in second])


def _complete(rows: Sequence[SourceFile], tables: Sequence[Rows]) -> str:
    """Take from further tables what is held out, what belongs together, and labels for pictures in no class folder."""
    by_file, classes, used = defaultdict(list), {row.file: row.label for row in rows if row.label}, []
    for row in rows if tables else ():
        by_file[row.file].append(row)
    for table in tables:
        labels = _class_column(table, classes) or [""] * len(table.files)
        given = [
            SourceFile(file=f, label=classes.get(f) or label) for f, label in zip(table.files, labels, strict=True)
        ]
        how = table.fill_in(given, [heading for option in table.label_options for heading in option], by_name=True)
        added = {each.file for each in given if each.label and each.file} - classes.keys()
        if any(each.label for each in given) and (how or added):
            table.check_unambiguous()
            used.append(table.name)
        for each in given:
            for row in by_file[each.file] if each.label else ():
                if each.file in added:
                    row.label, row.status, row.split = each.label, OK, split_of_path(posixpath.dirname(row.file))
                row.split = max(row.split, each.split, key=("", *SPLITS).index)  # what anything holds out stays so
                row.group = row.group or each.group
    return f", and from {listed(used, 3)}" if used else ""
