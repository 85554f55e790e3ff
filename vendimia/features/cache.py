"""Arrays by key, in one SQLite file, for any thread or forked process."""

import functools
import io
import json
import os
import re
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vendimia.caching import mark_used
from vendimia.errors import TransientError
from vendimia.parallel import chunks


class Evicted(TransientError):
    """An entry that was stored has gone."""


@dataclass(frozen=True)
class ArrayCache:
    path: Path

    def stored(self) -> set[str]:
        with self._created() as database:
            return {key for (key,) in database.execute("SELECT key FROM arrays")}

    def missing(self, keys: Iterable[str], suffixes: Sequence[str] = ("",)) -> set[str]:
        """Those that are stored with none of these suffixes."""
        with self._created() as database:
            query = f"SELECT 1 FROM arrays WHERE key IN ({', '.join('?' * len(suffixes))})"
            return {key for key in keys if not database.execute(query, [key + end for end in suffixes]).fetchone()}

    def add(self, entries: Iterable[tuple[str, NDArray]]) -> None:
        """Saved a few at a time, so that a kill loses little."""
        with self._created() as database:
            for chunk in chunks(entries, 256):
                with database:
                    rows = [(key, _packed(values)) for key, values in chunk]
                    database.executemany("INSERT OR REPLACE INTO arrays VALUES (?, ?)", rows)

    def read(self, keys: Iterable[str], suffixes: Sequence[str] = ("",)) -> Iterator[NDArray]:
        return map(_unpacked, self.packed(keys, suffixes))

    def found(self, keys: Iterable[str]) -> dict[str, NDArray]:
        """The arrays of those keys that are stored. It writes nothing, so the cache need not exist."""
        if not self.path.exists():
            return {}
        with self._open() as database:
            query = "SELECT key, value FROM arrays WHERE key IN (SELECT value FROM json_each(?))"
            return {key: _unpacked(blob) for key, blob in database.execute(query, [json.dumps(list(keys))])}

    def packed(self, keys: Iterable[str], suffixes: Sequence[str] = ("",)) -> Iterator[bytes]:
        """Each key's array in NumPy's format, under the first of the suffixes that it is stored with."""
        with self._open() as database:
            for key in keys:
                rows = (database.execute("SELECT value FROM arrays WHERE key = ?", [key + end]) for end in suffixes)
                if (blob := next((blob for found in rows for (blob,) in found.fetchall()), None)) is None:
                    raise Evicted(f"Another workspace or command removed entries from {self.path}: try again.")
                yield blob

    def segments(self, place: str, present: Collection[str]) -> set[str]:
        """The segments of a shared cache that this one has taken in. Those no longer present are forgotten."""
        with self._created() as database, database:
            columns = "place, key, segment"
            database.execute(f"CREATE TABLE IF NOT EXISTS shared ({columns}, PRIMARY KEY ({columns})) WITHOUT ROWID")
            known = {
                name for (name,) in database.execute("SELECT DISTINCT segment FROM shared WHERE place = ?", [place])
            }
            if lost := known - set(present):
                query = "DELETE FROM shared WHERE place = ? AND segment IN (SELECT value FROM json_each(?))"
                database.execute(query, [place, json.dumps(list(lost))])
        return known - lost

    def take_in(self, place: str, segment: str, keys: Iterable[str], rows: Iterable[tuple[str, bytes]] = ()) -> None:
        """Note that a segment holds these keys, and store these of its rows."""
        with self._open() as database, database:
            database.executemany("INSERT OR IGNORE INTO arrays VALUES (?, ?)", rows)
            database.executemany(
                "INSERT OR IGNORE INTO shared VALUES (?, ?, ?)", ((place, key, segment) for key in keys)
            )

    def unshared(self, place: str) -> list[str]:
        with self._open() as database:
            query = "SELECT key FROM arrays EXCEPT SELECT key FROM shared WHERE place = ?"
            return [key for (key,) in database.execute(query, [place])]

    def drop(self, hashes: Set[str]) -> None:
        """Erase every row that is about any of these pictures."""
        used = self.path.stat()
        doomed = [[key] for key in self.stored() if not hashes.isdisjoint(pictures_in(key))]
        with self._open() as database:
            database.execute("PRAGMA secure_delete = ON")  # or the bytes stay in the file's free pages
            with database:
                database.executemany("DELETE FROM arrays WHERE key = ?", doomed)
        os.utime(self.path, ns=(used.st_atime_ns, used.st_mtime_ns))  # this was no use of it

    @contextmanager
    def _created(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._open() as database:
            database.execute("CREATE TABLE IF NOT EXISTS arrays (key TEXT PRIMARY KEY, value BLOB)")
            mark_used(self.path)
            yield database

    def _open(self) -> closing[sqlite3.Connection]:
        return closing(sqlite3.connect(self.path, timeout=600))


def pictures_in(key: str) -> list[str]:
    """The hashes of the pictures that a row is about."""
    return re.findall("[0-9a-f]{64}", key)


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
