"""The stage that chooses among the trained candidates."""

import shutil
from collections.abc import Iterable
from io import StringIO
from pathlib import Path
from statistics import fmean
from typing import Any

from vendimia.data.records import TEST, TRAIN, VAL
from vendimia.evaluation.metrics import Outcome
from vendimia.evaluation.selection import choose_winner
from vendimia.files import atomic, read_json, write_json, write_text
from vendimia.stages import Context
from vendimia.tables import read_rows, write_csv

METRICS_FORMAT = 1
CURVE_COLUMNS = ("step", "train_loss", "val_loss", "train_accuracy", "val_accuracy")


def select(context: Context) -> None:
    paths = context.paths
    results = {key: read_json(paths.candidate(key) / "result.json") for key in context.params.entrants(context.name)}
    trained = {key: result for key, result in results.items() if result}
    outcomes = {key: read_rows(paths.candidate(key) / "outcomes.parquet", Outcome) for key in trained}
    validation = {key: [outcome for outcome in rows if outcome.split == VAL] for key, rows in outcomes.items()}
    winner = choose_winner(validation, {key: result["gflops"] for key, result in trained.items()})
    with atomic(paths.model) as draft:
        shutil.copytree(paths.candidate(winner) / "bundle", draft)

    out = read_json(paths.standings)
    ranking = sorted(trained, key=lambda key: -trained[key][VAL]["macro_f1"])
    lines = {key: {k: v for k, v in trained[key].items() if k != "curves"} for key in ranking}
    write_json(
        paths.metrics,
        {
            "format": METRICS_FORMAT,
            "winner": winner,
            VAL: trained[winner][VAL],
            TEST: trained[winner][TEST],
            # A dropped candidate's scores are those of its trial, on a sample.
            "candidates": lines | {key: line for key, line in out.items() if VAL in line},
            "skipped": {key: line["reason"] for key, line in out.items() if VAL not in line},
        },
    )
    _write_plot(paths.curves, CURVE_COLUMNS, _curve_rows(trained[winner]))
    tested = (outcome for outcome in outcomes[winner] if outcome.split == TEST)
    _write_plot(paths.confusion, ("actual", "predicted"), ((o.label, o.predicted) for o in tested))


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
