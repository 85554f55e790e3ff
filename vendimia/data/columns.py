"""Decide which column of a label table holds the file, the label, the split and the group."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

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
# As numbers in any format, and as Excel's words in some languages.
_YES = re.compile(r"1([.,]0+)?(e\+?0+)?|true|yes|y|x|verdadeiro|verdadero|vero|vrai|wahr", re.IGNORECASE)
_NO = re.compile(r"0([.,]0+)?(e\+?0+)?|false|no|n|falso|faux|falsch|", re.IGNORECASE)
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_SEPARATOR = re.compile(r"\s*[;,|+/]\s*|\s+")


def named(columns: Collection[str], wanted: str) -> str | None:
    """The heading that a setting names, in any letter case."""
    return wanted if wanted in columns else next((h for h in columns if label_key(h) == label_key(wanted)), None)


def known(columns: Collection[str], names: Sequence[str]) -> list[str]:
    """The headings that are among `names`, in that order of preference."""
    return [heading for name in names for heading in columns if letters(heading) == name]


def file_column(table: Table, files: Files) -> str | None:
    """The column whose cells match the most files. None if no column seems to name any."""
    step, usual = max(1, len(table.numbers) // SAMPLE), known(table.columns, FILE_COLUMNS)
    matches, counts = {}, {}
    for heading in dict.fromkeys([*usual, *table.columns]):
        matches[heading] = tuple(map(tuple, files.find(cells := table.columns[heading][::step], table.name)))
        counts[heading] = len(set(matches[heading]) - {()})
        if heading in usual and 2 * counts[heading] > len(set(cells) - {""}):
            return heading
    fitting = [heading for heading, count in counts.items() if 2 * count > max(counts.values())]
    with_extension = [heading for heading, cells in table.columns.items() if any(map(is_picture, cells[::step]))]
    # Row numbers match numbered files by chance. pandas writes them without a heading.
    titled = [heading for heading in fitting if not heading.isdigit()]
    best = [h for h in fitting if h in with_extension] or with_extension[:1] or titled or fitting
    if len({matches[heading] for heading in best}) > 1:
        raise ambiguous(table.name, best, "file")
    return next(iter(best or usual), None)


def ambiguous(name: str, headings: Sequence[str], role: str) -> UserError:
    return UserError(
        f"In {name}, the columns {listed([repr(heading) for heading in headings])} could each be the {role}: "
        f"choose with --set columns.{role}=HEADING, or call that column '{role}'."
    )


def label_options(columns: Columns, *, is_one_hot: bool = False) -> list[list[str]]:
    """The readings that the label could have. Each is one heading, or the headings of one-hot columns."""
    if is_one_hot or (len(columns) > 1 and _marks(columns, list(columns)) == {1}):  # a class may be called anything
        return [list(columns)]
    for names in (LABEL_COLUMNS[:2], LABEL_COLUMNS):
        if usual := [heading for heading in known(columns, names) if any(columns[heading])]:
            exact = [heading for heading in usual if heading.casefold() == "label"]
            return [[heading] for heading in exact or _distinct(columns, usual)]
    others = [h for h in columns if letters(h) not in BOOKKEEPING_COLUMNS and not _is_split(h, columns[h])]
    flags = [heading for heading in others if _is_flag(columns[heading])]
    categories = [heading for heading in others if _is_category(columns[heading])]
    marks = _marks(columns, flags)
    if len(flags) > 1 and (marks == {1} or (max(marks, default=0) > 1 and set(categories) <= set(flags))):
        return [flags]
    return [[heading] for heading in _distinct(columns, categories)]


def _marks(columns: Columns, headings: Sequence[str]) -> set[int]:
    """How many of these columns a row marks, if all are flags. A few unmarked rows are unlabelled, and not counted."""
    if not all(_is_flag(columns[heading]) for heading in headings):
        return set()
    rows = [sum(_is_yes(cell) for cell in row) for row in zip(*(columns[h] for h in headings), strict=True)]
    return set(rows) - ({0} if rows.count(0) < len(rows) / 10 else set())


def stray_mark(columns: Columns, headings: Sequence[str]) -> tuple[int, str] | None:
    """The row and heading of a cell that keeps these columns from being one-hot, if it is one of very few."""
    strays = [(row, h) for h in headings for row, cell in enumerate(columns[h]) if not _is_mark(cell)]
    return strays[0] if 0 < len(strays) <= len(columns[headings[0]]) / 10 else None


def labels_in(columns: Columns, headings: Sequence[str]) -> list[list[str]]:
    """Each row's labels: none, one or several."""
    if len(headings) == 1:
        parsed = {cell: _labels_of(cell) for cell in set(columns[headings[0]])}
        return [parsed[cell] for cell in columns[headings[0]]]
    classes = [heading for heading in headings if letters(heading) not in ("unlabeled", "unlabelled")]
    rows = zip(*(columns[heading] for heading in classes), strict=True)
    return [[heading for heading, cell in zip(classes, row, strict=True) if _is_yes(cell)] for row in rows]


