"""From one label table, or one for each split, to the manifest's rows."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from vendimia.config.schema import Dataset, suggestion
from vendimia.data import columns as decide
from vendimia.data.label_tables import Table, parse
from vendimia.data.lookup import Files
from vendimia.data.names import GROUP_COLUMNS, LABEL_COLUMNS, label_key, listed, split_of_path
from vendimia.data.records import NO_LABEL, OK, TEST, VAL, SourceFile
from vendimia.errors import UserError

# More pictures than this with rows that disagree, and more than this share, are no slips of the hand.
MAX_CONFLICTS, MAX_CONFLICT_SHARE = 2, 0.01
NONE = "none"  # for `columns.split` and `columns.group`


class NamesNoFiles(UserError):
    """A table of something else, which is no mistake unless it was given as the source."""


@dataclass(frozen=True)
class Matched:
    """A table, with the file that each row names."""

    table: Table
    heading: str  # of the file column
    matches: list[list[str]]

    @classmethod
    def read(cls, data: bytes, name: str, files: Files, settings: Dataset, limit: int | None = None) -> Self:
        table = parse(data, name, lambda cell: bool(files.find([cell], name)[0]), limit)
        wanted = settings.columns.file
        heading = decide.named(table.columns, wanted or "") or decide.file_column(table, files)
        if heading is None or not table.numbers:
            seen = f"its columns are {listed([repr(each) for each in table.columns])}" if table.numbers else "no rows"
            raise NamesNoFiles(f"No column of {name} names pictures in or below its folder ({seen}).")
        return cls(table, heading, files.find(table.columns[heading], name))

    @cached_property
    def files(self) -> set[str]:
        return {file for matches in self.matches for file in matches}


def check_columns(tables: Sequence[Matched], settings: Dataset) -> None:
    """Each column that a setting names must be in some table."""
    headings = dict.fromkeys(heading for each in tables for heading in each.table.columns)
    for role, wanted in settings.columns.model_dump(exclude_none=True).items():
        if wanted and wanted != NONE and not decide.named(headings, wanted):
            advice = suggestion(wanted, headings).removesuffix("?") if tables else "clear the setting"
            raise UserError(f"columns.{role} is '{wanted}', but no label table has such a column; {advice}.")


class Rows:
    """The rows of all of a source's tables, one after another."""

    def __init__(self, tables: Sequence[Matched], settings: Dataset) -> None:
        self.tables, self.settings = tables, settings
        self.name = listed([each.table.name for each in tables], 3)
        self._origins = [(each, row) for each in tables for row in range(len(each.matches))]
        self._cells = [cell.replace("\\", "/") for each in tables for cell in each.table.columns[each.heading]]
        self.files = [next(iter(each.matches[row]), "") for each, row in self._origins]
        self.columns: dict[str, list[str]] = {}
        start, spelled = 0, dict[str, str]()
        for each in tables:
            usual = decide.known(each.table.columns, LABEL_COLUMNS)
            for heading, cells in each.table.columns.items():
                if heading != each.heading:
                    joint = spelled.setdefault("label" if usual == [heading] else label_key(heading), heading)
                    self.columns.setdefault(joint, [""] * len(self.files))[start : start + len(cells)] = cells
            start += len(each.matches)

    @cached_property
    def label_options(self) -> list[list[str]]:
        if wanted := self.settings.columns.label:
            return [[heading]] if (heading := decide.named(self.columns, wanted)) else []
        taken = {self._group, self.settings.columns.split}
        columns = {heading: cells for heading, cells in self._of_pictures.items() if heading not in taken}
        is_roboflows = posixpath.basename(self.tables[0].table.name) == "_classes.csv" and len(columns) > 1
        return decide.label_options(columns, is_one_hot=is_roboflows)

    def labelled(self) -> tuple[list[SourceFile], str]:
        """A row for each line that names a file, and how the tables were read."""
        headings = self._label_headings()
        labels = self._without_placeholders(decide.labels_in(self.columns, headings))
        self._check_files(labels)
        self._check_one_label(labels, headings)
        rows = [
            SourceFile(file=file or cell, label=each[0] if each else "", status=OK if each else NO_LABEL)
            for file, cell, each in zip(self.files, self._cells, labels, strict=True)
        ]
        with_labels = {each.table.name for (each, _), label in zip(self._origins, labels, strict=True) if label}
        how = self.fill_in(rows, headings, by_name=len(with_labels) > 1)
        if not any(row.split for row in rows) and self.settings.columns.split != NONE:
            how += _splits_from_folders(rows, [row.file for row in rows]) or _splits_from_folders(rows, self._cells)
        label = f"the label in '{headings[0]}'" if len(headings) == 1 else "a column for each class"
        how = [f"{self.name}, with the file in '{self.tables[0].heading}'", label, *how]
        # A line with neither a label nor a file behind it is a note or a total.
        return [row for row, file in zip(rows, self.files, strict=True) if row.label or file], ", ".join(how)

    def fill_in(self, rows: Sequence[SourceFile], labels: Sequence[str], *, by_name: bool) -> list[str]:
        """Give each row its split and group, and say where those came from. With `by_name`, a table's name counts."""
        how = []
        if heading := self._split_heading(labels):
            how.append(f"the split in '{heading}'")
            for at, (row, split) in enumerate(zip(rows, decide.splits_in(heading, self.columns[heading]), strict=True)):
                if (cell := self.columns[heading][at]) and not split and row.label and self.files[at]:
                    raise UserError(
                        f"{self._place(at)}: the split '{cell}' should be train, val, test or empty. "
                        f"If '{heading}' is no split, add --set columns.split={NONE}."
                    )
                row.split = split
        splits = {each.table.name: split_of_path(each.table.name) for each in self.tables}
        if by_name and any(splits.values()) and self.settings.columns.split != NONE:
            how.append("the split by table")
            for row, (each, _) in zip(rows, self._origins, strict=True):
                row.split = row.split or splits[each.table.name]
        if self._group:
            how.append(f"the group in '{self._group}'")
            for row, group in zip(rows, self.columns[self._group], strict=True):
                row.group = group
        return how

    def check_unambiguous(self, rows: Iterable[int] | None = None) -> None:
        for at in range(len(self.files)) if rows is None else rows:
            each, row = self._origins[at]
            if len(matches := each.matches[row]) > 1:
                raise UserError(
                    f"{self._place(at)}: '{self._cells[at]}' matches several files ({listed(matches, 3)}). "
                    "Write more of its path, or move the table into the folder that it describes."
                )

    def _without_placeholders(self, labels: list[list[str]]) -> list[list[str]]:
        """A competition's test.csv may give all of its pictures one dummy label."""
        given = defaultdict(set)
        for (each, _), label in zip(self._origins, labels, strict=True) if len(self.tables) > 1 else ():
            given[each.table.name].update(label)
        tests = [name for name in given if split_of_path(name) == TEST]
        if len(set().union(*(given[name] for name in tests))) != 1:
            return labels
        return [
            [] if each.table.name in tests else label for (each, _), label in zip(self._origins, labels, strict=True)
        ]

    @cached_property
    def _of_pictures(self) -> dict[str, list[str]]:
        """The columns without the rows of notes and totals, which would blur what each holds."""
        rows = [row for row, file in enumerate(self.files) if file] or range(len(self.files))
        return {heading: [cells[row] for row in rows] for heading, cells in self.columns.items()}

    @cached_property
    def _group(self) -> str | None:
        wanted = self.settings.columns.group
        usual = next(iter(decide.known(self.columns, GROUP_COLUMNS)), None)
        if wanted == NONE or (
            not wanted and usual and label_key(usual) == label_key(self.settings.columns.label or "")
        ):
            return None
        return decide.named(self.columns, wanted) if wanted else usual

    def _label_headings(self) -> list[str]:
        if len(self.label_options) > 1:
            options = [option[0] for option in self.label_options]
            if stray := decide.stray_mark(self.columns, options):
                at, heading = stray
                raise UserError(f"{self._place(at)}: '{self.columns[heading][at]}' in '{heading}' should be 0 or 1.")
            raise decide.ambiguous(self.name, options, "label")
        if not self.label_options:
            headings = listed([repr(each) for each in (self.tables[0].heading, *self.columns)])
            raise UserError(
                f"No column of {self.name} looks like a label ({headings}): name one with --set columns.label=HEADING."
            )
        return self.label_options[0]

    def _split_heading(self, labels: Sequence[str]) -> str | None:
        if wanted := self.settings.columns.split:
            return None if wanted == NONE else decide.named(self.columns, wanted)
        options = decide.split_options({h: cells for h, cells in self._of_pictures.items() if h not in labels})
        if len({tuple(decide.splits_in(heading, self._of_pictures[heading])) for heading in options}) > 1:
            raise decide.ambiguous(self.name, options, "split")
        return next(iter(options), None)

    def _place(self, at: int) -> str:
        each, row = self._origins[at]
        return each.table.place(row)

    def _check_files(self, labels: Sequence[Sequence[str]]) -> None:
        folders: dict[str, int] = {}  # for each file, the first row that gives it a folder
        self.check_unambiguous(at for at, each in enumerate(labels) if each)
        for at, (cell, file) in enumerate(zip(self._cells, self.files, strict=True)):
            if "\n" in "".join([cell, *labels[at]]):
                raise UserError(
                    f"{self._place(at)}: a cell runs over several lines; look for a quote that is not closed."
                )
            if labels[at] and not cell:
                raise UserError(f"{self._place(at)}: the label '{labels[at][0]}' has no file.")
            first = folders.setdefault(file, at) if file and "/" in cell else at
            if first != at and _folder(self._cells[first]) not in ("", _folder(cell)) and _folder(cell):
                raise UserError(
                    f"{self._place(at)}: '{cell}' and '{self._cells[first]}' both match only {file}: check that every "
                    "folder is here."
                )

    def _check_one_label(self, labels: Sequence[Sequence[str]], headings: Sequence[str]) -> None:
        unsupported = "Several labels for one picture are not supported yet: keep one"
        if (at := next((at for at, each in enumerate(labels) if len(each) > 1), None)) is not None:
            raise UserError(
                f"{self._place(at)} gives '{self._cells[at]}' the labels {listed(labels[at])}. {unsupported}"
                + (", or train on one column with --set columns.label=HEADING." if len(headings) > 1 else ".")
            )
        renamed = set(map(label_key, self.settings.rename))
        joined = decide.joined_labels({label for each in labels for label in each}, headings[0])
        for at, each in enumerate(labels if len(headings) == 1 else ()):
            if each and each[0] in joined and label_key(each[0]) not in renamed:
                raise UserError(
                    f"{self._place(at)}: '{each[0]}' looks like several labels. {unsupported}. "
                    "If it is a class of its own, list it in the setting 'rename'."
                )
        given: dict[str, set[str]] = defaultdict(set)
        for file, each in zip(self.files, labels, strict=True):
            given[file].update(each if file else ())
        several = [file for file, each in given.items() if len(set(map(label_key, each))) > 1]
        if len(several) > max(MAX_CONFLICTS, MAX_CONFLICT_SHARE * len(given)):
            raise UserError(
                f"{self.name} has rows with different labels for {len(several):,} pictures, such as {several[0]} "
                f"({listed(sorted(given[several[0]]))}). {unsupported} row for each."
            )


def _folder(cell: str) -> str:
    """The name of the folder that a cell puts its file in, if any."""
    return label_key(posixpath.basename(posixpath.dirname(posixpath.normpath(cell))))


def _splits_from_folders(rows: Sequence[SourceFile], paths: Sequence[str]) -> list[str]:
    """Where the table gives no split, its pictures may lie in `train/` and `test/`, unless those are classes."""
    keys = [(path.rpartition("/")[0], row.label) for row, path in zip(rows, paths, strict=True)]
    folders = {key: key[0].split("/") for key in set(keys) if key[1]}
    shared, splits = len(posixpath.commonprefix(list(folders.values()))), {}
    for (folder, label), parts in folders.items():
        parts = parts[shared:][::-1]
        if label in parts:
            parts.remove(label)
        splits[folder, label] = split_of_path("/".join(parts[::-1]))
    held_out, trained = ({key[1] for key in splits if (splits[key] in (VAL, TEST)) == side} for side in (True, False))
    if not held_out & trained:
        return []
    for row, key in zip(rows, keys, strict=True):
        row.split = splits.get(key, "")
    return ["the split by folder"]
