"""`vendimia forget`: say what would be erased, then list the pictures as forgotten, erase them and retrain.

Once they are listed, every run of every clone erases them, so a kill or a failure only delays that.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vendimia import progress, storage
from vendimia.config.params import Changes, known_dataset, load_params
from vendimia.data import feedback, forgotten
from vendimia.data.names import listed
from vendimia.data.records import SOURCE, SourceFile
from vendimia.errors import TransientError, UserError, describe
from vendimia.flows import launch
from vendimia.layout import Workspace
from vendimia.listing import expand
from vendimia.tables import read_rows
from vendimia.tasks import forgotten as hooks
from vendimia.workspace import erasing, labels, setup, store, sync
from vendimia.workspace.git import Git
from vendimia.workspace.guard import exclusive
from vendimia.workspace.notes import read_notes
from vendimia.workspace.registry import TAGS, Registry, Version, dataset_names


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What `forget` would do, for the person to confirm."""

    pictures: dict[str, str]  # a name for each hash
    repeated: list[str]
    unknown: list[str]  # the names of those that no version has
    mates: list[str]  # other pictures of their groups, which stay
    datasets: list[str]  # to retrain
    chosen: list[str]  # of those, the ones whose latest model was rolled back
    versions: list[str]  # those that lose the pictures
    in_source: list[str]  # the files of the source that hold them, which only its owner can delete

    def lines(self) -> list[str]:
        facts = {
            f"Pictures to forget ({len(self.pictures):,})": list(self.pictures.values()),
            "Of those, forgotten before": self.repeated,
            "Of those, in no version, and only kept out from now on": self.unknown,
            "Copies or photos of the same subject, which stay unless you name them too": self.mates,
            "Versions that lose them, keep their other pictures and stay usable": self.versions,
            "Data sets to retrain": self.datasets,
            "Of those, rolled back, which a new model that passes the gate will end": self.chosen,
        }
        return [f"{title}: {listed(values, 30)}." for title, values in facts.items() if values]


def plan(workspace: Workspace, name: str, named: Sequence[str]) -> Plan:
    """Find the named pictures, and the versions of any data set that have them. It erases nothing."""
    with exclusive(workspace):
        sync.pull(workspace)
        labels.restore(workspace)
        datasets = load_params(workspace.params).datasets
        known_dataset(datasets, name)
        registries = [Registry(workspace, each) for each in dataset_names(Git(workspace.root).refs(TAGS))]
        pictures = _identify(workspace, name, named)
        hashes, versions, seen = pictures.keys(), [], set[str]()
        current = {each: _current(workspace, each) for each in datasets}
        affected = {each for each, files in current.items() if any(row.hash in hashes for row in files)}
        rows = list[SourceFile]()
        for registry in registries:
            for version in progress.track(registry.versions, f"Looking at {registry.name}", len(registry.versions)):
                with suppress(UserError, TransientError):  # it is lost already
                    if held := erasing.in_data(workspace, registry.name, version, hashes):
                        seen |= held
                        versions.append(registry.tag_of(version))
                        if version == registry.versions[-1]:
                            affected.add(registry.name)
                            rows += _manifest(workspace, registry.name, version)
    groups, repeated = {row.group for row in rows if row.hash in hashes} - {""}, hashes & forgotten.hashes(workspace)
    named_rows = [row for files in (rows, *current.values()) for row in files if row.hash in hashes]
    return Plan(
        pictures=pictures,
        repeated=[pictures[content] for content in sorted(repeated)],
        unknown=[pictures[content] for content in sorted(hashes - repeated - seen)],
        mates=sorted({row.file for row in rows if row.group in groups and row.hash not in hashes}),
        datasets=sorted(affected & datasets.keys()),
        chosen=[r.name for r in registries if r.name in affected and r.versions and r.was_rolled_back(r.versions[-1])],
        versions=versions,
        in_source=sorted({row.file for row in named_rows if row.labelled_by == SOURCE}),
    )


def _manifest(workspace: Workspace, name: str, version: Version) -> list[SourceFile]:
    return read_rows(store.versioned(workspace, name, version, workspace.dataset(name).manifest), SourceFile)


def _current(workspace: Workspace, name: str) -> list[SourceFile]:
    """The files that the last run ingested."""
    files = workspace.dataset(name).files
    return read_rows(files, SourceFile) if files.exists() else []


