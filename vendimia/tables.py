"""Rows of dataclasses, as Parquet between stages and as CSV for people."""

import csv
import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeVar

from vendimia.files import atomic

Row = TypeVar("Row")
_FORMULA = re.compile(r"'*(?![+-]?\d+(\.\d+)?$)[=+\-@\t\r]")


def write_rows(path: Path, rows: Sequence[Any]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with atomic(path) as draft, draft.open("wb") as stream:
        pq.write_table(pa.Table.from_pylist([vars(row) for row in rows]), stream, compression="zstd")


def read_rows(path: Path, kind: type[Row]) -> list[Row]:
    import pyarrow.parquet as pq

    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    with path.open("rb") as stream:
        # Pre-buffering reads on Arrow's I/O threads, even without `use_threads`. One that lets go of this Python
        # file's bytes while the interpreter exits aborts the process.
        table = pq.ParquetFile(stream, pre_buffer=False).read(names, use_threads=False)
    return [kind(**row) for row in table.to_pylist()]


def as_text(cell: object) -> object:
    """Keep a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_csv(stream: TextIO, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([as_text(cell) for cell in row] for row in rows)
