"""Decide which column of a label table holds the file, the label, the split and the group."""

import ast
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from vendimia.config.schema import suggestion
from vendimia.data.label_tables import Table
from vendimia.data.lookup import Files
from vendimia.data.names import (
    BOOKKEEPING_COLUMNS,
    FILE_COLUMNS,
    LABEL_COLUMNS,
    SPLIT_COLUMNS,
    is_picture,
    label_key,
    letters,
    listed,
    split_named,
)
from vendimia.data.records import TRAIN, VAL
from vendimia.errors import UserError

Columns = Mapping[str, Sequence[str]]
SAMPLE = 200  # rows by which a column is tried as the file's
_YES, _NO = {"1", "1.0", "true", "yes"}, {"0", "0.0", "false", "no", ""}
_SEPARATOR = re.compile(r"\s*[;,|+/]\s*|\s+")


def named(columns: Collection[str], wanted: str, role: str) -> str:
    """The heading that the setting `columns.ROLE` names."""
    for heading in (wanted, *columns):
        if heading in columns and label_key(heading) == label_key(wanted):
            return heading
    advice = suggestion(wanted, columns).removesuffix("?")
    raise UserError(f"columns.{role} is '{wanted}', but the table has no such column; {advice}.")


def known(columns: Collection[str], names: Sequence[str]) -> list[str]:
    """The headings that are among `names`, in that order of preference."""
    return [heading for name in names for heading in columns if letters(heading) == name]


