"""Find forgotten pictures in versions, and erase every DVC object that holds one's bytes, pixels or features."""

import functools
import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Set
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from vendimia.data.forgotten import FORGOTTEN
from vendimia.errors import TransientError, UserError, describe
from vendimia.files import digest, read_json, remove, write_json
from vendimia.layout import Workspace
from vendimia.models.bundle import short_hashes
from vendimia.parallel import ordered_map
from vendimia.tables import read_rows
from vendimia.workspace import dvc, pruning, store
from vendimia.workspace.git import Git
from vendimia.workspace.registry import TAG, TAGS, Registry, Version

_CENTRES = r"(.*[/.])?centres-[0-9a-f]{16}\.safetensors"


@dataclass(frozen=True, slots=True)
class _Row:
    hash: str
    status: str


def _in_pack(stream: IO[bytes], hashes: Set[str]) -> bool:
    return not hashes.isdisjoint(zipfile.ZipFile(stream).namelist())


def _in_shard(stream: IO[bytes], hashes: Set[str]) -> bool:
    import pyarrow.parquet as pq

    return not hashes.isdisjoint(
        pq.ParquetFile(stream, pre_buffer=False).read(["hash"], use_threads=False)["hash"].to_pylist()
    )


def _in_centres(stream: IO[bytes], hashes: Set[str]) -> bool:
    return bool(np.isin(safetensors.numpy.load(stream.read())["hashes"], short_hashes(hashes)).any())


# By the name that an object has in its folder's listing.
_KINDS: dict[str, tuple[str, Callable[[IO[bytes], Set[str]], bool]]] = {
    r"[0-9a-f]{20}\.zip": ("packs of originals", _in_pack),
    r"[0-9a-f]{20}-[0-9a-f]{8}\.parquet": ("shards of decoded pictures", _in_shard),
    _CENTRES: ("files of feature vectors", _in_centres),
}


def in_data(workspace: Workspace, name: str, version: Version, hashes: Set[str]) -> bool:
    """Whether the version was built from any of these pictures, and so cannot be rebuilt without them."""
    if not hashes:
        return False
    return not hashes.isdisjoint(_ingested(store.versioned(workspace, name, version, workspace.dataset(name).manifest)))


@functools.lru_cache(maxsize=2)
def _ingested(manifest: Path) -> set[str]:
    return {row.hash for row in read_rows(manifest, _Row) if row.status != FORGOTTEN}


def in_model(workspace: Workspace, name: str, version: Version, hashes: Set[str]) -> set[str]:
    """The DVC objects of the version's bundle that hold their feature vectors."""
    if not hashes:
        return set()
    found = set()
    for entry in read_json(store.versioned(workspace, name, version, workspace.dataset(name).model)):
        if re.fullmatch(_CENTRES, entry["relpath"]):
            with dvc.cached(workspace, entry["md5"]).open("rb") as stream:
                found |= {entry["md5"]} if _in_centres(stream, hashes) else set()
    return found


def registered_names(workspace: Workspace) -> list[str]:
    return sorted({match["name"] for match in map(TAG.fullmatch, Git(workspace.root).refs(TAGS)) if match})


def _record(workspace: Workspace) -> Path:
    return workspace.state / "erased.json"


def is_done(workspace: Workspace, hashes: Collection[str]) -> bool:
    return _record(workspace).exists() and read_json(_record(workspace))["done"] == digest(sorted(hashes))


def last_erasure(workspace: Workspace) -> list[str]:
    """What `erase` did and left, in sentences."""
    return list(read_json(_record(workspace))["sentences"])


def erase(workspace: Workspace, hashes: Set[str]) -> None:
    """A champion's files stay until another takes its place. The erasure is then not done, so a later run goes on."""
    pruning.drop_from_caches(workspace, hashes)
    remove(workspace.state / "versions")  # where release 0.1.0 linked its bundles
    sentences, spared = ["Erased from the feedback, the reports and the caches of features."], set()
    for name in registered_names(workspace):
        if (champion := Registry(workspace, name).champion) and (held := in_model(workspace, name, champion, hashes)):
            sentences.append(
                f"Not erased: feature vectors in the champion {name}@{champion.version}. Run that data set."
            )
            spared |= held
    with dvc.stores(workspace) as stores:
        for title, (filesystem, folder) in stores.items():
            try:
                counts = _erase_objects(filesystem, folder, hashes, spared)
            except Exception as error:
                cause = f"Forgotten pictures could not be erased from {title} ({describe(error)})."
                raise (UserError if isinstance(error, PermissionError) else TransientError)(
                    f"{cause} The next run tries again."
                ) from None
            listed = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
            sentences += [f"Erased from {title}: {listed}."] * bool(counts)
    write_json(_record(workspace), {"done": "" if spared else digest(sorted(hashes)), "sentences": sentences})


def _erase_objects(filesystem: Any, folder: str, hashes: Set[str], spared: Set[str]) -> Counter[str]:
    """The listings stay, as `dvc gc` needs them."""
    found = filesystem.find(folder) if filesystem.exists(folder) else []
    paths = {"".join(filesystem.parts(path)[-2:]): path for path in found}
    listings = ordered_map(
        lambda md5: json.loads(filesystem.cat_file(paths[md5])), [m for m in paths if m.endswith(".dir")], 8
    )
    names = {entry["md5"]: entry["relpath"] for listing in listings for entry in listing}

    def kind_of(md5: str) -> str | None:
        if names[md5] in hashes:
            return "labelled copies"
        for pattern, (kind, holds) in _KINDS.items():
            if re.fullmatch(pattern, names[md5]):
                with filesystem.open(paths[md5], "rb") as stream:
                    return kind if holds(stream, hashes) else None
        return None

    candidates = sorted(names.keys() & paths.keys() - spared)
    doomed = {md5: kind for md5, kind in zip(candidates, ordered_map(kind_of, candidates, 8), strict=True) if kind}
    for md5 in doomed:
        filesystem.remove(paths[md5])
    return Counter(doomed.values())
