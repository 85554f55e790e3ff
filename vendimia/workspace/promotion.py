"""Gate the selected model against the champion, and register it."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from vendimia import progress
from vendimia.config.params import load_params
from vendimia.config.schema import Dataset, Params
from vendimia.data.balance import examples_of
from vendimia.data.records import DRAWN, HEAP, TEST, TRAIN, VAL, Example, SourceFile
from vendimia.evaluation.metrics import OUTCOMES, Outcome
from vendimia.evaluation.verdict import Verdict
from vendimia.files import digest, read_json
from vendimia.layout import Workspace
from vendimia.listing import visible
from vendimia.models.bundle import Bundle
from vendimia.tables import read_rows
from vendimia.workspace import renames, setup, store
from vendimia.workspace.git import Git
from vendimia.workspace.registry import Registry, Version


def selected(workspace: Workspace, name: str) -> Version | None:
    """The latest version that holds the model which the last run selected. A clone that lacks that has its newest."""
    registry, model = Registry(workspace, name), workspace.dataset(name).model
    return registry.holding(Bundle.at(model).identity) if model.exists() else next(reversed(registry.versions), None)


def registered(workspace: Workspace, name: str) -> Version | None:
    """The version that holds the selected model, unless that is to be registered, for the first time or anew."""
    registry = Registry(workspace, name)
    found = registry.holding(Bundle.at(workspace.dataset(name).model).identity)
    return None if found and _is_back(registry, found) else found


def _is_back(registry: Registry, version: Version) -> bool:
    """Whether an undo of labels, pictures or settings led back to this earlier model, which is then gated again.

    Otherwise the champion would keep what was undone. A person's choice of champion stands.
    """
    latest, git = registry.versions[-1], Git(registry.workspace.root)
    if version in (latest, registry.champion):
        return False
    head = git.commit_of("HEAD")
    if head == version.commit or (head != latest.commit and git.is_ancestor("HEAD", latest.commit)):
        return False  # an old commit is checked out
    if latest == registry.champion and version.record.get("weights") == latest.record.get("weights", ""):
        return True  # only the thresholds were set back
    return not registry.manual_promotion and not registry.was_rolled_back(version)


def gate(workspace: Workspace, params: Params, name: str, *, accept_shrink: bool = False) -> Verdict:
    """Compare the selected model with the champion. A refusal names a finalist that would pass, if any would."""
    paths, registry, dataset = workspace.dataset(name), Registry(workspace, name), params.datasets[name]
    model, metrics = Bundle.at(paths.model), read_json(paths.metrics)
    if overruled := _overruled_twin(registry, _origins(workspace, name, dataset)):
        same = f"the same pictures, labels and settings as {overruled.version}"
        return Verdict(False, f"it learnt from {same}, and a person chose another champion over that")
    judge = _judge(workspace, name, dataset, paths.manifest, visible(paths.shards, "*.parquet"), accept_shrink)
    verdict = judge(model, paths.candidate(metrics["winner"]) / OUTCOMES)
    others = [key for key, line in metrics["candidates"].items() if "reason" not in line and key != metrics["winner"]]
    for key in () if verdict.promote or verdict.is_suspect else others:
        if judge(Bundle.at(paths.candidate(key) / "bundle"), paths.candidate(key) / OUTCOMES).promote:
            offer = f"though `vendimia promote {name} {key}` takes a finalist that would pass"
            return replace(verdict, reason=f"{verdict.reason}, {offer}")
    return verdict


def _origins(workspace: Workspace, name: str, dataset: Dataset) -> dict[str, str]:
    """Digests of the selected model's weights, and of the pictures, labels and settings that it learnt from.

    The second is blind to saved sets, test pictures, thresholds, releases and machines.
    """
    paths = workspace.dataset(name)
    card, examples = Bundle.at(paths.model).card, read_rows(paths.examples, Example)
    pictures = [(each.hash, each.label) for each in examples if each.split in (TRAIN, VAL, HEAP)]
    recipe = [card.lineage.get(key) for key in ("settings", "base_weights", "names")]
    basis = digest(pictures, recipe, dataset.model_dump(include={"split", "balance", "group_pattern"}))
    return {"weights": digest(card.sha256), "basis": basis}


def _overruled_twin(registry: Registry, origins: Mapping[str, str]) -> Version | None:
    """A version of the same origin that a person rolled back or passed over, unless the champion has that origin."""
    twins = [each for each in registry.versions if any(each.record.get(k) == v for k, v in origins.items())]
    if registry.champion in twins:
        return None
    choice = registry.manual_promotion
    return next((t for t in twins if registry.was_rolled_back(t) or (choice and t.time <= choice.time)), None)


def gate_again(workspace: Workspace, name: str, version: Version) -> Verdict:
    """Put an unpublished version through the gate against today's champion, on its own validation pictures."""
    paths, registry = workspace.dataset(name), Registry(workspace, name)
    dataset = load_params(workspace.params).datasets.get(name) or Dataset(source="-")
    manifest = store.versioned(workspace, name, version, paths.manifest)
    shards = store.versioned_folder(workspace, name, version, paths.shards).values()
    outcomes = outcomes_of(workspace, name, version)
    verdict = _judge(workspace, name, dataset, manifest, shards)(store.bundle(workspace, name, version), outcomes)
    version = registry.amend(version, version.record | {"gate": asdict(verdict)})
    if verdict.promote:
        registry.promote(version)
    return verdict


