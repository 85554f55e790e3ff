"""Arrays and bytes that grow with the number of pictures, kept in files that vanish with their process."""

import copy
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

_MAX_READ = 2**30  # Linux cuts a read off at 2 GiB


def scratch_file(folder: Path | None) -> IO[bytes]:
    """In a folder on disk where there is one: the system's temporary folder may be in memory."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder)


class DiskArray:
    """An array that is written once, a few rows at a time. Indexing its rows is free, and `np.asarray` reads them."""

    def __init__(self, folder: Path | None = None, parts: Iterable[NDArray] = ()) -> None:
        self._file, self._stored = scratch_file(folder), 0
        self._rows: NDArray | None = None  # of the file, if this is a selection
        self._empty: NDArray = np.empty((0, 0))
        for part in parts:
            self.append(part)

    def append(self, rows: NDArray) -> None:
        self._file.write(np.ascontiguousarray(rows).tobytes())
        self._file.flush()
        self._stored, self._empty = self._stored + len(rows), rows[:0].copy()

    def __len__(self) -> int:
        return self._stored if self._rows is None else len(self._rows)

    def __getitem__(self, rows: Any) -> Self:
        selection = copy.copy(self)
        if self._rows is not None:
            selection._rows = self._rows[rows]
        elif isinstance(rows, slice):
            selection._rows = np.arange(*rows.indices(self._stored))
        else:
            selection._rows = np.flatnonzero(rows) if np.asarray(rows).dtype == bool else np.asarray(rows, int)
        return selection

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        """Not through a memory map, whose pages would count as the process's."""
        rows = np.arange(self._stored) if self._rows is None else self._rows
        values = np.empty((len(rows), *self._empty.shape[1:]), self._empty.dtype)
        size, buffer = values.itemsize * math.prod(values.shape[1:]), values.reshape(-1).view(np.uint8).data
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)  # of runs of consecutive rows
        for start, end, row in zip(
            starts.tolist(), [*starts[1:].tolist(), len(rows)], rows[starts].tolist(), strict=False
        ):
            for done in range(0, length := (end - start) * size, _MAX_READ):
                part = buffer[start * size + done : start * size + min(length, done + _MAX_READ)]
                if os.preadv(self._file.fileno(), [part], row * size + done) != len(part):
                    raise IndexError(f"The array has no row {row + end - start - 1}.")
        return values if dtype is None else values.astype(dtype, copy=False)


Rows = NDArray | DiskArray


def in_parts(rows: Rows, size: int = 1024) -> Iterator[NDArray]:
    return (np.asarray(rows[start : start + size]) for start in range(0, len(rows), size))


class Spilled:
    """Bytes that are read back with `bytes(…)`."""

    __slots__ = ("_file", "_length", "_offset")

    def __init__(self, file: IO[bytes], data: bytes) -> None:
        """The file must be flushed before they are read."""
        self._file, self._offset, self._length = file, file.tell(), file.write(data)

    def __len__(self) -> int:
        return self._length

    def __bytes__(self) -> bytes:
        return os.pread(self._file.fileno(), self._length, self._offset)


Blob = bytes | Spilled


class Buckets:
    """Records that are dealt out by the range that their key lies in, to be sorted one bucket at a time."""

    def __init__(self, bounds: NDArray, dtype: Any, folder: Path | None) -> None:
        """`bounds` are the keys, in order, at which each bucket but the first begins."""
        self._bounds, self._dtype, self._held = bounds, dtype, list[NDArray]()
        self._files = [scratch_file(folder) for _ in range(len(bounds) + 1)] if len(bounds) else []

    def add(self, keys: NDArray, records: NDArray) -> None:
        if not self._files:  # a single bucket has to fit in memory anyway
            self._held.append(records)
            return
        numbers = np.searchsorted(self._bounds, keys, "right").astype(np.uint16)
        ends = np.cumsum(np.bincount(numbers, minlength=len(self._files)))[:-1]
        for file, part in zip(self._files, np.split(records[np.argsort(numbers, kind="stable")], ends), strict=True):
            file.write(part.tobytes())

    def __iter__(self) -> Iterator[NDArray]:
        """Each bucket's records, once, in the order in which they came."""
        if not self._files:
            yield np.concatenate([np.zeros(0, self._dtype), *self._held])
        for file in self._files:
            with file:
                file.seek(0)
                yield np.fromfile(file, self._dtype)
