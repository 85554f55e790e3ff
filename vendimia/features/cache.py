"""Arrays by key, in one SQLite file, for any thread or forked process."""

import functools
import io
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vendimia.caching import mark_used
from vendimia.parallel import chunks


@dataclass(frozen=True)
class ArrayCache:
    path: Path

    def stored(self) -> set[str]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._open() as database:
            database.execute("CREATE TABLE IF NOT EXISTS arrays (key TEXT PRIMARY KEY, value BLOB)")
            mark_used(self.path)
            return {key for (key,) in database.execute("SELECT key FROM arrays")}

    def add(self, entries: Iterable[tuple[str, NDArray]]) -> None:
        """Saved a few at a time, so that a kill loses little."""
        with self._open() as database:
            for chunk in chunks(entries, 64):
                with database:
                    rows = [(key, _packed(values)) for key, values in chunk]
                    database.executemany("INSERT OR REPLACE INTO arrays VALUES (?, ?)", rows)

    def read(self, keys: Iterable[str]) -> Iterator[NDArray]:
        with self._open() as database:
            for key in keys:
                (blob,) = database.execute("SELECT value FROM arrays WHERE key = ?", [key]).fetchone()
                yield _unpacked(blob)

    def drop(self, hashes: Collection[str]) -> None:
        """Erase every view of these pictures. Keys start with the picture's hash."""
        used = self.path.stat()
        doomed = [[key] for key in self.stored() if key.partition("-")[0] in hashes]
        with self._open() as database:
            database.execute("PRAGMA secure_delete = ON")  # or the bytes stay in the file's free pages
            with database:
                database.executemany("DELETE FROM arrays WHERE key = ?", doomed)
        os.utime(self.path, ns=(used.st_atime_ns, used.st_mtime_ns))  # this was no use of it

    def _open(self) -> closing[sqlite3.Connection]:
        return closing(sqlite3.connect(self.path, timeout=600))


def _packed(values: NDArray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, values)
    return buffer.getvalue()


def _unpacked(blob: bytes) -> NDArray:
    start = 10 + int.from_bytes(blob[8:10], "little")
    shape, is_fortran, kind = _header(blob[8:start])
    return np.frombuffer(blob, kind, offset=start).reshape(shape, order="F" if is_fortran else "C").copy()


@functools.lru_cache(maxsize=64)
def _header(data: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parsing it is most of the time of `np.load`, and a cache's arrays all have the same."""
    return np.lib.format.read_array_header_1_0(io.BytesIO(data))
