"""A run's results as text, for the terminal, Prefect and the page alike."""

from collections.abc import Mapping
from typing import Any

from vendimia.data.records import DRAWN, TEST, VAL
from vendimia.workspace.registry import AFTER_FORGETTING, Registry, Version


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


def outcome(registry: Registry, latest: Version) -> str:
    """What became of the model that the last run selected."""
    champion, gate = registry.champion, latest.record["gate"]
    subject = f"{latest.version} ({latest.record['winner']})"
    if latest == champion and registry.assignments[-1].subject.startswith(AFTER_FORGETTING):
        return f"{subject} is the champion, as the one before held a forgotten picture."
    if latest == champion:
        return f"{subject} is the champion: {gate['reason'] if gate['promote'] else 'it was promoted by hand'}."
    live = (
        f"{champion.version} is the champion"
        if champion
        else "there is no champion, so choose one with `vendimia promote`"
    )
    if registry.was_champion(latest):
        return f"{subject} was promoted and later replaced; {live}."
    return f"{subject} was not promoted, as {gate['reason']}; {live}."
