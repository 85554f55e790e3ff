"""The few sentences that say what a model is and how good, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from vendimia.data.names import listed
from vendimia.data.records import DRAWN, NONE, TEST, VAL
from vendimia.workspace.registry import Version

MIN_GROUPS, MAX_INTERVAL = 20, 0.35


def tested(metrics: Mapping[str, Any]) -> Any:
    """The scores that estimate a model's accuracy. A few-shot model may have none."""
    return metrics.get(TEST) or metrics.get(DRAWN)


def is_too_few(scores: Mapping[str, Any]) -> bool:
    groups = scores.get("groups", scores["pictures"])  # release 0.1.0 did not store it
    return bool(groups < MIN_GROUPS or scores["accuracy_high"] - scores["accuracy_low"] > MAX_INTERVAL)


def accuracy_sentence(scores: Mapping[str, Any], kind: str) -> str:
    """`kind` says which pictures these are."""
    count, groups = scores["pictures"], scores.get("groups", scores["pictures"])
    pictures = f"{count:,} {kind}" + f" in {groups:,} group{'s' * (groups > 1)}" * (groups < count)
    if is_too_few(scores):
        return (
            f"Too few pictures to say how accurate it is: it names {round(scores['accuracy'] * count):,} of {pictures} "
            f"correctly, which fits anything from {scores['accuracy_low']:.0%} to {scores['accuracy_high']:.0%}."
        )
    interval = f"{scores['accuracy_low']:.1%} to {scores['accuracy_high']:.1%}"
    return f"It names {scores['accuracy']:.1%} of {pictures} correctly (95% interval: {interval})."


def never_right(*scored: Mapping[str, Any]) -> list[str]:
    """A sentence about the classes with no right answer in any of these scores, if there are such."""
    labels = sorted({label for scores in scored for label in scores["recall"]})
    missed = [label for label in labels if not any(scores["recall"].get(label) for scores in scored)]
    return [f"It got no picture of {listed(missed)} right."] if missed else []


def _test_sentences(classes: Sequence[str], metrics: Mapping[str, Any]) -> list[str]:
    unscored = [label for label in classes if label not in (*metrics[TEST]["recall"], NONE)]
    return [
        accuracy_sentence(metrics[TEST], "test pictures"),
        *[f"No test picture shows {listed(unscored)}."] * bool(unscored),
        *never_right(metrics[VAL], metrics[TEST]),
    ]


def _few_shot_sentences(metrics: Mapping[str, Any]) -> list[str]:
    kinds = {TEST: "test pictures", DRAWN: "pictures drawn at random"}
    estimates = [accuracy_sentence(metrics[key], kind) for key, kind in kinds.items() if metrics[key]]
    basis = f"{metrics['labels']:,} label{'s' * (metrics['labels'] > 1)}" if metrics["labels"] else "no label"
    return [
        *(estimates or ["Its accuracy is unknown, as no picture drawn at random has a label yet."]),
        f"It has learnt from the classes' names and {basis}.",
    ]


def _unsure_sentence(metrics: Mapping[str, Any]) -> list[str]:
    """The share of pictures that a person will have to look at. The metrics of earlier releases lack it."""
    if "unsure" not in metrics:
        return []
    return [f"It will be unsure of about {metrics['unsure']:.0%} of pictures like these."]


def headline(version: Version, metrics: Mapping[str, Any]) -> list[str]:
    classes, day = version.record["classes"], datetime.fromtimestamp(version.time, UTC).date()
    named = [label for label in classes if label != NONE]
    return [
        f"{version.version} ({version.record['winner']}), trained on {day}, knows {len(named):,} classes: "
        f"{listed(named)}.{f' It can also answer {NONE!r}.' if NONE in classes else ''}",
        *(_few_shot_sentences(metrics) if DRAWN in metrics else _test_sentences(classes, metrics)),
        *_unsure_sentence(metrics),
        *(
            accuracy_sentence(scores, f"pictures of the saved set '{name}'")
            for name, scores in metrics.get("sets", {}).items()
        ),
    ]
