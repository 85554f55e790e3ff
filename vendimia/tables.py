"""Rows of dataclasses, as Parquet between stages and as CSV for people."""

import csv
import dataclasses
import re
import sys
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, TextIO

from vendimia.files import atomic

_FORMULA = re.compile(r"'*(?![+-]?\d+(\.\d+)?$)[=+\-@\t\r]")


def write_rows(path: Path, rows: Sequence[Any]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    names = [field.name for field in dataclasses.fields(rows[0])] if rows else []
    table = pa.table({name: pa.array(list(map(attrgetter(name), rows))) for name in names})
    with atomic(path) as draft, draft.open("wb") as stream:
        pq.write_table(table, stream, compression="zstd")


def read_rows[Row](path: Path, kind: type[Row]) -> list[Row]:
    """Equal texts are one object, in all tables: a million rows repeat their labels, and each table their hashes."""
    import pyarrow as pa

    def values(column: Any) -> Iterable[Any]:
        is_text = column.type == pa.string() and not column.null_count
        return map(sys.intern, column.to_pylist()) if is_text else column.to_pylist()

    names, rows = [field.name for field in dataclasses.fields(kind)], []  # type: ignore[arg-type]
    with path.open("rb") as stream:
        file = _opened(stream)
        for batch in file.iter_batches(columns=names, use_threads=False) if file.metadata.num_rows else ():
            present = batch.schema.names
            rows += [
                kind(**dict(zip(present, row, strict=True))) for row in zip(*map(values, batch.columns), strict=True)
            ]
    return rows


def read_column(stream: Any, name: str) -> list[Any]:
    return list(_opened(stream).read([name], use_threads=False)[name].to_pylist())


def row_count(path: Path) -> int:
    with path.open("rb") as stream:
        return int(_opened(stream).metadata.num_rows)


def _opened(stream: Any) -> Any:
    import pyarrow.parquet as pq

    # Pre-buffering reads on Arrow's I/O threads, even without `use_threads`. One that lets go of this Python
    # file's bytes while the interpreter exits aborts the process.
    return pq.ParquetFile(stream, pre_buffer=False)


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
