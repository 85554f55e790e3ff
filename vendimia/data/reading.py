"""Decide whether a source's folders or its label tables give the labels."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from vendimia.config.schema import Dataset
from vendimia.data import label_tables
from vendimia.data.columns import is_same_partition, labels_in
from vendimia.data.layouts import is_container, read_folders
from vendimia.data.lookup import Files
from vendimia.data.names import is_picture, listed
from vendimia.data.records import SPLITS, SYSTEM_FILE, SourceFile
from vendimia.data.table_rows import Matched, NamesNoFiles, Rows, split_of_table
from vendimia.errors import UserError
from vendimia.listing import is_system_file

Reading = tuple[list[SourceFile], str]  # the rows, and a phrase that says how they were read
MAX_LOOSE_FILES = 20  # more .txt or .json files than this are not tables, but notes on single pictures
# Kaggle's sample_submission.csv and a sorted folder's decisions.csv hold no one's labels.
_GUESSES = re.compile(r"submission|prediction|^decisions\.csv$", re.IGNORECASE)


def read_table(name: str, data: bytes, files: Files, settings: Dataset) -> Reading:
    return _from_tables([Matched.read(data, name, files, settings)], settings)


def read_listing(names: Sequence[str], read: Callable[[str], bytes], settings: Dataset) -> Reading:
    """A row for every file of a folder, archive or prefix. `read` gives a table's bytes."""
    part = posixpath.normpath((settings.part or ".").replace("\\", "/")).strip("/")
    if part in names:
        rows, how = read_table(part, read(part), Files(lambda: names), settings)
    else:
        prefix = "" if part == "." else f"{part}/"
        if not (inside := [name for name in names if name.startswith(prefix)]) and prefix:
            there = listed(list(dict.fromkeys(name.partition("/")[0] for name in names)))
            raise UserError(f"The setting 'part' is '{settings.part}', which is not in the source. It holds {there}.")
        rows, how = _read_part(inside, prefix, read, settings)
        names_inside = set(inside)
        rows += [SourceFile(file=name, status="outside the chosen part") for name in names if name not in names_inside]
    named = {row.file for row in rows}
    rest = [name for name in names if name not in named]
    return rows + [
        SourceFile(file=n, status=SYSTEM_FILE if is_system_file(n) else "not in the table") for n in rest
    ], how


def _read_part(names: Sequence[str], prefix: str, read: Callable[[str], bytes], settings: Dataset) -> Reading:
    tables, problems = ([], []) if settings.layout else _find_tables(names, read, settings)
    try:
        rows, how = read_folders(names, settings.layout, prefix)
    except UserError as error:
        rows, how = [], ""
        problems.append(error)
    classes = {row.file: row.label for row in rows if row.label}
    has_classes = len(set(classes.values())) > 1
    labelled = [table for table in tables if has_classes and _differs(Rows([table], settings), classes)]
    if tables and (settings.columns.label or not has_classes) and (not classes or Rows(tables, settings).label_options):
        return _from_tables(tables, settings)
    if labelled and all(is_container(classes[file]) for table in labelled for file in table.files & classes.keys()):
        return _from_tables(tables, settings)
    if labelled:
        name = labelled[0].table.name
        raise UserError(
            f"The folders ({listed(sorted(set(classes.values())), 4)}) and {name} label the pictures differently. "
            f"Choose with --set layout=classes for the folders, or --set part={name} for the table."
        )
    if problems and not has_classes:
        raise problems[0]
    return rows, how + _add_splits_and_groups(rows, tables, settings)


