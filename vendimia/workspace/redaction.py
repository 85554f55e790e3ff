"""Tell by a file's content whether it holds forgotten pictures, and rewrite it without them."""

import hashlib
import io
import re
import zipfile
from collections.abc import Sequence, Set
from enum import Enum
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
from numpy.typing import NDArray

from vendimia.data import forgotten
from vendimia.data.forgotten import FORGOTTEN, REDACTED
from vendimia.data.ingest import packed
from vendimia.data.shards import serialised
from vendimia.errors import UserError
from vendimia.models import stand_ins
from vendimia.models.bundle import read_head, short_hashes
from vendimia.models.centres import Centres
from vendimia.models.stand_ins import NOBODY, hashes_in, header_of, stand_in
from vendimia.models.unlearning import unlearnt

HASH = re.compile("[0-9a-f]{64}")


class Kind(Enum):
    """The kinds of file that can hold a picture. The values name them for people."""

    PACK = "packs of originals"
    SHARD = "shards of decoded pictures"
    TABLE = "tables of pictures"
    CENTRES = "files of feature vectors"
    HEAD = "heads of models"
    COPY = "copies"


class Finding(NamedTuple):
    kind: Kind | None = None  # None for a file that cannot hold a picture
    holds: bool = False
    is_redacted: bool = False  # it has been rewritten already, though perhaps without other pictures


def examine(
    stream: IO[bytes], hashes: Set[str], *, may_be_copy: bool = False, landmarks: NDArray[np.uint64] = NOBODY
) -> Finding:
    """Read no more of a file than its table of contents and its hashes, unless it `may_be_copy` of a picture.

    For a head, `landmarks` are the short hashes in its bundle's files of centres.
    """
    stream.seek(0)
    start = stream.read(16)
    stream.seek(0)
    if forgotten.is_tombstone(start):
        return Finding(Kind.COPY, is_redacted=True)
    if may_be_copy and _sha256(stream) in hashes:
        return Finding(Kind.COPY, holds=True)
    try:
        if start.startswith(b"PK"):
            return _examine_zip(stream, hashes)
        if start.startswith(b"PAR1"):
            return _examine_table(stream, hashes)
        return _examine_tensors(stream, short_hashes(hashes), landmarks)
    except (zipfile.BadZipFile, pa.ArrowInvalid, ValueError):
        stream.seek(0)
        if any(name.decode() in hashes for name in re.findall(HASH.pattern.encode(), stream.read())):
            raise UserError("it is damaged, so that they cannot be taken out: delete it") from None
        return Finding()


def _sha256(stream: IO[bytes]) -> str:
    checksum = hashlib.sha256()
    while part := stream.read(2**20):
        checksum.update(part)
    return checksum.hexdigest()


def _examine_zip(stream: IO[bytes], hashes: Set[str]) -> Finding:
    names = (archive := zipfile.ZipFile(stream)).namelist()
    if not all(map(HASH.fullmatch, names)):
        return Finding()
    return Finding(Kind.PACK, not hashes.isdisjoint(names), archive.comment == REDACTED)


def _examine_table(stream: IO[bytes], hashes: Set[str]) -> Finding:
    schema = (file := pq.ParquetFile(stream, pre_buffer=False)).schema_arrow
    if "hash" not in schema.names or {"dhash", "labelled_by", "repeats", "predicted"}.isdisjoint(schema.names):
        return Finding()
    rows = file.read([name for name in ("hash", "status") if name in schema.names], use_threads=False)
    holds = any(row["hash"] in hashes and row.get("status") != FORGOTTEN for row in rows.to_pylist())
    return Finding(Kind.SHARD if "image" in schema.names else Kind.TABLE, holds, REDACTED in (schema.metadata or {}))


def _examine_tensors(stream: IO[bytes], hashes: NDArray, landmarks: NDArray) -> Finding:
    keys = header_of(stream).keys()
    if keys >= {"values", "hashes", "views"}:
        kind, named = Kind.CENTRES, hashes_in(stream, "hashes")
    elif keys >= {"kernel.weights", "trained"}:
        kind, named = Kind.HEAD, np.concatenate([hashes_in(stream, "trained"), landmarks])
    else:
        return Finding()
    left = np.setdiff1d(hashes, hashes_in(stream, stand_ins.FORGOTTEN))
    return Finding(kind, bool(np.isin(left, named).any()), stand_ins.FORGOTTEN in keys)


def redacted(kind: Kind, data: bytes, hashes: Set[str], centres: Sequence[bytes] = ()) -> bytes:
    """The file without these pictures, and with all the others. A head needs its bundle's files of `centres`."""
    match kind:
        case Kind.PACK:
            archive = zipfile.ZipFile(io.BytesIO(data))
            return packed({name: archive.read(name) for name in archive.namelist() if name not in hashes}, REDACTED)
        case Kind.SHARD | Kind.TABLE:
            return _redacted_table(kind, pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False), hashes)
        case Kind.CENTRES:
            tensors = safetensors.numpy.load(data)
            is_gone = np.isin(tensors["hashes"], short_hashes(hashes))
            gone = np.union1d(tensors.get(stand_ins.FORGOTTEN, NOBODY), tensors["hashes"][is_gone])
            values = np.where(is_gone[:, None], 0, tensors["values"])  # a product would keep the signs
            return stand_in(data, tensors | {"values": values, stand_ins.FORGOTTEN: gone})
        case Kind.HEAD:
            return stand_in(data, unlearnt(read_head(data), Centres.read(centres), short_hashes(hashes)))
        case Kind.COPY:
            return forgotten.tombstone(hashlib.sha256(data).hexdigest())


def _redacted_table(kind: Kind, table: pa.Table, hashes: Set[str]) -> bytes:
    """A manifest keeps a row for every file, so there the rows stay, and say `forgotten`. Elsewhere they go."""
    table = table.replace_schema_metadata({REDACTED: b""})
    is_gone = np.array([content in hashes for content in table["hash"].to_pylist()])
    if kind is Kind.SHARD:
        return serialised(table.filter(~is_gone).to_pylist(), table.schema)
    if "status" in table.column_names:
        for name, value in {"status": FORGOTTEN, "split": "", "repeats": 0}.items():
            cells = [value if gone else cell for cell, gone in zip(table[name].to_pylist(), is_gone, strict=True)]
            table = table.set_column(table.column_names.index(name), name, pa.array(cells))
    else:
        table = table.filter(~is_gone)
    pq.write_table(table, buffer := io.BytesIO(), compression="zstd")
    return buffer.getvalue()