def joined_labels(labels: Collection[str], heading: str) -> set[str]:
    """Those such as `rot esca`, whose parts are labels too, or `rot;esca`. In a column of tags, any with parts."""
    keys, lists = set(map(label_key, labels)), [re.split("[;|]", label) for label in labels]
    places = {(part, at) for parts in lists for at, part in enumerate(parts)}
    is_taxonomy = len(set(map(len, lists))) == 1 and len(places) == len(dict(places))

    def is_joined(label: str) -> bool:
        cuts = [[label[: gap.start()], label[gap.end() :]] for gap in _SEPARATOR.finditer(label)]
        return bool(cuts) and (
            letters(heading) == "tags"
            or bool(re.fullmatch(r"\d+( \d+)+", label))
            or (bool(re.search("[;|]", label)) and not is_taxonomy)
            or any(label_key(part) in keys for part in re.split(r",(?! )", label) if part != label)
            or any(all(label_key(part) in keys for part in cut) for cut in [*cuts, _SEPARATOR.split(label)])
        )

    return set(filter(is_joined, labels))


def split_options(columns: Columns) -> list[str]:
    """The headings that could be the split's: by their name, or else by their values."""
    by_values = [heading for heading, cells in columns.items() if _is_split(heading, cells)]
    flags = [heading for heading in columns if letters(heading).startswith("is") and _flagged(heading)]
    by_name = [heading for heading in (*known(columns, SPLIT_COLUMNS), *flags) if any(columns[heading])]
    return known(by_values, SPLIT_COLUMNS)[:1] or by_values or by_name[:1]


def splits_in(heading: str, cells: Sequence[str]) -> list[str]:
    """Each row's split, or '' where the cell names none. A flag such as fastai's `is_valid` gives two splits."""
    if (flagged := _flagged(heading)) and _is_flag(cells):
        other = VAL if flagged == TRAIN else TRAIN
        return [flagged if _is_yes(cell) else other if cell else "" for cell in cells]
    splits = {cell: split_named(cell) for cell in set(cells)}
    return [splits[cell] for cell in cells]


def is_same_partition(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two columns name the same classes, perhaps in other words."""
    pairs = {(label_key(a), label_key(b)) for a, b in set(zip(first, second, strict=True)) if a and b}
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _flagged(heading: str) -> str:
    return split_named(letters(heading).removeprefix("is"))


def _is_flag(cells: Sequence[str]) -> bool:
    return all(map(_is_mark, set(cells)))


def _is_mark(cell: str) -> bool:
    return bool(_YES.fullmatch(cell) or _NO.fullmatch(cell))


@lru_cache(maxsize=64)
def _is_yes(cell: str) -> bool:
    return bool(_YES.fullmatch(cell))


def _is_split(heading: str, cells: Sequence[str]) -> bool:
    """A bare `valid`, as a heading or a value, may only say whether the picture is any good."""
    if _is_flag(cells):
        return letters(heading) != "valid" and bool(set(splits_in(heading, cells)) - {"", TRAIN})
    values = _values(cells) - {""}
    splits = set(map(split_named, values)) if len(values) <= 12 else set()
    return len(splits - {""}) > 1 or (len(splits) == 1 and "" not in splits and values != {"valid"})


def _distinct(columns: Columns, headings: Sequence[str]) -> list[str]:
    """A class's number beside its name is no second label."""
    worded = [h for h in headings if not all(re.fullmatch(r"[-\d.]*", cell) for cell in set(columns[h]))]
    return [h for h in headings if h in worded or not any(is_same_partition(columns[h], columns[w]) for w in worded)]


def _is_category(cells: Sequence[str]) -> bool:
    return 2 <= len(_values(cells) - {""}) <= max(2, sum(map(bool, cells)) / 2)


def _values(cells: Sequence[str]) -> set[str]:
    return {cell.casefold() for cell in set(cells)}


def _labels_of(cell: str) -> list[str]:
    """A cell may hold a list, as JSON, pandas, NumPy or Label Studio writes it."""
    with suppress(ValueError, RecursionError):
        match json.loads(cell) if cell.startswith(("[", "{")) else None:
            case {"choices": [*labels]} | [*labels]:
                return list(dict.fromkeys(map(str, labels)))
    if re.fullmatch(r"\[.*]|[({]['\"].*[)}]", cell):
        quoted = ["".join(groups) for groups in _QUOTED.findall(cell.removeprefix("{'choices':"))]
        return list(dict.fromkeys(quoted or re.split(r",\s*|(?<=\d)\s+(?=\d)", cell[1:-1].strip())))
    return [cell] if cell else []
