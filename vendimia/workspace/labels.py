"""A data set's labels in the workspace: fetch and version the store's batches, and look a picture up."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from filelock import FileLock

from vendimia import progress
from vendimia.data import feedback, forgotten
from vendimia.data.feedback import Batch, Change
from vendimia.data.names import label_key, tidy
from vendimia.data.naming import Naming
from vendimia.data.records import NONE, PERSON, SOURCE
from vendimia.files import remove
from vendimia.layout import Workspace
from vendimia.listing import visible
from vendimia.tables import read_rows
from vendimia.workspace import dvc, ignoring, renames, setup, store
from vendimia.workspace.guard import exclusive
from vendimia.workspace.registry import Registry


@dataclass(frozen=True, slots=True)
class Known:
    label: str
    by: str


@dataclass(frozen=True, slots=True)
class ManifestLabel:
    hash: str
    label: str
    labelled_by: str


def restore(workspace: Workspace) -> None:
    """Check out the batches that Git records: fetch missing files, and delete those that another clone erased."""
    pointers = [str(pointer) for pointer in visible(workspace.root, "feedback/*/*.dvc") if feedback.surplus(pointer)]
    if pointers:
        with exclusive(workspace):
            ignoring.update(workspace)
            dvc.restore(workspace, pointers)


def batches(workspace: Workspace, name: str) -> list[Batch]:
    """With those in the inbox."""
    restore(workspace)
    folder = workspace.dataset(name).feedback
    with inbox_lock(workspace) if os.access(folder / feedback.INBOX, os.W_OK) else nullcontext():
        return feedback.read_batches(folder, inbox=True)


def inbox_lock(workspace: Workspace) -> FileLock:
    """Held only for a moment, and apart from the workspace's, so that labels are saved during a run."""
    return FileLock(workspace.state / "inbox.lock")


def seal(workspace: Workspace) -> None:
    """Hand the review page's labels to the run that is starting. Later ones wait for the next."""
    for inbox in workspace.root.glob(f"feedback/*/{feedback.INBOX}"):
        with inbox_lock(workspace):
            feedback.seal(inbox.parent)


def track(workspace: Workspace, name: str) -> None:
    """`dvc add` each batch that is new, was left untracked by a kill, or is missing from DVC's cache."""
    ignoring.update(workspace)
    paths = workspace.dataset(name)
    for batch in (*feedback.batch_folders(paths.feedback), *feedback.batch_folders(paths.saved_sets)):
        pointer = batch.with_suffix(".dvc")
        recorded = re.search(rb"md5: (\w+\.dir)", pointer.read_bytes() if pointer.exists() else b"")
        if not recorded:
            remove(pointer)
        if not recorded or not dvc.is_cached(workspace, recorded[1].decode()):
            dvc.track(workspace, batch)


def add(workspace: Workspace, name: str, batch: Batch, contents: feedback.Contents | None = None) -> None:
    feedback.write_batch(workspace.dataset(name).feedback, _without_forgotten(workspace, batch), contents)
    track(workspace, name)
    setup.commit(workspace, f"Undo feedback {batch.undoes} of {name}" if batch.undoes else f"Add feedback to {name}")


def save_set(workspace: Workspace, name: str, batch: Batch) -> None:
    feedback.write_batch(workspace.dataset(name).saved_sets, _without_forgotten(workspace, batch))
    track(workspace, name)
    setup.commit(workspace, f"Save the evaluation set {batch.origin} of {name}")


def _without_forgotten(workspace: Workspace, batch: Batch) -> Batch:
    if gone := forgotten.hashes(workspace) & batch.labels.keys():
        progress.say(
            f"{len(gone):,} of these pictures have been forgotten, so neither they nor their labels are stored."
        )
    return replace(batch, labels={key: each for key, each in batch.labels.items() if key not in gone})


def changes_by(batch: Batch, earlier: Sequence[Batch]) -> list[Change]:
    *_, (_, changes) = feedback.history([*earlier, batch])
    return changes


def known(workspace: Workspace, name: str, stored: Sequence[Batch], classes: Collection[str]) -> dict[str, Known]:
    """The labels that people gave, in today's names, but for those of forgotten pictures."""
    labels = merged(source_labels(workspace, name), stored, classes, renames.naming_now(workspace, name))
    for content in forgotten.hashes(workspace):
        labels.pop(content, None)
    return labels


def merged(
    in_source: Mapping[str, str], stored: Sequence[Batch], classes: Collection[str], naming: Naming
) -> dict[str, Known]:
    """The labels that people gave, by content hash, spelled as in `classes`. Feedback outranks the source."""
    spellings = {label_key(label): label for label in (NONE, *classes)}

    @functools.cache
    def spelled(label: str, by: str) -> Known:
        return Known(spellings.setdefault(label_key(label), tidy(label)), by)

    labels = {key: spelled(label, SOURCE) for key, label in in_source.items()}
    for key, each in feedback.latest(feedback.renamed(stored, naming)).items():
        if each.label and each.by == PERSON:
            labels[key] = spelled(each.label, PERSON)
    return labels


def source_labels(workspace: Workspace, name: str) -> dict[str, str]:
    """As the last run found them, in today's names."""
    if (manifest := workspace.dataset(name).manifest).exists():
        lock = path.read_text(encoding="utf-8") if (path := workspace.root / "dvc.lock").exists() else ""
        today = renames.since_run(renames.naming_now(workspace, name), name, lock, ())
    else:
        latest = Registry(workspace, name).find("latest")
        manifest, today = store.versioned(workspace, name, latest, manifest), renames.since(workspace, name, latest, ())
    return labels_in(read_rows(manifest, ManifestLabel), today)


def labels_in(manifest: Iterable[ManifestLabel], today: Callable[[str], str]) -> dict[str, str]:
    """The source's labels, in the names that `today` gives them. A picture that it labels in two ways has none."""
    labels = defaultdict(set)
    for row in manifest:
        if row.labelled_by == SOURCE and row.hash and row.label:
            labels[row.hash].add(today(row.label))
    return {key: label for key, (label, *others) in labels.items() if not others}
