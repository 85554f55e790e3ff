"""Parse a label table, as spreadsheets and labelling tools save it, into named columns of text."""

import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from vendimia.data.names import KNOWN_COLUMNS, LABEL_COLUMNS, is_picture, label_key, letters, usual_spellings
from vendimia.errors import UserError
from vendimia.tables import from_text

SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
MAX_BYTES = 512 * 2**20
MAX_COLUMNS = 5000
_HEADER_WITHIN = 50
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference
_OTHER_SCRIPT = re.compile(r"[^\x00-\x7f]{3}")  # which no Western word has, but Cyrillic or Chinese read as one

Line = tuple[int, list[str]]  # its number in the file, and its cells


@dataclass(frozen=True)
class Table:
    name: str  # its path in the source
    columns: dict[str, list[str]]  # by heading; without a header, by number from 1
    numbers: list[int]  # each row's line, or its entry of a JSON list

    def place(self, row: int) -> str:
        return f"{self.name}, {'entry' if self.name.lower().endswith('.json') else 'line'} {self.numbers[row]}"


def parse(data: bytes, name: str, names_file: Callable[[str], bool], limit: int | None = None) -> Table:
    """Every cell is text, so `NA` and `007` are labels.

    `names_file` tells a row from a header in unknown words. With `limit`, only that many lines are read.
    """
    if len(data) > MAX_BYTES:
        raise UserError(f"{name} is larger than {MAX_BYTES // 2**20} MiB, the limit for a label table.")
    text = _text(data, name)
    try:
        if name.lower().endswith(".json"):
            return _from_records(name, enumerate(found if isinstance(found := json.loads(text), list) else [], 1))
        if name.lower().endswith((".jsonl", ".ndjson")):
            return _from_records(name, islice(_json_lines(text, name), limit))
        return _from_lines(name, text, names_file, limit)
    except csv.Error as error:
        raise UserError(f"{name} is not well-formed CSV ({error}): look for a quote that is not closed.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not well-formed JSON: {error}.") from None


def mentions_pictures(data: bytes) -> bool:
    return any(map(is_picture, re.findall(r"\.\w+", data[: 2**16].decode("latin-1"))))


def _text(data: bytes, name: str) -> str:
    from charset_normalizer import from_bytes

    # No reading is dropped for looking odd, or UTF-8 with mixed scripts would lose to Windows-1252.
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    best = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if best is None or (best.encoding == "cp1252" and _OTHER_SCRIPT.search(str(best))):
        raise UserError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252: save it again as 'CSV UTF-8'.")
    return str(best)


def _from_lines(name: str, text: str, names_file: Callable[[str], bool], limit: int | None) -> Table:
    delimiter = max(",;\t|", key=lambda each: _regularity(islice(_lines(text, each), 2 * _HEADER_WITHIN)))
    lines = list(islice(_lines(text, delimiter), limit))
    if lines and all(len(cells) == 1 and is_picture(cells[0].rpartition(" ")[0]) for _, cells in lines):
        lines = [(number, cells[0].rsplit(" ", 1)) for number, cells in lines]  # ImageNet's `cat/1.jpg 0`
    at = _header_at([cells for _, cells in lines[:_HEADER_WITHIN]], names_file)
    header = lines[at][1] if at >= 0 else [""] * max((len(cells) for _, cells in lines), default=0)
    words = [cell.casefold() for cell in header]
    rows = [line for line in lines[at + 1 :] if [cell.casefold() for cell in line[1]] != words]
    for number, cells in rows:
        if any(cells[len(header) :]):
            raise UserError(
                f"{name}, line {number} has more cells than the header: quote any cell that holds '{delimiter}'."
            )
    _check_width(name, len(header))
    columns: dict[str, list[str]] = {}
    for index, heading in enumerate(header):
        if heading.casefold() in words[:index] and letters(heading) in KNOWN_COLUMNS - {"id"}:
            raise UserError(f"{name} has two columns called '{heading}': keep one.")
        key = heading if heading and heading not in columns else str(index + 1)
        columns[key] = [from_text(cells[index]) if index < len(cells) else "" for _, cells in rows]
    return Table(name, columns, [number for number, _ in rows])


def _lines(text: str, delimiter: str) -> Iterator[Line]:
    reader, number = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            yield number, stripped
        number = reader.line_num + 1


def _regularity(lines: Iterable[Line]) -> tuple[int, int, int]:
    """The right delimiter brings out the most known headings, and cuts the most lines into one number of cells."""
    rows = [cells for _, cells in lines if len(cells) > 1]
    width, count = next(iter(Counter(map(len, rows)).most_common(1)), (0, 0))
    return max(map(_known_headings, rows[:_HEADER_WITHIN]), default=0) // 2, count, width


def _known_headings(cells: Sequence[str]) -> int:
    return len({letters(cell) for cell in cells if "." not in cell} & KNOWN_COLUMNS)


def _header_at(rows: Sequence[list[str]], names_file: Callable[[str], bool]) -> int:
    """Among the rows above the first that names a picture, the one most like a header. Without any, -1."""
    has_picture = [any(map(is_picture, cells)) for cells in rows]
    for at, cells in enumerate(rows):
        if _known_headings(cells) > 1 and not has_picture[at]:
            return at
    start = has_picture.index(True) if any(has_picture) else None
    if start is None:
        named = (at for at, cells in enumerate(rows) if not _known_headings(cells[:1]) and any(map(names_file, cells)))
        if (start := next(named, None)) is None:
            return 0 if rows else -1
    titles = [at for at in range(start) if sum(map(bool, rows[at])) >= min(2, sum(map(bool, rows[start])))]
    return max(titles, key=lambda at: (len(rows[at]) >= len(rows[start]), _known_headings(rows[at]), at), default=-1)


def _json_lines(text: str, name: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{name}, line {number} is not well-formed JSON: {error.msg}.") from None


def _from_records(name: str, records: Iterable[tuple[int, Any]]) -> Table:
    rows = [(number, row) for number, record in records if isinstance(record, dict) for row in _flattened(record)]
    spellings = usual_spellings(key for _, row in rows for key in row)
    rows = [(number, {spellings[label_key(key)]: value for key, value in row.items()}) for number, row in rows]
    headings = spellings.values()
    _check_width(name, len(headings))
    columns = {key: [_cell(row.get(key)) for _, row in rows] for key in headings}
    return Table(name, columns, [number for number, _ in rows])


def _flattened(record: dict[str, Any]) -> list[dict[str, Any]]:
    """A task of Label Studio gives a row for each person's annotation. Predictions and imported labels are none."""
    match record:
        case {"data": dict(data), "annotations": list(annotations)}:
            kept = [each for each in annotations if isinstance(each, dict) and not each.get("was_cancelled")]
            data = {key: value for key, value in data.items() if letters(key) not in LABEL_COLUMNS}
            return [data | dict(_choices(each.get("result"))) for each in kept] or [data]
    return [record]


def _choices(results: Any) -> Iterator[tuple[str, Any]]:
    for result in results if isinstance(results, list) else ():
        match result:
            case {"from_name": str(heading), "value": {"choices": choices}}:
                yield heading, choices


def _cell(value: Any) -> str:
    text = "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # JSON may hold half of a surrogate pair


def _check_width(name: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise UserError(f"{name} has more than {MAX_COLUMNS:,} columns, the limit for a label table.")
