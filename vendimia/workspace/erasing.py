"""Find forgotten pictures in a workspace's versions, and erase them from its caches and remotes."""

import functools
import re
from collections.abc import Set
from dataclasses import dataclass, field
from pathlib import Path

from vendimia import progress
from vendimia.config.params import load_params
from vendimia.data.forgotten import FORGOTTEN
from vendimia.errors import describe
from vendimia.files import digest, read_json, remove, write_json
from vendimia.layout import Workspace
from vendimia.tables import read_rows
from vendimia.workspace import dvc, pruning, shared_cache, store
from vendimia.workspace.git import Git
from vendimia.workspace.objects import CENTRES, Objects, in_centres
from vendimia.workspace.registry import TAGS, Registry, Version, dataset_names


@dataclass(frozen=True, slots=True)
class _Row:
    hash: str
    status: str


@dataclass
class Erasure:
    """How far this clone has got. Each list holds sentences."""

    pictures: str = digest([])  # names the set that it is about
    erased: list[str] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)  # what is not this workspace's alone
    pending: list[str] = field(default_factory=list)  # what a later run tries again

    def covers(self, hashes: Set[str]) -> bool:
        return self.pictures == digest(sorted(hashes)) and not self.pending


def _file(workspace: Workspace) -> Path:
    return workspace.state / "erasure.json"


def last_erasure(workspace: Workspace) -> Erasure:
    return Erasure(**read_json(file)) if (file := _file(workspace)).exists() else Erasure()


def problems(workspace: Workspace) -> list[str]:
    """Sentences for `status`, about what is not erased yet."""
    return [f"Forgotten pictures are not all erased. {each}" for each in last_erasure(workspace).pending]


def start_anew(workspace: Workspace) -> None:
    write_json(_file(workspace), vars(Erasure(pending=["No run has succeeded since `vendimia forget`."])))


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
    found: set[str] = set()
    for entry in read_json(store.versioned(workspace, name, version, workspace.dataset(name).model)) if hashes else ():
        if re.fullmatch(CENTRES, entry["relpath"]):
            with store.fetched(workspace, name, version, entry["md5"]).open("rb") as stream:
                found |= {entry["md5"]} if in_centres(stream, hashes) else set()
    return found


def erase(workspace: Workspace, hashes: Set[str]) -> None:
    """What a champion or a data set's current outputs need stays, until a later run has replaced them."""
    before, git, names = last_erasure(workspace), Git(workspace.root), load_params(workspace.params).datasets
    record, in_use = Erasure(digest(sorted(hashes)), before.erased if before.pending else []), set()
    pruning.drop_from_caches(workspace, hashes)
    remove(workspace.state / "versions")  # where release 0.1.0 linked its bundles
    for name in dataset_names(git.refs(TAGS)):
        if name not in names and hashes:
            _remove_outputs(workspace, name)
        if (champion := Registry(workspace, name).champion) and (held := in_model(workspace, name, champion, hashes)):
            advice = "Run that data set" if name in names else "Delete its tags, or add that data set again"
            record.pending.append(f"The champion {name}@{champion.version} holds their features. {advice}.")
            in_use |= held
    outputs = store.recorded_outputs((workspace.root / "dvc.lock").read_text(encoding="utf-8"))
    current = {md5 for path, md5 in outputs.items() if Path(path).parts[1] in names}
    changes = git.run("log", "--all", "--patch", "--full-history", "-m", "--format=", "--", "dvc.lock", "feedback")
    history, cache = {*re.findall(r"[0-9a-f]{32}\.dir", changes), *current}, None
    with dvc.stores(workspace) as stores:
        for title, open_store in stores.items():
            try:
                filesystem, folder = open_store()
                objects = Objects(filesystem, folder)
                objects.complete(current, cache := cache or objects)
                is_private = Path(folder).is_relative_to(workspace.root)  # it may have outputs that no commit recorded
                ours = objects.of_vendimia() if is_private else objects.of_vendimia() & history
                _erase_from(objects, title, hashes, ours, in_use | objects.listed_in(current).keys(), record)
            except Exception as error:
                record.pending.append(f"They could not be erased from {title} ({describe(error)}).")
    _erase_shared(workspace, hashes, record)
    for sentence in record.pending:
        progress.say(f"Forgotten pictures are not all erased yet. {sentence}")
    write_json(_file(workspace), vars(record))


def _erase_shared(workspace: Workspace, hashes: Set[str], record: Erasure) -> None:
    for title, open_cache in shared_cache.everywhere(workspace).items():
        try:
            if open_cache().erase(hashes):
                record.erased.append(f"Erased from the feature cache {title}.")
        except Exception as error:
            record.pending.append(f"They could not be erased from the feature cache {title} ({describe(error)}).")


def _erase_from(
    objects: Objects, title: str, hashes: Set[str], ours: Set[str], in_use: Set[str], record: Erasure
) -> None:
    holding, others = objects.holding(hashes), objects.listed_in(objects.listings.keys() - ours)
    if counts := objects.erase({md5: kind for md5, kind in holding.items() if md5 not in others and md5 not in in_use}):
        record.erased.append(f"Erased from {title}: {', '.join(f'{kind} ({n:,})' for kind, n in counts.items())}.")
    if shared := holding.keys() & others.keys():
        record.shared.append(
            f"Left in {title}: files of other workspaces, or of DVC data of your own ({len(shared):,})."
        )
    if holding.keys() & in_use and not record.pending:
        record.pending.append("Another data set still has them. `vendimia run` retrains it.")


def _remove_outputs(workspace: Workspace, name: str) -> None:
    """Of a data set that has left params.yaml, which no run will rewrite. Its versions are in DVC's cache."""
    paths = workspace.dataset(name)
    for folder in (
        paths.originals.parent,
        paths.runs,
        paths.model,
        paths.report.parent,
        workspace.state / "sources" / name,
    ):
        remove(folder)