def _find_tables(
    names: Sequence[str], read: Callable[[str], bytes], settings: Dataset
) -> tuple[list[Matched], list[UserError]]:
    """The tables that name pictures here, and what is wrong with those that seem meant to."""
    stems = {name.rpartition(".")[0] for name in names if is_picture(name)}
    candidates = [
        name
        for name in names
        if name.lower().endswith(label_tables.SUFFIXES)
        and not (is_system_file(name) or _GUESSES.search(posixpath.basename(name)) or name.rpartition(".")[0] in stems)
    ]
    loose = Counter(suffix for name in candidates if (suffix := name.lower().rpartition(".")[2]) in ("txt", "json"))
    files, tables, problems = Files(lambda: names), [], []
    for name in candidates:
        suffix = name.lower().rpartition(".")[2]
        try:
            if loose[suffix] > MAX_LOOSE_FILES:
                continue
            table = Matched.read(read(name), name, files, settings)
            # Text that mentions a picture, or class numbers that match numbered files, make no table of them.
            if 2 * sum(map(bool, table.matches)) > len(table.matches) and len(table.files) > 1:
                tables.append(table)
            elif suffix != "txt" and any(map(is_picture, cells := table.table.columns[table.heading])):
                missing = next(cell for cell, found in zip(cells, table.matches, strict=True) if not found)
                raise UserError(f"Most files that {name} names are not in the source, such as '{missing}'.")
        except UserError as error:
            if suffix != "txt" and not isinstance(error, NamesNoFiles):
                problems.append(error)
    return tables, problems


def _differs(table: Rows, classes: Mapping[str, str]) -> bool:
    """Whether the table has labels, and they are not those of the class folders."""
    folders = [classes.get(file, "") for file in table.files]
    options = [["+".join(each) for each in labels_in(table.columns, option)] for option in table.label_options]
    return bool(options) and not (any(folders) and any(is_same_partition(folders, labels) for labels in options))


def _from_tables(tables: Sequence[Matched], settings: Dataset) -> Reading:
    if _overlapping(tables):
        by_split = [each for each in tables if split_of_table(each.table.name)]
        tables = by_split if len({split_of_table(each.table.name) for each in by_split}) > 1 else tables
    if pair := _overlapping(tables):
        readings = [_from_tables([each], settings) for each in tables]
        if all(_is_same(readings[0][0], rows) for rows, _ in readings):
            return min(readings, key=lambda reading: all(row.label.isdigit() for row in reading[0]))
        first, second = (each.table.name for each in pair)
        raise UserError(f"{first} and {second} list the same pictures differently: choose, as with --set part={first}.")
    joint = Rows(tables, settings)
    rows, how = joint.labelled()
    return rows, f"{joint.name}, with {how}"


def _overlapping(tables: Sequence[Matched]) -> tuple[Matched, Matched] | None:
    """Two tables that share more pictures than a slip explains."""
    owners: dict[str, int] = {}
    for number, table in enumerate(tables):
        shared = Counter(owners.setdefault(file, number) for file in table.files)
        for other, count in sorted(shared.items()):
            if other != number and count > len(table.files) / 10:
                return tables[other], table
    return None


def _is_same(*readings: Sequence[SourceFile]) -> bool:
    """Apart from the words for the classes."""
    first, second = (sorted((row.file, row.split, row.group, row.label) for row in rows) for rows in readings)
    return [row[:3] for row in first] == [row[:3] for row in second] and is_same_partition(
        [row[3] for row in first], [row[3] for row in second]
    )


def _add_splits_and_groups(rows: Sequence[SourceFile], tables: Sequence[Matched], settings: Dataset) -> str:
    """Tables that agree with the class folders may still say what is held out, and what belongs together."""
    by_file, said = {row.file: row for row in rows}, []
    for table in tables:
        joint = Rows([table], settings)
        given = [SourceFile(file=file, label=by_file[file].label if file else "") for file in joint.files]
        labels = [heading for option in joint.label_options for heading in option]
        how = joint.fill_in(given, labels, by_name=True) + joint.group_description
        said += [f"; {table.table.name} gives {' and '.join(how)}"] if how else []
        for each in given:
            if each.label:
                row = by_file[each.file]
                row.split = max(row.split, each.split, key=("", *SPLITS).index)  # what anything holds out stays so
                row.group = row.group or each.group
    return "".join(said[:3])