def outcomes_of(workspace: Workspace, name: str, version: Version) -> Path:
    folder = workspace.dataset(name).candidate(version.record["winner"])
    return store.versioned_folder(workspace, name, version, folder, only=OUTCOMES)[OUTCOMES]


def _judge(
    workspace: Workspace,
    name: str,
    dataset: Dataset,
    manifest: Path,
    shards: Iterable[Path],
    accept_shrink: bool = False,
) -> Callable[[Bundle, Path], Verdict]:
    """A function from a challenger, and the file of its outcomes, to the verdict."""
    champion = Registry(workspace, name).champion
    if champion is None:
        return lambda *challenger: Verdict(True, "it is the first model")
    from vendimia.data.shards import Pictures  # these are too slow to import for a run with nothing to do
    from vendimia.evaluation.comparison import Comparison
    from vendimia.evaluation.scoring import Scorer

    model, rows = store.open_model(workspace, f"{name}@{champion.version}", lazy=True), read_rows(manifest, SourceFile)
    examples, pictures = examples_of(rows), Pictures(shards)

    @functools.cache
    def refitted() -> list[Outcome]:
        from vendimia.training.refit import refit

        progress.say(f"{champion.version} trained on most of today's validation groups, so its recipe is refitted.")
        return refit(workspace, name, model.bundle, examples, pictures)

    comparison = Comparison(
        champion=model,
        gate=champion.gate,
        stored=read_rows(outcomes_of(workspace, name, champion), Outcome) if champion.record else [],
        its_manifest=read_rows(
            store.versioned(workspace, name, champion, workspace.dataset(name).manifest), SourceFile
        ),
        name_today=functools.cache(renames.since(workspace, name, champion, {each.label for each in examples})),
        refit=refitted,
        examples=examples,
        manifest=rows,
        scorer=Scorer(pictures, workspace.cache, f"{name} gate"),
        dataset=dataset,
        accept_shrink=accept_shrink,
    )
    return lambda challenger, outcomes: comparison.verdict(challenger, read_rows(outcomes, Outcome))


def register(workspace: Workspace, name: str, verdict: Verdict) -> Version:
    """Commit the run and tag it. Every selected model becomes a version; only the verdict makes it champion."""
    paths, registry = workspace.dataset(name), Registry(workspace, name)
    bundle, metrics = Bundle.at(paths.model), read_json(paths.metrics)
    setup.commit(workspace, f"Train {name} {registry.next_version()} with {metrics['winner']}")
    version = registry.register(
        {
            "identity": bundle.identity,
            **_origins(workspace, name, load_params(workspace.params).datasets[name]),
            "winner": metrics["winner"],
            "classes": bundle.card.classes,
            "metrics": {split: metrics[split] for split in (VAL, TEST, "sets", DRAWN) if split in metrics},
            "usual": metrics["usual"],
            "lineage": bundle.card.lineage,
            "gate": asdict(verdict),
        }
    )
    apply_verdict(workspace, name)
    return version


def apply_verdict(workspace: Workspace, name: str) -> None:
    """Carry out the latest verdict. Apart from `register`, since a kill can fall between the two tags."""
    registry = Registry(workspace, name)
    latest = registry.versions[-1]
    if latest.gate.get("promote") and not registry.was_champion(latest):
        registry.promote(latest)
