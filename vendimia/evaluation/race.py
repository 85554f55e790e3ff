"""The race: try each candidate on a small sample, and drop the clear losers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from vendimia.data.records import TEST, TRAIN, VAL, Example
from vendimia.evaluation.metrics import Outcome, columns, lead, macro_f1

# For each split: pictures in all, and at least so many of each class. Test pictures only
# give a dropped candidate its line on the leaderboard.
SAMPLE = {TRAIN: (400, 10), VAL: (280, 5), TEST: (60, 1)}
# A candidate is a clear loser when it is this far behind in macro-F1, and by two standard errors.
CLEAR_GAP = 0.02
FINALISTS = 2


def sample(examples: Sequence[Example]) -> list[Example]:
    """As many pictures of each class, by hash order, so that new pictures hardly change it."""
    classes = len({example.label for example in examples})
    taken: dict[tuple[str, str], list[Example]] = defaultdict(list)
    for example in sorted(examples, key=lambda example: example.hash):
        total, floor = SAMPLE[example.split]
        if len(taken[example.split, example.label]) < max(floor, total // classes):
            taken[example.split, example.label].append(replace(example, repeats=1))
    return sorted((example for part in taken.values() for example in part), key=lambda example: example.hash)


def is_worth_racing(examples: Sequence[Example]) -> bool:
    return 2 * len(sample(examples)) <= len(examples)


def judge(trials: Mapping[str, Sequence[Outcome]]) -> tuple[list[str], dict[str, str]]:
    """From each racer's validation outcomes: the finalists, best first, and why each other one is out."""
    ranking = sorted(trials, key=lambda name: (-macro_f1(*columns(trials[name])), _doubt(trials[name]), name))
    finalists, dropped = ranking[:1], {}
    for name in ranking[1:]:
        gap, error = lead(trials[ranking[0]], trials[name])
        behind = f"{100 * gap:.1f} points of macro-F1 behind {ranking[0]} on the sample"
        if gap > max(CLEAR_GAP, 2 * error):
            dropped[name] = behind
        elif len(finalists) >= FINALISTS:
            dropped[name] = f"not among the best {FINALISTS}, {behind}"
        else:
            finalists.append(name)
    return finalists, dropped


def _doubt(outcomes: Sequence[Outcome]) -> float:
    """Brier's score of the confidence, which still differs where the mistakes are the same."""
    return sum((outcome.confidence - (outcome.label == outcome.predicted)) ** 2 for outcome in outcomes)