def file_column(table: Table, files: Files) -> str | None:
    """The column whose cells match the most files. None if no column seems to name any."""
    folder, step = posixpath.dirname(table.name), max(1, len(table.numbers) // SAMPLE)
    usual, matched = known(table.columns, FILE_COLUMNS), {}
    for heading in dict.fromkeys([*usual, *table.columns]):
        cells = [cell for cell in table.columns[heading][::step] if cell]
        matched[heading] = {tuple(each) for each in files.find(cells, folder) if each}
        if heading in usual and 2 * len(matched[heading]) > len(set(cells)):
            return heading
    most = max(map(len, matched.values()), default=0)
    fitting = [heading for heading, matches in matched.items() if 2 * len(matches) > most]
    with_extension = [heading for heading, cells in table.columns.items() if any(map(is_picture, cells[::step]))]
    # Row numbers and class numbers match numbered files by chance.
    best = [h for h in fitting if h in with_extension] or with_extension[:1] or known(fitting, ["id"]) or fitting
    if len({frozenset(matched[heading]) for heading in best}) > 1:
        raise ambiguous(table.name, best, "file")
    return next(iter(best or usual), None)


def ambiguous(name: str, headings: Sequence[str], role: str) -> UserError:
    return UserError(
        f"In {name}, the columns {listed([repr(heading) for heading in headings])} could each be the {role}: "
        f"choose with --set columns.{role}=HEADING, or call that column '{role}'."
    )


def label_options(columns: Columns) -> list[list[str]]:
    """The readings that the label could have. Each is one heading, or the headings of one-hot columns."""
    flags = [heading for heading, cells in columns.items() if _values(cells) <= _YES | _NO]
    marks = [sum(cell.casefold() in _YES for cell in row) for row in zip(*(columns[h] for h in flags), strict=True)]
    if len(flags) == len(columns) > 1 and max(marks, default=0) == 1:  # where a class may be called anything
        return [flags]
    for names in (LABEL_COLUMNS[:2], LABEL_COLUMNS):
        if usual := [heading for heading in known(columns, names) if any(columns[heading])]:
            exact = [heading for heading in usual if heading.casefold() == "label"]
            return [[heading] for heading in exact or _distinct(columns, usual)]
    others = [
        h for h, cells in columns.items() if letters(h) not in BOOKKEEPING_COLUMNS and not _split_values(h, cells)
    ]
    flags = [heading for heading in flags if heading in others]
    categories = [heading for heading in others if _is_category(columns[heading])]
    rows = [sum(cell.casefold() in _YES for cell in row) for row in zip(*(columns[h] for h in flags), strict=True)]
    if len(flags) > 1 and (set(categories) <= set(flags) or rows.count(1) > 0.9 * len(rows)):
        return [flags]
    return [[heading] for heading in _distinct(columns, categories)]


def labels_in(columns: Columns, headings: Sequence[str]) -> list[list[str]]:
    """Each row's labels: none, one or several."""
    if len(headings) == 1:
        parsed = {cell: _labels_of(cell) for cell in set(columns[headings[0]])}
        return [parsed[cell] for cell in columns[headings[0]]]
    classes = [heading for heading in headings if letters(heading) not in ("unlabeled", "unlabelled")]
    rows = zip(*(columns[heading] for heading in classes), strict=True)
    return [[heading for heading, cell in zip(classes, row, strict=True) if cell.casefold() in _YES] for row in rows]


def joined_labels(labels: Collection[str], heading: str) -> set[str]:
    """Those such as `rot esca` or `rot;esca`, whose parts are labels too. In a column of tags, any with parts."""
    keys, is_taxonomy = set(map(label_key, labels)), len({len(re.split("[;|]", label)) for label in labels}) == 1

    def is_joined(label: str) -> bool:
        cuts = [[label[: gap.start()], label[gap.end() :]] for gap in _SEPARATOR.finditer(label)]
        if cuts and letters(heading) == "tags":
            return True
        if re.search("[;|]", label) and not is_taxonomy:
            return True
        return bool(cuts) and any(all(label_key(p) in keys for p in cut) for cut in [*cuts, _SEPARATOR.split(label)])

    return set(filter(is_joined, labels))


def split_options(columns: Columns) -> list[str]:
    """The headings that could be the split's: by their name, or else by their values."""
    by_values = [heading for heading, cells in columns.items() if _split_values(heading, cells)]
    by_name = [heading for heading in known(columns, SPLIT_COLUMNS) if any(columns[heading])]
    return known(by_values, SPLIT_COLUMNS)[:1] or by_values or by_name[:1]


def splits_in(heading: str, cells: Sequence[str]) -> list[str]:
    """Each row's split, or '' where the cell names none. A flag such as fastai's `is_valid` gives two splits."""
    flagged = split_named(letters(heading).removeprefix("is"))
    if flagged and _values(cells) <= _YES | _NO:
        other = VAL if flagged == TRAIN else TRAIN
        return [flagged if cell.casefold() in _YES else other if cell else "" for cell in cells]
    splits = {cell: split_named(cell) for cell in set(cells)}
    return [splits[cell] for cell in cells]


def is_same_partition(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two columns name the same classes, perhaps in other words."""
    pairs = {(label_key(a), label_key(b)) for a, b in set(zip(first, second, strict=True)) if a and b}
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _split_values(heading: str, cells: Sequence[str]) -> bool:
    if _values(cells) <= _YES | _NO:  # a bare `valid` may say whether the picture is any good
        return letters(heading) != "valid" and len(set(splits_in(heading, cells)) - {""}) > 1
    return 2 * sum(map(bool, splits_in(heading, cells))) > sum(map(bool, cells))


def _distinct(columns: Columns, headings: Sequence[str]) -> list[str]:
    """A class's number beside its name is no second label."""
    worded = [h for h in headings if not all(re.fullmatch(r"[-\d.]*", cell) for cell in set(columns[h]))]
    return [h for h in headings if h in worded or not any(is_same_partition(columns[h], columns[w]) for w in worded)]


def _is_category(cells: Sequence[str]) -> bool:
    values = _values(cells) - {""}
    is_measure = any(re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*", value) for value in values)
    return 2 <= len(values) <= max(2, sum(map(bool, cells)) / 2) and not is_measure


def _values(cells: Sequence[str]) -> set[str]:
    return {cell.casefold() for cell in set(cells)}


def _labels_of(cell: str) -> list[str]:
    """A cell may hold a list, as JSON, pandas or Label Studio writes it."""
    if cell.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            match ast.literal_eval(cell):
                case {"choices": [*labels]} | [*labels]:
                    return list(dict.fromkeys(map(str, labels)))
    return [cell] if cell else []
