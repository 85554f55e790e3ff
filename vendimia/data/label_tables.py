"""A CSV of labels, as spreadsheets and people save it."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from vendimia.data.names import letters, split_named
from vendimia.data.records import SourceFile
from vendimia.errors import UserError
from vendimia.tables import from_text

MAX_BYTES = 512 * 2**20
_HEADER_WITHIN = 50
# For each column, its names in order of preference.
_COLUMNS = {
    "file": ("file", "filepath", "imagepath", "path", "filename", "image", "imagename", "picture", "photo"),
    "label": ("label", "labels", "class", "classname", "category"),
    "group": ("group", "groupid"),
    "split": ("split", "subset"),
}


def read_labels(data: bytes, name: str) -> list[SourceFile]:
    """A row for each line that names a file. Every cell is text: `NA` and `007` are labels."""
    if len(data) > MAX_BYTES:
        raise UserError(f"{name} is larger than {MAX_BYTES // 2**20} MiB, the limit for a label file.")
    try:
        return list(_rows(data.decode("utf-8-sig"), name))
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text: save it again as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise UserError(f"{name} is not well-formed CSV ({error}): look for a quote that is not closed.") from None


def _rows(text: str, name: str) -> Iterator[SourceFile]:
    delimiter, header_line, header = _find_header(text, name)
    columns = _columns(header)
    width = max(index for index, cell in enumerate(header) if cell.strip()) + 1
    reader = _reader(text, delimiter)
    for cells in reader:
        if reader.line_num <= header_line or _columns(cells) == columns:
            continue
        where = f"{name}, line {reader.line_num}"
        values = {key: from_text(cells[at].strip()) if at < len(cells) else "" for key, at in columns.items()}
        if not values["file"] and not values["label"]:
            continue
        if not values["file"]:
            raise UserError(f"{where}: the label '{values['label']}' has no file.")
        if any("\n" in value for value in values.values()):
            raise UserError(f"{where}: a cell runs over several lines; look for a quote that is not closed.")
        if len(cells) > len(header) and any(cell.strip() for cell in cells[width:]):
            raise UserError(f"{where} has more cells than the header: quote any cell that holds '{delimiter}'.")
        split = split_named(values.get("split", ""))
        if values.get("split") and not split:
            raise UserError(f"{where}: the split '{values['split']}' should be train, val, test or empty.")
        yield SourceFile(
            file=values["file"].replace("\\", "/"),
            label=values["label"],
            group=values.get("group", ""),
            split=split,
            status="ok" if values["label"] else "no label",
        )


def _reader(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)


def _columns(cells: list[str]) -> dict[str, int]:
    if len(cells) > 1000 or any("." in cell for cell in cells[:1]):  # a file name: no need to look further
        return {}
    words = [letters(cell) for cell in cells]
    found = {key: next((words.index(n) for n in names if n in words), None) for key, names in _COLUMNS.items()}
    return {key: index for key, index in found.items() if index is not None}


def _find_header(text: str, name: str) -> tuple[str, int, list[str]]:
    """The header is the first line that has both needed columns, which also tells the separator."""
    for number, line in zip(range(1, _HEADER_WITHIN + 1), io.StringIO(text, newline=None), strict=False):
        for delimiter in ",;\t|":
            cells: list[str] = next(_reader(line, delimiter), [])
            columns = _columns(cells)
            if {"file", "label"} <= columns.keys():
                for index in columns.values():
                    if sum(cell.strip().lower() == cells[index].strip().lower() for cell in cells) > 1:
                        raise UserError(f"{name} has two columns called '{cells[index].strip()}': keep one.")
                return delimiter, number, cells
    raise UserError(f"{name} has no header line with the columns 'file' and 'label'.")
