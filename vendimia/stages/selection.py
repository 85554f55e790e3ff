"""The stage that chooses among the trained candidates, and sets the thresholds for unsure pictures."""

import shutil
from collections.abc import Iterable
from io import StringIO
from pathlib import Path
from statistics import fmean
from typing import Any

from vendimia.data.records import DRAWN, TEST, TRAIN, VAL
from vendimia.evaluation.calibration import mark_unsure, thresholds_for, usual_profiles
from vendimia.evaluation.metrics import OUTCOMES, Outcome, drawn_scores, held_out_scores, scores, unsure_share
from vendimia.evaluation.race import read_standings
from vendimia.evaluation.selection import choose_winner, new_in_kind
from vendimia.files import atomic, read_json, write_json, write_text
from vendimia.layout import DatasetPaths
from vendimia.models.bundle import CARD, Bundle, Thresholds
from vendimia.stages import Context
from vendimia.tables import read_rows, write_csv

METRICS_FORMAT = 1
SERVING = ("seconds", "megabytes", "pictures_per_second", "gflops")
CURVE_COLUMNS = ("step", "train_loss", "val_loss", "train_accuracy", "val_accuracy")


def select(context: Context) -> None:
    paths = context.paths
    standings = read_standings(paths.standings)
    results = {
        key: read_json(paths.candidate(key) / "result.json") for key, each in standings.items() if not each.reason
    }
    stored = {key: read_rows(paths.candidate(key) / OUTCOMES, Outcome) for key in results}
    thresholds = {key: thresholds_for(rows, context.dataset.unsure) for key, rows in stored.items()}
    outcomes = {key: mark_unsure(rows, thresholds[key]) for key, rows in stored.items()}
    winner, why = choose_winner(outcomes, {key: result["gflops"] for key, result in results.items()})
    if chosen := next((key for key in results if choice_of(paths, key) == context.dataset.choice), None):
        winner, why = chosen, "chosen by a person"
    _write_model(paths, winner, thresholds[winner])

    scored = {key: held_out_scores(rows) for key, rows in outcomes.items()}
    if context.dataset.is_few_shot:
        labels = sum(each.split == TRAIN for each in outcomes[winner])
        scored[winner] |= {DRAWN: drawn_scores(outcomes[winner]), "labels": labels}
    novel = new_in_kind(list(outcomes.values()))
    for key, rows in outcomes.items():
        judged = [rows[row] for row in novel if rows[row].may_decide]
        scored[key]["new_in_kind"] = scores(judged) if judged else None
    ranking = sorted(results, key=lambda key: -(scored[key][VAL] or {}).get("macro_f1", 0))
    lines = {key: scored[key] | {each: results[key][each] for each in SERVING} for key in ranking}
    for key, each in standings.items():
        if each.reason and (trial := each.trial):  # its scores are those of its trial, on a sample
            lines[key] = {"reason": each.reason, **trial.scores, "seconds": trial.seconds, "gflops": trial.gflops}
    write_json(
        paths.metrics,
        {
            "format": METRICS_FORMAT,
            "winner": winner,
            "why": why,
            **scored[winner],
            "unsure": unsure_share(outcomes[winner]),
            "usual": usual_profiles(outcomes[winner], thresholds[winner]),
            "candidates": lines,
            "skipped": {key: each.reason for key, each in standings.items() if key not in lines},
        },
    )
    _write_plots(
        paths,
        results[winner],
        (each for each in outcomes[winner] if each.split == TEST or (each.drawn and context.dataset.is_few_shot)),
    )


def _write_model(paths: DatasetPaths, winner: str, thresholds: Thresholds) -> None:
    with atomic(paths.model) as draft:
        shutil.copytree(paths.candidate(winner) / "bundle", draft)
        write_json(draft / CARD, read_json(draft / CARD) | {"thresholds": thresholds.model_dump()})


def _write_plots(paths: DatasetPaths, result: dict[str, Any], tested: Iterable[Outcome]) -> None:
    _write_plot(paths.curves, CURVE_COLUMNS, _curve_rows(result))
    _write_plot(paths.confusion, ("actual", "predicted"), ((each.label, each.predicted) for each in tested))


def choice_of(paths: DatasetPaths, key: str) -> str:
    """The value of the setting `choice` that selects this candidate, for as long as it is not retrained."""
    return f"{key}@{Bundle.at(paths.candidate(key) / 'bundle').identity}"


def _curve_rows(result: dict[str, Any]) -> list[tuple[object, ...]]:
    """A row for each epoch."""
    curves = result["curves"]
    rows: list[tuple[object, ...]] = []
    for validated in (point for point in curves if point["split"] == VAL):
        steps = [point for point in curves if point["split"] == TRAIN and point["epoch"] == validated["epoch"]]
        loss, accuracy = (round(fmean(point[key] for point in steps), 5) for key in ("loss", "accuracy"))
        rows.append((validated["step"], loss, round(validated["loss"], 5), accuracy, round(validated["accuracy"], 5)))
    return rows


def _write_plot(path: Path, header: tuple[str, ...], rows: Iterable[Iterable[object]]) -> None:
    stream = StringIO()
    write_csv(stream, header, rows)
    write_text(path, stream.getvalue())
