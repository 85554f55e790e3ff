"""Parquet shards: each holds the decoded, bounded pictures of one pack, with their fingerprints."""

import functools
import io
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vendimia.data.records import Fingerprint
from vendimia.images.capture import capture_of
from vendimia.images.decode import Unreadable, read, restored, storable
from vendimia.images.fingerprint import difference_hash, thumbnail
from vendimia.images.levels import Range, extent_of, kind_of, levels_for
from vendimia.images.rendering import LATEST, Rendering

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


def subset_of(shard: Path, contents: Sequence[str]) -> bytes:
    """The very shard that `shard_of` would make of these pictures."""
    rows = {row["hash"]: row for row in _open(shard).read(use_threads=False).to_pylist()}
    return serialised([rows[content] for content in contents])


def shard_contents(shard: Path) -> list[str]:
    return list(_open(shard).read(["hash"], use_threads=False)["hash"].to_pylist())


def serialised(rows: list[dict[str, Any]]) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(
        pa.Table.from_pylist(rows, SCHEMA),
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
        return vars(Fingerprint(hash=content, problem=str(reason))) | {"image": b""}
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
    return vars(prints) | depth | {"image": storable(data, raw)}


def images_in(shard: bytes, contents: Sequence[str], rendering: Rendering) -> Iterator[Image.Image]:
    columns = pq.ParquetFile(pa.BufferReader(shard)).read(["hash", "image"], use_threads=False).to_pydict()
    stored = dict(zip(columns["hash"], columns["image"], strict=True))
    return (rendering(restored(stored[content])) for content in contents)


def _open(shard: Path) -> pq.ParquetFile:
    return pq.ParquetFile(pa.OSFile(str(shard)))


def read_fingerprints(shards: Iterable[Path], *, keypoints: bool = False) -> dict[str, Fingerprint]:
    columns = [field.name for field in fields(Fingerprint) if keypoints or field.name != "keypoints"]
    tables = (_open(shard).read(columns, use_threads=False) for shard in shards)
    return {row["hash"]: Fingerprint(**row) for table in tables for row in table.to_pylist()}


class Pictures:
    """Random access to the shards by content hash, from any thread or forked process."""

    def __init__(self, shards: Iterable[Path]) -> None:
        self.shards = sorted(shards)
        self._places = {
            content: (shard, row) for shard in self.shards for row, content in enumerate(shard_contents(shard))
        }

    @classmethod
    def at(cls, folder: Path) -> Self:
        return cls(folder.glob("*.parquet"))

    def shard(self, content: str) -> str:
        return self._places[content][0].name

    @functools.cached_property
    def extents(self) -> dict[str, tuple[str, Range]]:
        """The kind and the extent of each picture of over 8 bits."""
        tables = (_open(shard).read(["hash", *_DEPTH], use_threads=False) for shard in self.shards)
        rows = (row for table in tables for row in table.to_pylist())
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
        with pa.OSFile(str(shard)) as stream:
            reader = pq.ParquetFile(stream, metadata=_metadata(shard), pre_buffer=False)
            stored = reader.read_row_group(group, ["image"], use_threads=False)["image"][offset].as_py()
        return rendering(restored(stored))


@functools.lru_cache(maxsize=1024)
def _metadata(shard: Path) -> pq.FileMetaData:
    """Safe to keep: a shard's name is a digest of its pictures and of the shards' version."""
    return _open(shard).metadata
