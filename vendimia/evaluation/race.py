"""The race: try each candidate on a small sample, drop the clear losers, and refine the leader."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from vendimia.data.records import TEST, TRAIN, VAL, Example
from vendimia.evaluation.metrics import Outcome, accuracy, cross_entropy, group_f1, lead
from vendimia.files import digest

# For each split: pictures in all, and at least so many of each class. Test pictures only
# give a dropped candidate its line on the leaderboard.
SAMPLE = {TRAIN: (320, 10), VAL: (240, 5), TEST: (40, 1)}
# A candidate is a clear loser when it is this far behind in macro-F1, and by two standard errors.
CLEAR_GAP = 0.02
FINALISTS = 3
# A refinement pays when it lowers the validation loss by this share. It outclasses those whose loss is
# higher by so much, which is worth about a point of accuracy.
MIN_GAIN, CLEAR_LOSS = 0.05, 0.03
# Without a budget to spend, a leader this accurate on the sample is not refined.
GOOD_ENOUGH = 0.97
# Trials are run again once this share of the sample has changed since they ran.
MAX_CHANGE = 0.1


@dataclass(frozen=True)
class Trial:
    """A candidate on the sample's validation pictures, and on its training pictures where those are cross-validated."""

    outcomes: Sequence[Outcome]
    loss: float  # cross-entropy, which still differs where the mistakes are as many
    gflops: float
    scores: Mapping[str, Any] = field(default_factory=dict)  # by split, for the leaderboard
    seconds: float = 0

    @property
    def accuracy(self) -> float:
        return accuracy(self.outcomes)


@dataclass(frozen=True)
class Record:
    """The trials of a race, which later runs reuse. It is versioned, so every clone reuses the same."""

    settings: str  # a digest of all but the pictures that bears on a trial
    classes: list[str]
    sample: list[str]  # a digest of each picture with its label and split
    trials: dict[str, Trial] = field(default_factory=dict)
    format: int = 1

    @classmethod
    def of(cls, settings: str, examples: Sequence[Example]) -> Self:
        some = [each for each in sample(examples) if each.split in SAMPLE]
        marks = [digest(each.hash, each.label, each.split)[:12] for each in some]
        return cls(settings, sorted({each.label for each in some}), marks)

    def holds_for(self, today: Self) -> bool:
        is_alike = (self.format, self.settings, self.classes) == (today.format, today.settings, today.classes)
        shared = len(set(self.sample) & set(today.sample))
        return is_alike and shared >= (1 - MAX_CHANGE) * max(len(self.sample), len(today.sample))


@dataclass(frozen=True)
class Standing:
    """How a candidate came out of the race."""

    reason: str | None  # why it does not train in full; None if it does
    trial: Trial | None


@dataclass(frozen=True)
class Order:
    """What the race tells a candidate's train stage."""

    train: bool
    max_epochs: int | None
    max_passed: int | None = None


def read_standings(path: Path) -> dict[str, Standing]:
    return TypeAdapter(dict[str, Standing]).validate_json(path.read_bytes())


def sample(examples: Sequence[Example]) -> list[Example]:
    """What the trials run on: all the examples, if a sample would be more than half of them."""
    some = [replace(each, repeats=1) for each in balanced_sample(examples, SAMPLE)]
    return some if 2 * len(some) <= sum(each.split in SAMPLE for each in examples) else list(examples)


def balanced_sample(examples: Sequence[Example], sizes: Mapping[str, tuple[int, int]]) -> list[Example]:
    """Of as many groups as it can hold, in hash order so that new pictures hardly change it."""
    classes = len({example.label for example in examples})
    ordered = sorted((example for example in examples if example.split in sizes), key=lambda example: example.hash)
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    taken: dict[tuple[str, str], list[Example]] = defaultdict(list)
    for example in sorted(ordered, key=lambda example: next(counters[example.group])):
        total, floor = sizes[example.split]
        if len(taken[example.split, example.label]) < max(floor, total // classes):
            taken[example.split, example.label].append(example)
    return sorted((example for part in taken.values() for example in part), key=lambda example: example.hash)


def comparable(trials: Mapping[str, Trial]) -> dict[str, Trial]:
    """On the pictures that all have an answer for: a tuned network has none for its training pictures."""
    answered = [{each.hash for each in trial.outcomes} for trial in trials.values()]
    common = set.intersection(*answered) if trials else set()
    kept = {key: [each for each in trial.outcomes if each.hash in common] for key, trial in trials.items()}
    return {key: replace(trial, outcomes=kept[key], loss=cross_entropy(kept[key])) for key, trial in trials.items()}


def judge(trials: Mapping[str, Trial]) -> tuple[list[str], dict[str, str]]:
    """The finalists, the leader first, and why each other racer is out."""
    if not trials:
        return [], {}
    ranking = sorted(trials, key=lambda name: (trials[name].loss, name))
    best = max(ranking, key=lambda name: group_f1(trials[name].outcomes))
    dropped = {}
    for name in ranking:
        gap, error = lead(trials[best].outcomes, trials[name].outcomes)
        if gap > max(CLEAR_GAP, 2 * error):
            dropped[name] = f"{100 * gap:.1f} points of macro-F1 behind {best} on the sample"
    leader, *rivals = (name for name in ranking if name not in dropped)
    # A cheaper rival would win a tie, so it goes on. A small network may lead only while the
    # pictures are few, and costs little, so the cheapest racer keeps its nearest rival too.
    cheaper = [name for name in rivals if trials[name].gflops <= trials[leader].gflops]
    is_cheapest = trials[leader].gflops == min(trial.gflops for trial in trials.values())
    finalists = [leader, *cheaper][:FINALISTS]
    if is_cheapest and not cheaper:
        finalists += rivals[:1]
    for name in rivals:
        if name not in finalists:
            beaten = f"not among the best {FINALISTS}" if name in cheaper else f"slower than {leader}, and no better"
            dropped[name] = f"{beaten} on the sample"
    return finalists, dropped


def judge_refinements(
    finalists: Sequence[str], refinements: Sequence[str], trials: Mapping[str, Trial]
) -> tuple[list[str], dict[str, str]]:
    """Who trains in full once the leader's refinements were tried, the best first, and why each other one is out."""
    if not refinements:
        return list(finalists), {}
    loss, leader = {name: trial.loss for name, trial in trials.items()}, finalists[0]

    def against(name: str, other: str) -> str:
        return f"with a loss of {loss[name]:.3g} on the sample to {other}'s {loss[other]:.3g}"

    idle = [name for name in refinements if loss[name] > (1 - MIN_GAIN) * loss[leader]]
    dropped = {name: f"it does not pay, {against(name, leader)}" for name in idle}
    best, *others = sorted({*finalists, *refinements} - set(idle), key=lambda name: (loss[name], name))
    if best != leader:
        dropped |= {
            name: f"outclassed, {against(name, best)}" for name in others if loss[name] > loss[best] + CLEAR_LOSS
        }
    return [name for name in (best, *others) if name not in dropped], dropped
