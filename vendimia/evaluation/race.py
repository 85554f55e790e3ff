"""The race: the sample that candidates are tried on, its records, and the rule that drops a candidate."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from vendimia.data.records import TEST, TRAIN, VAL, Example
from vendimia.evaluation.metrics import Outcome
from vendimia.evaluation.paired import compare, in_common
from vendimia.files import digest

# For each split: pictures in all, and at least so many of each class. Test pictures only
# give a dropped candidate its line on the leaderboard.
SAMPLE = {TRAIN: (320, 10), VAL: (240, 5), TEST: (40, 1)}
# Without a budget to spend, a leader is refined only if it is less accurate than this.
GOOD_ENOUGH = 0.97
# Trials are run again once this share of the sample has changed since they ran.
MAX_CHANGE = 0.1


@dataclass(frozen=True)
class Trial:
    """A candidate on the sample's validation pictures, and on its training pictures where those are cross-validated."""

    outcomes: Sequence[Outcome]
    gflops: float
    scores: Mapping[str, Any] = field(default_factory=dict)  # by split, for the leaderboard
    seconds: float = 0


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
    max_epochs: int | None = None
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


def judge(trials: Mapping[str, Trial]) -> tuple[str | None, dict[str, str]]:
    """The leader, and why each candidate that is dropped is out. `trials` are in order of cost, the cheapest first.

    A costlier candidate takes the lead if it is right more often by over a standard error, and is dropped otherwise.
    A cheaper one goes on beside the leader, as it would win a tie, unless it is two standard errors behind.
    """
    leaders, dropped = list(trials)[:1], {}
    for name in list(trials)[1:]:
        means = compare(in_common(trials[leaders[-1]].outcomes, trials[name].outcomes))
        if means.is_ahead():
            leaders.append(name)
        else:
            figures = f"{means.second:.1%} right on the sample, to {means.first:.1%}"
            dropped[name] = f"not clearly better than {leaders[-1]} ({figures})"
    for name in leaders[:-1]:
        means = compare(in_common(trials[name].outcomes, trials[leaders[-1]].outcomes))
        if means.is_ahead(2):
            dropped[name] = f"{100 * means.gain:.1f} points behind {leaders[-1]} on the sample"
    return leaders[-1] if leaders else None, dropped
