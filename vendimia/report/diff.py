"""`vendimia diff`: what changed between two versions."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML

from vendimia.data.balance import examples_of
from vendimia.data.records import HEAP, OK, SAVED, TRAIN, SourceFile
from vendimia.data.shards import Pictures
from vendimia.evaluation.scoring import Scorer
from vendimia.layout import Workspace
from vendimia.tables import read_rows
from vendimia.workspace import renames, store
from vendimia.workspace.git import Git
from vendimia.workspace.registry import Version


@dataclass(frozen=True)
class Change:
    subject: str  # a file or a setting
    before: Any
    after: Any


@dataclass(frozen=True)
class Flip(Change):
    label: str


@dataclass(frozen=True, kw_only=True)
class Diff:
    before: str
    after: str
    added: list[Change]
    removed: list[Change]
    relabelled: list[Change]
    moved: list[Change]  # between splits, or in and out of use
    settings: list[Change]
    compared: int  # the second version's held-out pictures, less the groups that the first trained on
    flipped: list[Flip]


def diff(workspace: Workspace, name: str, first: str, second: str) -> Diff:
    """Pictures are matched by content, so a renamed file is no change."""
    registry, paths = store.open_registry(workspace, name), workspace.dataset(name)
    versions = registry.find(first), registry.find(second)
    manifests = [read_rows(store.versioned(workspace, name, each, paths.manifest), SourceFile) for each in versions]
    old, new = map(_pictures, manifests)
    both = [(old[content], row) for content, row in new.items() if content in old]
    before, after = (dict(_flattened(_settings(workspace, name, each))) for each in versions)

    examples = [each for each in examples_of(manifests[1]) if each.split != TRAIN]
    models = [store.open_model(workspace, f"{name}@{each.version}") for each in versions]
    trained = models[0].bundle.trained_on(each.hash for each in examples)
    seen = {each.group for each, hit in zip(examples, trained, strict=True) if hit}
    examples = list({each.hash: each for each in examples if each.group not in seen}.values())
    for settings, model in zip((before, after), models, strict=True):
        settings |= {f"levels.{kind}": list(ends) for kind, ends in model.bundle.card.backbone.rendering.levels.items()}
    files = {row.hash: row.file for row in manifests[1] if row.status == OK or row.split == HEAP}
    shards = store.versioned_folder(workspace, name, versions[1], paths.shards).values()
    scorer = Scorer(Pictures(shards), workspace.cache, "Comparing")
    earlier, later = (renames.naming_at(workspace, name, each) for each in versions)
    name_later = functools.cache(later.since(earlier.renames, models[1].classes))
    names = list(map(name_later, models[0].classes)), models[1].classes
    answers = [scorer.outcomes(model, examples, classes) for model, classes in zip(models, names, strict=True)]
    return Diff(
        before=versions[0].version,
        after=versions[1].version,
        added=[Change(row.file, None, row.label) for content, row in new.items() if content not in old],
        removed=[Change(row.file, row.label, None) for content, row in old.items() if content not in new],
        relabelled=[Change(b.file, a.label, b.label) for a, b in both if name_later(a.label) != b.label],
        moved=[Change(b.file, _use(a), _use(b)) for a, b in both if _use(a) != _use(b)],
        settings=[
            Change(key, before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)
        ],
        compared=len(examples),
        flipped=[
            Flip(files[b.hash], a.predicted, b.predicted, b.label)
            for a, b in zip(*answers, strict=True)
            if a.predicted != b.predicted
        ],
    )


def _pictures(manifest: list[SourceFile]) -> dict[str, SourceFile]:
    """Each content hash's row: the one in use, if any is."""
    rows = (row for row in manifest if row.hash and row.label and row.labelled_by != SAVED)
    return {row.hash: row for row in sorted(rows, key=lambda row: row.status == OK)}


def _use(row: SourceFile) -> str:
    return row.split if row.status == OK else "left out"


def _settings(workspace: Workspace, name: str, version: Version) -> dict[str, Any]:
    """The data set's own, the seed, and the winner with its recipe."""
    params = YAML(typ="safe").load(Git(workspace.root).run("show", f"{version.commit}:params.yaml"))
    winner, lineage = version.record.get("winner"), version.record.get("lineage", {})
    recipe = {key: value for key, value in lineage.get("settings", {}).items() if key not in ("seed", "filters")}
    return {
        "seed": params.get("seed"),
        **(params.get("datasets", {}).get(name) or {}),
        "winner": winner,
        "recipe": recipe,
        "packages": lineage.get("packages", {}),
    }


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
