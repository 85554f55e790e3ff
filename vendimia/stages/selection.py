"""The stages that compare candidates."""

import shutil
from collections.abc import Iterable, Mapping
from io import StringIO
from pathlib import Path
from statistics import fmean
from typing import Any

from vendimia.data.records import TEST, TRAIN, VAL
from vendimia.evaluation.budget import Estimate, allot
from vendimia.evaluation.metrics import Outcome
from vendimia.evaluation.race import judge
from vendimia.evaluation.selection import choose_winner
from vendimia.files import atomic, read_json, remove, write_json, write_text
from vendimia.stages import Context
from vendimia.tables import read_rows, write_csv

METRICS_FORMAT = 1
CURVE_COLUMNS = ("step", "train_loss", "val_loss", "train_accuracy", "val_accuracy")


def race(context: Context) -> None:
    """Give each candidate its orders: whether to train, and under a budget for how long."""
    params, paths = context.params, context.paths
    entrants = params.entrants(context.name)
    trials = {key: read_json(paths.trial(key)) for key in params.racers(context.name)}
    reasons = {key: "its trial failed" for key, trial in trials.items() if "failed" in trial}
    ran = {key: [Outcome(**row) for row in trial["outcomes"]] for key, trial in trials.items() if "outcomes" in trial}
    finalists, dropped = judge(ran) if ran else ([], {})
    reasons |= dropped
    waiting = finalists + [key for key in entrants if key not in ran and key not in reasons]

    epochs: Mapping[str, int | None] = dict.fromkeys(waiting)
    plan = read_json(paths.estimates)
    if plan["allowance"] is not None:
        estimates = {key: Estimate(**fields) for key, fields in plan["estimates"].items()}
        allowance = plan["allowance"] - sum(estimates[key].trial for key in ran)
        epochs = allot(
            {key: estimates[key].after_trial() if key in ran else estimates[key] for key in waiting}, allowance
        )
        reasons |= {key: "it does not fit in the budget" for key in waiting if key not in epochs}
    remove(paths.orders)
    # An order holds nothing about the others, so a change to one candidate does not retrain the rest.
    for key in entrants:
        write_json(paths.order(key), {"train": key in epochs, "max_epochs": epochs.get(key)})
    samples = {key: {k: v for k, v in trials[key].items() if k != "outcomes"} for key in ran}
    write_json(paths.standings, {key: {"reason": reason, **samples.get(key, {})} for key, reason in reasons.items()})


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
