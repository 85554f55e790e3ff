"""Erase the forgotten pictures from a workspace, its caches and its remotes, and record how far that has got."""

import functools
import io
import json
import re
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from vendimia import storage
from vendimia.config.params import load_params
from vendimia.data import forgotten
from vendimia.data.forgotten import FORGOTTEN
from vendimia.files import digest, read_json, write_json, write_text
from vendimia.layout import Workspace
from vendimia.tables import read_rows
from vendimia.workspace import ownership, store
from vendimia.workspace.git import Git
from vendimia.workspace.registry import Version

if TYPE_CHECKING:
    from vendimia.workspace.sweeping import Database


@dataclass(frozen=True, slots=True)
class _Row:
    hash: str
    status: str


@dataclass
class Erasure:
    """What this clone's last sweep did."""

    pictures: str = digest([])  # names the set of pictures that it was about
    erased: list[str] = field(default_factory=list)  # sentences
    shared: list[str] = field(default_factory=list)  # sentences, about what is not this workspace's alone
    pending: list[str] = field(default_factory=list)  # sentences, about what the next run tries again
    cleared: list[str] = field(default_factory=list)  # the places that held none of the set when last reached

    def covers(self, hashes: Set[str]) -> bool:
        """Whether that sweep was about just these pictures, and left nothing to try again."""
        return self.pictures == digest(sorted(hashes)) and not self.pending


def _file(workspace: Workspace) -> Path:
    return workspace.state / "erasure.json"


def last_erasure(workspace: Workspace) -> Erasure:
    return Erasure(**read_json(file)) if (file := _file(workspace)).exists() else Erasure()


def problems(workspace: Workspace) -> list[str]:
    """Sentences for `status`, about what is not erased yet."""
    return [f"Forgotten pictures are not all erased. {each}" for each in last_erasure(workspace).pending]


def begin(workspace: Workspace) -> None:
    """Have `status` fail until a sweep has ended."""
    write_json(_file(workspace), vars(Erasure(pending=["That was interrupted: `vendimia run` completes it."])))


def in_data(workspace: Workspace, name: str, version: Version, hashes: Set[str]) -> set[str]:
    """Those of these pictures that the version's data has. Once they are erased, it has none."""
    if not hashes:
        return set()
    manifest = store.versioned(workspace, name, version, workspace.dataset(name).manifest)
    return _ingested(manifest, manifest.stat().st_mtime_ns) & hashes


@functools.lru_cache(maxsize=2)
def _ingested(manifest: Path, changed: int) -> set[str]:
    return {row.hash for row in read_rows(manifest, _Row) if row.status != FORGOTTEN}


def in_model(workspace: Workspace, name: str, version: Version, hashes: Set[str]) -> set[str]:
    """The names of the files in the version's bundle that hold these pictures' vectors, or were fitted on them."""
    from vendimia.workspace.redaction import examine

    files = store.versioned_folder(workspace, name, version, workspace.dataset(name).model)
    return {file for file, path in files.items() if examine(io.BytesIO(path.read_bytes()), hashes).holds}


def ever_forgotten(workspace: Workspace) -> set[str]:
    """The hashes of the forgotten pictures, and of those that were forgotten once and have been let in again."""
    folder = workspace.relative(workspace.forgotten)
    paths = Git(workspace.root).ask("log", "--format=", "--name-only", "--no-renames", "--", folder) or ""
    return set(re.findall("[0-9a-f]{64}", paths)) | forgotten.hashes(workspace)


def erase(workspace: Workspace, log_of: Callable[[Workspace, str], "Database"]) -> Erasure:
    """Sweep every place. One that fails does not stop the others. `log_of` gives a data set's log of answers."""
    from vendimia.workspace.sweeping import Sweep  # these import DVC and PyArrow
    from vendimia.workspace.sweeping_stores import StoresSweep

    hashes, before = forgotten.hashes(workspace), last_erasure(workspace)
    if before.pictures != (pictures := digest(sorted(hashes))):
        begin(workspace)
        before = Erasure()
    memory = workspace.state / "swept.json"
    sweep = Sweep(workspace, hashes, read_json(memory).get(pictures, {}) if memory.exists() else {})
    sweep.working_files(names := ownership.all_names(workspace))
    sweep.databases(log_of(workspace, name) for name in names)
    stores = StoresSweep(sweep)
    stores.erase()
    if (let_in := ever_forgotten(workspace) - hashes) and (lock := workspace.root / "dvc.lock").exists():
        stores.let_in(let_in, store.recorded_outputs(lock.read_text(encoding="utf-8")))
    with sweep.at(named := "the places that params.yaml names"):  # `rollback` works while that file has a mistake
        sweep.feature_caches()
        for url in _staging(workspace):
            sweep.staging(url)
        sweep.reached.add(named)

    away = (sweep.failures.keys() - sweep.reached) & set(before.cleared)  # no news, so nothing for a person to do
    record = Erasure(
        pictures=pictures,
        erased=[
            f"Erased from {place}: {', '.join(f'{kind} ({count:,})' for kind, count in counts.items())}."
            for place, counts in sweep.erased.items()
        ],
        shared=[
            f"Left in {place}: files that other workspaces, or DVC data of your own, have too ({count:,})."
            for place, count in sweep.left.items()
        ],
        pending=[
            f"They could not be erased from {place} ({cause})."
            for place, cause in sweep.failures.items()
            if place not in away
        ],
        cleared=sorted(sweep.reached - sweep.failures.keys() | away),
    )
    write_text(memory, json.dumps({pictures: sweep.clean}, sort_keys=True))
    write_json(_file(workspace), vars(record))
    return record


def _staging(workspace: Workspace) -> set[str]:
    """The folders in object stores through which this workspace hands pictures to Spark and AWS Batch."""
    from vendimia.data.spark import Site

    params = load_params(workspace.params)
    urls = {Site(params.compute, workspace, dataset.source).staging for dataset in params.datasets.values()}
    if batch := params.compute.batch:
        urls |= {storage.join(batch.staging, folder) for folder in ("inputs", "jobs")}
    return set(filter(None, urls))
