"""Gate the selected model against the champion, and register it."""

from pathlib import Path

from vendimia.config.params import load_params
from vendimia.config.schema import Dataset, Params
from vendimia.data.names import label_key, tidy
from vendimia.data.records import TEST, VAL, Example
from vendimia.evaluation.gate import Answers, Verdict, decide
from vendimia.files import read_json, remove
from vendimia.layout import Workspace
from vendimia.models.bundle import Bundle
from vendimia.parallel import chunks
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
    old, new = Bundle(store.model_folder(workspace, name, champion)), Bundle(model)
    examples = read_rows(table, Example)
    # The ledger sees to it that there are none, unless the user moved pictures, or two clones split them at once.
    seen = {
        example.group for example, hit in zip(examples, old.trained_on(e.hash for e in examples), strict=True) if hit
    }
    fair = [example for example in examples if example.split == VAL and example.group not in seen]
    names = {label_key(label): label for label in new.card.classes}
    renamed = {label_key(before): names.get(label_key(after), tidy(after)) for before, after in dataset.rename.items()}
    before = _answers(workspace, name, old, fair, shards, renamed | names)
    now = _answers(workspace, name, new, fair, shards, {})
    verdict = decide([example.label for example in fair], before, now, dataset.gate)
    return Verdict(verdict.promote, verdict.reason.replace("the champion's", f"{champion.version}'s"))


def _answers(
    workspace: Workspace, name: str, bundle: Bundle, examples: list[Example], shards: Path, names: dict[str, str]
) -> Answers:
    """`names` gives today's name for each of the model's classes; several may have become one."""
    from vendimia.data.shards import Pictures
    from vendimia.models.classifier import Classifier
    from vendimia.training.features import Features

    model = Classifier(bundle.folder, workspace.cache)
    features = Features(model.engine, Pictures(shards), f"{name} gate")
    today = {label: names.get(label_key(label), label) for label in model.classes}
    rows = []
    for chunk in chunks(features.of([(example.hash, 0) for example in examples], keep=bundle.is_frozen), 64):
        for prediction in model.decide(chunk):
            rows.append(dict.fromkeys(today.values(), 0.0))
            for label, probability in prediction.probabilities.items():
                rows[-1][today[label]] += probability
    return Answers(sorted(set(today.values())), rows)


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
