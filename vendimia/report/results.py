"""What a run returns to Python, and prints with --json."""

from dataclasses import dataclass
from pathlib import Path

from vendimia.data.records import DRAWN, TEST, VAL
from vendimia.evaluation.verdict import Check, checks_of
from vendimia.files import read_json
from vendimia.layout import Workspace
from vendimia.models.bundle import Bundle
from vendimia.report.headline import headline
from vendimia.workspace.registry import Registry
from vendimia.workspace.standing import outcome


@dataclass(frozen=True, kw_only=True)
class Scores:
    """On one split. docs/formats.md explains them."""

    accuracy: float
    accuracy_low: float
    accuracy_high: float
    macro_f1: float
    calibration_error: float
    unsure: float
    error_when_ok: float | None
    screened: float = 0.0  # the share that a screen answered
    pictures: int
    groups: int
    recall: dict[str, float]
    precision: dict[str, float]
    f1: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """For one data set."""

    changed: bool  # whether there was anything to do
    version: str  # of the model that the run selected
    winner: str
    champion: str | None  # the same version, unless the gate held it back or a person chose another
    verdict: str
    checks: list[Check]  # the table behind the verdict
    val: Scores | None  # a few-shot model has these two only if the source holds pictures out
    test: Scores | None
    drawn: Scores | None  # a few-shot model's, on the pictures that the queue drew at random
    sets: dict[str, Scores]  # on each saved evaluation set
    headline: list[str]
    report: Path


def result_of(workspace: Workspace, name: str, *, changed: bool) -> RunResult:
    registry = Registry(workspace, name)
    selected = registry.holding(Bundle.at(workspace.dataset(name).model).identity)
    assert selected
    # A run may select a registered model again, on other test pictures.
    metrics = read_json(workspace.dataset(name).metrics)
    is_replaced = selected != registry.champion and registry.was_champion(selected)  # its table would mislead
    return RunResult(
        changed=changed,
        version=selected.version,
        winner=selected.record["winner"],
        champion=registry.champion.version if registry.champion else None,
        verdict=outcome(registry, selected),
        checks=[] if is_replaced else checks_of(selected.gate),
        **{key: Scores(**metrics[key]) if metrics.get(key) else None for key in (VAL, TEST, DRAWN)},
        sets={key: Scores(**scores) for key, scores in metrics["sets"].items()},
        headline=headline(selected, metrics),
        report=workspace.dataset(name).report,
    )
