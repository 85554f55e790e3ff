"""A run's results as text, for the terminal, Prefect and the page alike."""

from collections.abc import Mapping
from typing import Any

from vendimia.data.records import DRAWN, TEST, VAL


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def score_cells(metrics: Mapping[str, Any]) -> dict[str, str]:
    validation, test, drawn = metrics.get(VAL), metrics.get(TEST), metrics.get(DRAWN)
    estimate = f"{round(drawn['accuracy'] * drawn['pictures'])} of {drawn['pictures']} drawn" if drawn else "unknown"
    return {
        "Val macro-F1": f"{validation['macro_f1']:.2%}" if validation else "",
        "Test accuracy": f"{test['accuracy']:.2%}" if test else estimate if metrics else "",
    }


def leaderboard(metrics: dict[str, Any]) -> list[dict[str, str]]:
    rows = []
    for key, line in metrics["candidates"].items():
        if key == metrics["winner"]:
            verdict = f"winner: {metrics['why']}" if metrics.get("why") else "winner"
        else:
            verdict = f"dropped: {line['reason']}" if "reason" in line else "beaten"
        sampled = "*" if "reason" in line else ""
        rows.append(
            {
                "Candidate": key,
                **{heading: cell + sampled for heading, cell in score_cells(line).items()},
                "Time": duration(line["seconds"]),
                "Size": "" if sampled else f"{line['megabytes']:g} MB",
                "Pictures/s": "" if sampled else f"{line['pictures_per_second']:,.0f}",
                "Verdict": verdict,
            }
        )
    blank = dict.fromkeys(rows[0], "")
    return rows + [blank | {"Candidate": key, "Verdict": f"skipped: {why}"} for key, why in metrics["skipped"].items()]
