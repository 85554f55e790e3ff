"""Gather what the page shows, and render it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from vendimia.config.schema import PARTNER, SCREEN, Params
from vendimia.data.groups import describe_ignored
from vendimia.data.links import Link
from vendimia.data.manifest import summarise, summarise_heap
from vendimia.data.records import HEAP, OK, SPLITS, TEST, TRAIN, Example, SourceFile
from vendimia.data.shards import Pictures
from vendimia.data.split import LABELLED_ELSEWHERE
from vendimia.evaluation.calibration import mark_unsure
from vendimia.evaluation.metrics import OUTCOMES, Outcome
from vendimia.evaluation.shortcut import MAX_CLASSES, border_check
from vendimia.files import file_hash, read_json
from vendimia.layout import DatasetPaths, Workspace
from vendimia.models.bundle import Bundle
from vendimia.report import freshness, plots
from vendimia.report.gallery import Gallery
from vendimia.report.headline import headline, is_too_few, tested
from vendimia.report.heap import heap_of
from vendimia.report.heat import HeatMaps
from vendimia.report.leaderboard import leaderboard
from vendimia.tables import read_rows
from vendimia.workspace.registry import Registry
from vendimia.workspace.standing import outcome

FILES_PER_REASON = 200


@dataclass(frozen=True)
class Detail:
    """One trained candidate, on the test split."""

    name: str
    scores: dict[str, Any]
    curves: list[str]
    confusion: Counter[tuple[str, str]]
    totals: Counter[str]

    @property
    def shown(self) -> list[str]:
        """All the classes, or of many, those with the lowest F1."""
        f1 = self.scores["f1"]
        return list(f1) if len(f1) <= MAX_CLASSES else sorted(f1, key=f1.get)[:MAX_CLASSES]

    @property
    def mix_ups(self) -> list[tuple[str, str, int]]:
        return [(*pair, count) for pair, count in self.confusion.most_common() if pair[0] != pair[1]][:MAX_CLASSES]


def template(file: str) -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"percent": "{:.1%}".format, "count": "{:,}".format, "tested": tested}
    return environment.get_template(file)


def render(workspace: Workspace, params: Params, name: str) -> str:
    paths, registry = workspace.dataset(name), Registry(workspace, name)
    metrics, bundle = read_json(paths.metrics), Bundle.at(paths.model)
    manifest, pictures = read_rows(paths.manifest, SourceFile), Pictures.at(paths.shards)
    links = read_rows(paths.links, Link) if paths.links.exists() else []  # release 0.1.0 stored none
    latest, is_heap = registry.holding(bundle.identity), bundle.is_few_shot
    scored = [(each, test) for each in registry.versions if (test := tested(each.record.get("metrics", {})))]
    outcomes = mark_unsure(read_rows(paths.candidate(metrics["winner"]) / OUTCOMES, Outcome), bundle.card.thresholds)
    # The race's record changes once the data has moved, and the heads with it.
    heat = HeatMaps(bundle, workspace.cache, file_hash(paths.trials) if paths.trials.exists() else bundle.identity)
    return template("page.html").render(
        name=name,
        stamp=freshness.stamp(workspace, name),
        champion=registry.champion,
        latest=latest,
        headline=headline(latest, metrics) if latest else [],
        verdict=outcome(registry, latest) if latest else "The selected model has not been through the gate yet.",
        lineage=bundle.card.lineage,
        classes=bundle.card.classes,
        heap=heap_of(manifest, outcomes, bundle, pictures) if is_heap else None,
        **{} if is_heap else _scores(paths, params, metrics, bundle, manifest, pictures),
        gallery=Gallery(pictures, manifest, outcomes, bundle, heat),
        summary=(summarise_heap if is_heap else summarise)(manifest),
        left_out=left_out([row for row in manifest if row.split != HEAP and row.status != LABELLED_ELSEWHERE]),
        files_per_reason=FILES_PER_REASON,
        links=links,
        ignored=describe_ignored(links, manifest),
        by_photo=params.datasets[name].split.by == "photo",
        versions=[version for version in registry.versions if version.record],
        history=scored
        and plots.history([(v.number, test["accuracy"], registry.was_champion(v)) for v, test in scored]),
    )


def _scores(
    paths: DatasetPaths,
    params: Params,
    metrics: dict[str, Any],
    bundle: Bundle,
    manifest: Sequence[SourceFile],
    pictures: Pictures,
) -> dict[str, Any]:
    """What the page shows only of a data set that holds pictures out."""
    winner, candidate = metrics["winner"], params.candidates[metrics["winner"]]
    trained = [key for key, line in metrics["candidates"].items() if "reason" not in line]
    return {
        "test": metrics[TEST],
        "is_too_few": is_too_few(metrics[TEST]),
        "slices": _slices(metrics, trained),
        "winner": winner,
        "is_augmented": candidate.augment and (bool(candidate.views) or not candidate.caches_activations),
        "has_screen": bool(bundle.member(SCREEN)),
        "has_partner": bool(bundle.member(PARTNER)),
        "is_oversampled": candidate.oversample,
        "max_classes": MAX_CLASSES,
        "leaderboard": leaderboard(metrics),
        "details": [
            _detail(paths, key, metrics["candidates"][key][TEST])
            for key in sorted(trained, key=lambda key: key != winner)
        ],
        "counts": _class_counts(manifest),
        "shortcut": border_check(read_rows(paths.examples, Example), pictures),
    }


def _slices(metrics: dict[str, Any], trained: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Each finalist's scores on the pictures that are new in kind, and on each saved set."""
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    for key in trained:
        line = metrics["candidates"][key]
        if line.get("new_in_kind"):
            tables["New in kind"][key] = line["new_in_kind"]
        for name, scores in line.get("sets", {}).items():
            tables[f"The saved set '{name}'"][key] = scores
    return dict(tables)


def _detail(paths: DatasetPaths, key: str, scores: dict[str, Any]) -> Detail:
    result = read_json(paths.candidate(key) / "result.json")
    tested = [each for each in read_rows(paths.candidate(key) / OUTCOMES, Outcome) if each.split == TEST]
    has_steps = result["curves"][-1]["step"] > 0
    return Detail(
        name=key,
        scores=scores,
        curves=[plots.curve(result["curves"], measure) for measure in ("accuracy", "loss")] if has_steps else [],
        confusion=Counter((each.label, each.predicted) for each in tested),
        totals=Counter(each.label for each in tested),
    )


def _class_counts(manifest: Sequence[SourceFile]) -> dict[str, Counter[str]]:
    """Of many classes, only the smallest."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in manifest:
        if row.status == OK and row.split in SPLITS:
            counts[row.label].update({row.split: 1, "repeated": row.repeats * (row.split == TRAIN)})
    smallest = sorted(counts, key=lambda label: (counts[label][TRAIN], label))[:MAX_CLASSES]
    return {label: counts[label] for label in sorted(smallest)}


def left_out(manifest: Sequence[SourceFile]) -> dict[str, list[SourceFile]]:
    rows = defaultdict(list)
    for row in manifest:
        if row.status != OK:
            rows[row.status.partition(" (")[0]].append(row)
    return dict(sorted(rows.items(), key=lambda item: -len(item[1])))
