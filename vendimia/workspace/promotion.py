"""Gate the selected model against the champion, and register it."""

from collections.abc import Iterable
from pathlib import Path

from vendimia.config.params import load_params
from vendimia.config.schema import Dataset, Params
from vendimia.data.records import TEST, VAL, Example
from vendimia.evaluation.gate import Verdict
from vendimia.files import read_json
from vendimia.layout import Workspace
from vendimia.models.bundle import Bundle
from vendimia.tables import read_rows
from vendimia.workspace import setup, store
from vendimia.workspace.registry import Registry, Version


def registered(workspace: Workspace, name: str) -> Version | None:
    """The version that holds the selected model. A bundle is gated once, so a rollback stays."""
    return Registry(workspace, name).holding(Bundle.at(workspace.dataset(name).model).identity)


def gate(workspace: Workspace, params: Params, name: str) -> Verdict:
    """Score the selected model and the champion now, on today's validation pictures."""
    paths = workspace.dataset(name)
    return _compare(
        workspace, name, params.datasets[name], Bundle.at(paths.model), paths.examples, paths.shards.glob("*.parquet")
    )


def gate_again(workspace: Workspace, name: str, version: Version) -> Verdict:
    """Put an unpublished version through the gate against today's champion, on its own validation pictures."""
    paths, registry = workspace.dataset(name), Registry(workspace, name)
    dataset = load_params(workspace.params).datasets.get(name) or Dataset(source="-")
    examples = store.versioned(workspace, name, version, paths.examples)
    shards = store.versioned_folder(workspace, name, version, paths.shards).values()
    verdict = _compare(workspace, name, dataset, store.bundle(workspace, name, version), examples, shards)
    version = registry.amend(version, version.record | {"gate": vars(verdict)})
    if verdict.promote:
        registry.promote(version)
    return verdict


def _compare(
    workspace: Workspace, name: str, dataset: Dataset, model: Bundle, table: Path, shards: Iterable[Path]
) -> Verdict:
    champion = Registry(workspace, name).champion
    if champion is None:
        return Verdict(True, "it is the first model")
    from vendimia.data.shards import Pictures  # these are too slow to import for a run with nothing to do
    from vendimia.evaluation.comparison import compare
    from vendimia.models.classifier import Classifier

    old, new = (Classifier(each, workspace.cache) for each in (store.bundle(workspace, name, champion), model))
    verdict = compare(old, new, read_rows(table, Example), Pictures(shards), workspace.cache, dataset, f"{name} gate")
    return Verdict(verdict.promote, verdict.reason.replace("the champion's", f"{champion.version}'s"))


def register(workspace: Workspace, name: str, verdict: Verdict) -> Version:
    """Commit the run and tag it. Every selected model becomes a version; only the verdict makes it champion."""
    paths, registry = workspace.dataset(name), Registry(workspace, name)
    bundle, metrics = Bundle.at(paths.model), read_json(paths.metrics)
    setup.commit(workspace, f"Train {name} {registry.next_version()} with {metrics['winner']}")
    version = registry.register(
        {
            "identity": bundle.identity,
            "winner": metrics["winner"],
            "classes": bundle.card.classes,
            "metrics": {split: metrics[split] for split in (VAL, TEST)},
            "lineage": bundle.card.lineage,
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