def _known(workspace: Workspace, name: str) -> Iterator[list[tuple[str, str]]]:
    """Names with their hashes: today's first, then those of ever older versions."""
    paths = workspace.dataset(name)
    batches = [*labels.batches(workspace, name), *feedback.read_batches(paths.saved_sets)]
    labelled = [(label.name, content) for batch in batches for content, label in batch.labels.items()]
    yield [*((row.file, row.hash) for row in _current(workspace, name)), *labelled]
    for version in reversed(Registry(workspace, name).versions):
        with suppress(UserError, TransientError):
            yield [(row.file, row.hash) for row in _manifest(workspace, name, version)]


def _identify(workspace: Workspace, name: str, named: Sequence[str]) -> dict[str, str]:
    """A file counts by its content. Any other word is the end of a known name, or the start of a hash."""
    is_file = {word: storage.exists(word) if storage.is_url(word) else Path(word).exists() for word in named}
    files = expand([word for word in named if is_file[word]]) if any(is_file.values()) else []
    pictures = {hashlib.sha256(storage.read(file)).hexdigest(): storage.printable(file) for file in files}
    words = [word for word in named if not is_file[word]]
    for known in _known(workspace, name) if words else ():
        for word in list(words):
            is_hash = bool(re.fullmatch("[0-9a-f]{12,64}", word))
            matches = {
                content: file
                for file, content in known
                if content and (f"/{file}".endswith(f"/{word}") or (is_hash and content.startswith(word)))
            }
            if len(matches) > 1:
                choices = listed([f"{file} ({content[:12]})" for content, file in matches.items()], 5)
                raise UserError(f"'{word}' is several pictures: {choices}. Give more of its path, or its hash.")
            if matches:
                pictures |= matches
                words.remove(word)
        if not words:
            break
    if strange := [word for word in words if not re.fullmatch("[0-9a-f]{64}", word)]:
        raise UserError(f"'{strange[0]}' is neither a file, nor a name or hash in `vendimia manifest {name}`.")
    return pictures | {word: word for word in words}


def carry_out(workspace: Workspace, plan: Plan) -> list[str]:
    """Returns what was erased, how the retraining went and what is out of reach, in sentences.

    A retraining that fails or is held back is no failure of this command: the champion serves on without the pictures.
    """
    with exclusive(workspace):
        erasing.begin(workspace)
        forgotten.add(workspace, plan.pictures)
        hooks.remove_from_feedback(workspace, forgotten.hashes(workspace))
        setup.commit(workspace, f"Forget {len(plan.pictures)} pictures")
        untold = _publish(workspace)
        erasure = hooks.erase(workspace)
        verdicts = [_retrain(workspace, name) for name in plan.datasets]
        untold = untold and _publish(workspace)
    if pending := [*erasing.last_erasure(workspace).pending, *untold]:
        raise UserError(" ".join(["Not all is erased.", *pending, "Every run tries again.", *erasure.erased]))
    return [
        *erasure.erased,
        "Erased from the feedback, the reports and the caches of features.",
        *erasure.shared,
        *verdicts,
        f"Out of reach: {'; '.join(_out_of_reach(workspace, plan))}.",
    ]


def _out_of_reach(workspace: Workspace, plan: Plan) -> Iterator[str]:
    if plan.in_source:
        yield f"the source, which had {listed(plan.in_source, 5)} at the last run"
    if folders := [folder for name in plan.datasets for folder in read_notes(workspace, name).sorted_folders]:
        yield f"copies in sorted folders ({listed(folders, 5)})"
    yield from (
        "other clones, until their next run",
        "a running server's memory",
        "exported models, backups, a bucket's old object versions",
        "a remote or feature cache that the settings no longer name",
        "what a trained network's weights learnt",
        "names, labels, hashes and 256-bit fingerprints in the ledger, Git's history and old manifests",
    )


def _publish(workspace: Workspace) -> list[str]:
    """Tell the other clones, before their objects change on the remote. Returns a sentence if that fails."""
    try:
        sync.push(workspace)
    except (UserError, TransientError) as error:
        return [f"Other clones have not been told. {error}"]
    return []


def _retrain(workspace: Workspace, name: str) -> str:
    try:
        return f"{name}: {launch.run(workspace, Changes(name=name))[name].verdict}"
    except Exception as error:
        return f"{name} was not retrained, and its champion serves on without them. {describe(error)}"
