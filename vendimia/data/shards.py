"""Parquet shards: each holds the decoded, bounded pictures of one pack, with their fingerprints."""

import functools
import io
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vendimia.data.forgotten import REDACTED
from vendimia.data.records import Fingerprint
from vendimia.images.capture import capture_of
from vendimia.images.decode import Unreadable, read, restored, storable
from vendimia.images.fingerprint import difference_hash, thumbnail
from vendimia.images.levels import Range, extent_of, kind_of, levels_for
from vendimia.images.rendering import LATEST, Rendering
from vendimia.listing import visible
from vendimia.spilling import Spilled, scratch_file
from vendimia.tables import read_column

# Training reads in random order, and Parquet reads a row group at a time.
ROWS_PER_GROUP = 8
_DEPTH = {"kind": pa.string(), "low": pa.float64(), "high": pa.float64()}  # null for an 8-bit picture
SCHEMA = pa.schema(
    dict.fromkeys(("hash", "problem", "camera"), pa.string())
    | dict.fromkeys(("dhash", "thumbnail", "keypoints", "image"), pa.binary())
    | {"taken": pa.float64()}
    | _DEPTH
)


def shard_of(pack: bytes) -> bytes:
    """Decode, validate, resize and fingerprint every file of a pack."""
    with zipfile.ZipFile(io.BytesIO(pack)) as archive:
        return serialised([shard_row(content, archive.read(content)) for content in archive.namelist()])


def subset_of(shards: Iterable[Path], contents: Sequence[str]) -> bytes:
    """The very shard that `shard_of` would make of these pictures."""
    rows, wanted = dict[str, Any](), set(contents)
    for shard in shards:
        groups = {row // ROWS_PER_GROUP for row, content in enumerate(shard_contents(shard)) if content in wanted}
        rows |= {row["hash"]: row for row in _open(shard).read_row_groups(groups, use_threads=False).to_pylist()}
    return serialised([rows[content] for content in contents])


def shard_contents(shard: Path) -> list[str]:
    return read_column(pa.OSFile(str(shard)), "hash")


def is_redacted(shard: Path) -> bool:
    """Whether forgotten pictures were taken out, so that its name no longer says what it holds."""
    return REDACTED in (_open(shard).schema_arrow.metadata or {})


def serialised(rows: list[dict[str, Any]], schema: pa.Schema = SCHEMA) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(
        pa.Table.from_pylist(rows, schema),
        buffer,
        row_group_size=ROWS_PER_GROUP,
        compression="none",
        use_dictionary=False,
        write_statistics=False,
    )
    return buffer.getvalue()


def shard_row(content: str, data: bytes) -> dict[str, Any]:
    from vendimia.images.keypoints import keypoints  # OpenCV is slow to import

    try:
        image = LATEST(raw := read(data))
    except Unreadable as reason:
        return asdict(Fingerprint(hash=content, problem=str(reason))) | {"image": b""}
    capture = capture_of(data)
    prints = Fingerprint(
        hash=content,
        dhash=difference_hash(image),
        thumbnail=thumbnail(image),
        keypoints=keypoints(image),
        taken=capture.time if capture else None,
        camera=capture.camera if capture else None,
    )
    depth = {} if isinstance(raw, Image.Image) else dict(zip(_DEPTH, (kind_of(raw), *extent_of(raw)), strict=True))
    return asdict(prints) | depth | {"image": storable(data, raw)}


def _open(shard: Path) -> pq.ParquetFile:
    return pq.ParquetFile(pa.OSFile(str(shard)))


def read_fingerprints(
    shards: Iterable[Path], *, whole: bool = False, scratch: Path | None = None
) -> dict[str, Fingerprint]:
    """Only the `whole` has thumbnails and keypoints. At several kB a picture, they go to a file in `scratch`."""
    large, prints = ("thumbnail", "keypoints"), {}
    columns = [field.name for field in fields(Fingerprint) if whole or field.name not in large]
    file = scratch_file(scratch)
    for shard in shards:
        for row in _open(shard).read(columns, use_threads=False).to_pylist():
            row |= {key: Spilled(file, row[key]) for key in large if row.get(key)}
            row["hash"] = sys.intern(row["hash"])
            prints[row["hash"]] = Fingerprint(**row)
    file.flush()
    return prints


class Pictures:
    """Random access to the shards by content hash, from any thread or forked process."""

    def __init__(self, shards: Iterable[Path]) -> None:
        self.shards = sorted(shards)
        self._places = {
            sys.intern(content): (shard, row)
            for shard in self.shards
            for row, content in enumerate(shard_contents(shard))
        }

    @classmethod
    def at(cls, folder: Path) -> Self:
        return cls(visible(folder, "*.parquet"))

    def __len__(self) -> int:
        return len(self._places)

    def shard(self, content: str) -> Path:
        return self._places[content][0]

    @functools.cached_property
    def extents(self) -> dict[str, tuple[str, Range]]:
        """The kind and the extent of each picture of over 8 bits."""
        tables = (_open(shard).read(["hash", *_DEPTH], use_threads=False) for shard in self.shards)
        deep = (table for table in tables if "kind" in table.column_names and table["kind"].null_count < len(table))
        rows = (row for table in deep for row in table.to_pylist())
        return {row["hash"]: (row["kind"], (row["low"], row["high"])) for row in rows if row.get("kind")}

    @functools.cached_property
    def rendering(self) -> Rendering:
        """For a model that is trained on these pictures."""
        return Rendering(levels=levels_for(self.extents.values()))

    def __getitem__(self, content: str) -> Image.Image:
        return self.rendered(content, self.rendering)

    def rendered(self, content: str, rendering: Rendering) -> Image.Image:
        shard, row = self._places[content]
        group, offset = divmod(row, ROWS_PER_GROUP)
        return rendering(restored(_images(shard, shard.stat().st_size, group)[offset].as_py()))

    def thumbnails(self, contents: Sequence[str]) -> list[bytes]:
        by_shard, found = defaultdict(list), dict[str, bytes]()
        for content in contents:
            by_shard[self.shard(content)].append(content)
        for shard, wanted in by_shard.items():
            column = _open(shard).read(["thumbnail"], use_threads=False)["thumbnail"]
            found |= {content: column[self._places[content][1]].as_py() for content in wanted}
        return [found[content] for content in contents]


@functools.lru_cache(maxsize=8)
def _images(shard: Path, size: int, group: int) -> pa.ChunkedArray:
    """A pass in the order of the hashes asks for a row group's pictures one after another."""
    with pa.OSFile(str(shard)) as stream:
        reader = pq.ParquetFile(stream, metadata=_metadata(shard, size), pre_buffer=False)
        return reader.read_row_group(group, ["image"], use_threads=False)["image"]


@functools.lru_cache(maxsize=1024)
def _metadata(shard: Path, size: int) -> pq.FileMetaData:
    """A shard's name is a digest of its pictures and of the shards' version. Only `forget` changes it, and its size."""
    return _open(shard).metadata
