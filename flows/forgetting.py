"""`vendimia forget`: say what erasing some pictures would cost, then list them as forgotten and run.

The run does the rest, in this clone and in every other, so a kill or a failure only delays it.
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
from vendimia.data.scan import scan
from vendimia.errors import TransientError, UserError, describe
from vendimia.flows import launch
from vendimia.layout import Workspace
from vendimia.listing import expand
from vendimia.tables import read_rows
from vendimia.workspace import erasing, labels, setup, store, sync
from vendimia.workspace.git import Git
from vendimia.workspace.guard import exclusive
from vendimia.workspace.notes import read_notes
from vendimia.workspace.registry import TAGS, Registry, Version, dataset_names


@dataclass(frozen=True, kw_only=True)
class Plan:
    pictures: dict[str, str]  # a name for each hash
    repeated: list[str]
    unknown: list[str]  # the names of those that no version has
    mates: list[str]  # other pictures of their groups, which stay
    datasets: list[str]  # to retrain
    not_rebuilt: list[str]
    not_served: list[str]
    champions: list[str]  # among the latter
    in_source: list[str]

    def lines(self) -> list[str]:
        facts = {
            f"Pictures to forget ({len(self.pictures):,})": list(self.pictures.values()),
            "Of those, forgotten before": self.repeated,
            "Of those, in no version, and only kept out from now on": self.unknown,
            "Copies or photos of the same subject, which stay unless you name them too": self.mates,
            "Versions that can then no longer be rebuilt, evaluated or compared": self.not_rebuilt or ["none"],
            "Versions that can then no longer be served": self.not_served or ["none"],
            "Champions that the retrained model replaces, whatever the gate says": self.champions,
            "Data sets to run, and to retrain if they have the pictures": self.datasets,
        }
        return [f"{title}: {listed(values, 30)}." for title, values in facts.items() if values]


def plan(workspace: Workspace, name: str, named: Sequence[str]) -> Plan:
    with exclusive(workspace):
        sync.pull(workspace)
        labels.restore(workspace)
        datasets = load_params(workspace.params).datasets
        known_dataset(datasets, name)
        registries = [Registry(workspace, each) for each in dataset_names(Git(workspace.root).refs(TAGS))]
        pictures = _identify(workspace, name, named)
        hashes, rows, not_rebuilt, not_served, champions = pictures.keys(), list[SourceFile](), [], [], []
        affected, sourced = (
            {name, *(each for each in datasets if not hashes.isdisjoint(_current(workspace, each).values()))},
            list[SourceFile](),
        )
        for registry in registries:
            for version in progress.track(registry.versions, f"Looking at {registry.name}", len(registry.versions)):
                tag = registry.tag_of(version)
                with suppress(UserError, TransientError):  # it is lost already
                    if erasing.in_data(workspace, registry.name, version, hashes):
                        not_rebuilt.append(tag)
                        if version in (registry.champion, registry.versions[-1]):
                            affected.add(registry.name)
                            rows += _manifest(workspace, registry.name, version)
                    if erasing.in_model(workspace, registry.name, version, hashes):
                        not_served.append(tag)
                        champions += [tag] * (version == registry.champion)
        for each in sorted(affected & datasets.keys()):
            try:
                sourced += (entry.row for entry in scan(workspace, each, datasets[each], forgetting=hashes).found)
            except UserError as error:
                raise UserError(
                    f"Nothing was erased, as '{each}' could not be retrained. {error} Then forget them again."
                ) from None
    groups, own = {row.group for row in rows if row.hash in hashes} - {""}, {r.file for r in rows if r.hash in hashes}
    return Plan(
        pictures=pictures,
        repeated=[pictures[content] for content in sorted(hashes & forgotten.hashes(workspace))],
        unknown=[] if not_rebuilt else list(pictures.values()),
        mates=sorted({row.file for row in rows if row.group in groups and row.hash not in hashes}),
        datasets=sorted(affected & datasets.keys()),
        not_rebuilt=not_rebuilt,
        not_served=not_served,
        champions=champions,
        in_source=sorted(
            {
                row.file
                for row in sourced
                if row.labelled_by == SOURCE and (row.hash in hashes or (row.etag and row.file in own))
            }
        ),
    )


def _manifest(workspace: Workspace, name: str, version: Version) -> list[SourceFile]:
    return read_rows(store.versioned(workspace, name, version, workspace.dataset(name).manifest), SourceFile)


def _current(workspace: Workspace, name: str) -> dict[str, str]:
    """The hash of each file that the last run ingested."""
    files = workspace.dataset(name).files
    return {row.file: row.hash for row in read_rows(files, SourceFile)} if files.exists() else {}


def _known(workspace: Workspace, name: str) -> Iterator[list[tuple[str, str]]]:
    """Names with their hashes: today's first, then those of ever older versions."""
    paths = workspace.dataset(name)
    batches = [*labels.batches(workspace, name), *feedback.read_batches(paths.saved_sets)]
    labelled = [(label.name, content) for batch in batches for content, label in batch.labels.items()]
    yield [*_current(workspace, name).items(), *labelled]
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
    """Returns what was erased and what is out of reach, in sentences."""
    with exclusive(workspace):
        erasing.start_anew(workspace)
        forgotten.add(workspace, plan.pictures)
        setup.commit(workspace, f"Forget {len(plan.pictures)} pictures")
        try:
            results = [launch.run(workspace, Changes(name=name), accept_shrink=True)[name] for name in plan.datasets]
        except Exception as error:
            raise UserError(
                f"{describe(error)} The pictures are listed as forgotten, but not yet erased, and the champion still "
                "serves. The next `vendimia run` that succeeds erases them."
            ) from error
    folders = [folder for name in plan.datasets for folder in read_notes(workspace, name).sorted_folders]
    compute = load_params(workspace.params).compute
    staged = [each for each in (compute.spark_master and "Spark", compute.batch and "AWS Batch") if each]
    beyond = [
        *[f"the source, which still has {listed(plan.in_source, 5)}"] * bool(plan.in_source),
        *[f"copies in sorted folders ({listed(folders, 5)})"] * bool(folders),
        *[f"the pictures and models that are staged for {' and '.join(staged)}"] * bool(staged),
        "other clones, until their next run",
        "exported models, backups, a bucket's old object versions",
        "a remote or feature cache that the settings no longer name",
        "what a fine-tuned network's weights learnt",
        "names, labels and hashes in Git's history and in old manifests",
    ]
    erasure = erasing.last_erasure(workspace)
    if erasure.pending:
        raise UserError(" ".join(["Not all is erased.", *erasure.pending, "Every run tries again.", *erasure.erased]))
    return [
        *(f"{name}: {result.verdict}" for name, result in zip(plan.datasets, results, strict=True)),
        "Erased from the feedback, the reports and the caches of features.",
        *erasure.erased,
        *erasure.shared,
        f"Out of reach: {'; '.join(beyond)}.",
    ]
