"""Gate the selected model against the champion, and register it."""

from pathlib import Path

from vendimia.config.params import load_params
from vendimia.config.schema import Dataset, Params
from vendimia.data.records import TEST, VAL, Example
from vendimia.evaluation.gate import Verdict
from vendimia.files import read_json, remove
from vendimia.layout import Workspace
from vendimia.models.bundle import Bundle
from vendimia.tables import read_rows
from vendimia.workspace import setup, store
from vendimia.workspace.registry import Registry, Version


def registered(workspace: Workspace, name: str) -> Version | None:
    """The version that holds the selected model. A bundle is gated once, so a rollback stays."""
    return Registry(workspace, name).holding(Bundle(workspace.dataset(name).model).card.identity)


def gate(workspace: Workspace, params: Params, name: str) -> Verdict:
    """Score the selected model and the champion now, on today's validation pictures."""
    paths = workspace.dataset(name)
    return _compare(workspace, name, params.datasets[name], paths.model, paths.examples, paths.shards)


def gate_again(workspace: Workspace, name: str, version: Version) -> Verdict:
    """Put an unpublished version through the gate against today's champion, on its own validation pictures."""
    paths, registry = workspace.dataset(name), Registry(workspace, name)
    dataset = load_params(workspace.params).datasets.get(name) or Dataset(source="-")
    model, examples, shards = (
        store.versioned(workspace, name, version, output) for output in (paths.model, paths.examples, paths.shards)
    )
    try:
        verdict = _compare(workspace, name, dataset, model, examples, shards)
    finally:
        remove(shards)  # or its pictures would outlive `dvc gc`
    version = registry.amend(version, version.record | {"gate": vars(verdict)})
    if verdict.promote:
        registry.promote(version)
    return verdict


def _compare(workspace: Workspace, name: str, dataset: Dataset, model: Path, table: Path, shards: Path) -> Verdict:
    champion = Registry(workspace, name).champion
    if champion is None:
        return Verdict(True, "it is the first model")
    from vendimia.evaluation.comparison import compare  # too slow to import for a run with nothing to do
    from vendimia.models.classifier import Classifier

    old, new = (
        Classifier(folder, workspace.cache) for folder in (store.model_folder(workspace, name, champion), model)
    )
    verdict = compare(old, new, read_rows(table, Example), shards, dataset, f"{name} gate")
    return Verdict(verdict.promote, verdict.reason.replace("the champion's", f"{champion.version}'s"))


def register(workspace: Workspace, name: str, verdict: Verdict) -> Version:
    """Commit the run and tag it. Every selected model becomes a version; only the verdict makes it champion."""
    paths, registry = workspace.dataset(name), Registry(workspace, name)
    card, metrics = Bundle(paths.model).card, read_json(paths.metrics)
    setup.commit(workspace, f"Train {name} {registry.next_version()} with {metrics['winner']}")
    version = registry.register(
        {
            "identity": card.identity,
            "winner": metrics["winner"],
            "classes": card.classes,
            "metrics": {split: metrics[split] for split in (VAL, TEST)},
            "lineage": card.lineage,
            "gate": vars(verdict),
        }
    )
    apply_verdict(workspace, name)
    return version


def apply_verdict(workspace: Workspace, name: str) -> None:
    """Carry out the latest verdict. Apart from `register`, since a kill can fall between the two tags."""
    registry = Registry(workspace, name)
    latest = registry.versions[-1]
    if latest.record.get("gate", {}).get("promote") and not registry.was_champion(latest):
        registry.promote(latest)
        # Made ready now, so that it predicts later without writing to a disk that may be full.
        store.model_folder(workspace, name, latest)
