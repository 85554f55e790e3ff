"""Scores, and their uncertainty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vendimia.data.balance import group_weights
from vendimia.data.records import HEAP, PERSON, SET, SOURCE, TEST, TRAIN, VAL
from vendimia.models.task import SingleLabel

OUTCOMES = "outcomes.parquet"  # in a trained candidate's folder


@dataclass(frozen=True, kw_only=True, slots=True)
class Outcome:
    """A model's prediction for one picture. That of a heap has no label."""

    hash: str
    group: str
    split: str
    label: str
    predicted: str
    confidence: float = 1.0
    screened: bool = False  # a cascade's screen gave the answer, so the next two do not bear on it
    support: float | None = None  # also None in the outcomes that release 0.1.0 stored
    similarity: float | None = None
    distance: float | None = None  # the cosine distance to the nearest training picture
    unsure: bool = False
    labelled_by: str = SOURCE
    drawn: bool = False  # at random, by the queue
    # For a training picture: whether these are the answers of the head solved without its group.
    cross_validated: bool = False
    # False where only the easier training pictures are cross-validated, and for a class's only training group.
    representative: bool = True
    likelihood: float = 0.0  # the probability that it gave the label
    # The out-of-fold guess, and by how much its score beats the given label's.
    audit_label: str = ""
    suspicion: float = 0.0

    @property
    def is_right(self) -> bool:
        return self.label == self.predicted

    @property
    def may_decide(self) -> bool:
        """Whether it comes from a model that did not see the picture, and is neither for testing nor a saved set's."""
        return self.split == VAL or (self.split == TRAIN and self.cross_validated)

    @property
    def is_correction(self) -> bool:
        return self.split == TRAIN and self.labelled_by == PERSON

    @property
    def calibrates(self) -> bool:
        """Corrections were picked for being hard, so they say nothing about rates."""
        return self.may_decide and self.representative and not self.is_correction


Outcomes = Sequence[Outcome]


def weights_of(outcomes: Sequence[Outcome]) -> NDArray:
    return group_weights([outcome.group for outcome in outcomes])


def group_f1(outcomes: Sequence[Outcome]) -> float:
    """The macro-F1 that decisions use, in which a large group weighs no more than a usual one."""
    truth, answers = [each.label for each in outcomes], [each.predicted for each in outcomes]
    return float(SingleLabel.metrics(truth, answers, weights_of(outcomes))["macro_f1"])


def accuracy(outcomes: Sequence[Outcome]) -> float:
    """By group, as `group_f1` is."""
    return float(np.average([each.is_right for each in outcomes], weights=weights_of(outcomes)))


def cross_entropy(outcomes: Sequence[Outcome]) -> float:
    return round(float(-np.log(np.array([each.likelihood for each in outcomes]) + 1e-12).mean()), 6)


def accuracy_interval(outcomes: Sequence[Outcome]) -> tuple[float, float]:
    """Wilson's 95% interval, on the effective sample size that the groups leave (Kish's design effect).

    A plain bootstrap interval would shrink to a point on a test split without mistakes.
    """
    right = np.array([outcome.is_right for outcome in outcomes])
    groups = np.unique([outcome.group for outcome in outcomes], return_inverse=True)[1]
    share, sizes = float(right.mean()), np.bincount(groups)
    variance = ((np.bincount(groups, right) - share * sizes) ** 2).sum() / len(right) ** 2
    # A few large groups that happen to be right say little about the variance, so their number limits it too.
    equal_groups = len(right) ** 2 / (sizes**2).sum()
    estimated = share * (1 - share) / variance if variance > 1e-12 else 0
    effective = min(len(right), estimated) if estimated and equal_groups >= 30 else equal_groups
    pull = 1.96**2 / effective
    margin = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return float((share + pull / 2 - margin) / (1 + pull)), min(1.0, float((share + pull / 2 + margin) / (1 + pull)))


def exact_interval(right: int, count: int) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval, for a random sample too small for Wilson's to hold.

    It is widened to whole percentages: the pictures are scored by fits that lack them, which near 100% is a bias.
    """
    from scipy.special import betaincinv

    low = betaincinv(right, count - right + 1, 0.025) if right else 0
    high = betaincinv(right + 1, count - right, 0.975) if right < count else 1
    return math.floor(100 * low) / 100, math.ceil(100 * high) / 100


def calibration_error(outcomes: Sequence[Outcome], bins: int = 10) -> float:
    """Expected calibration error, over bins of equal width."""
    confidence = np.array([outcome.confidence for outcome in outcomes])
    right = np.array([outcome.is_right for outcome in outcomes])
    gaps = np.bincount(np.minimum(confidence * bins, bins - 1).astype(int), right - confidence)
    return float(np.abs(gaps).sum() / len(outcomes))


def scores(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The task's metrics, and those of its calibration and its doubts. docs/formats.md lists them."""
    low, high = accuracy_interval(outcomes)
    wrong = [not outcome.is_right for outcome in outcomes if not outcome.unsure]
    return SingleLabel.metrics([each.label for each in outcomes], [each.predicted for each in outcomes]) | {
        "accuracy_low": low,
        "accuracy_high": high,
        "calibration_error": calibration_error(outcomes),
        "unsure": float(np.mean([outcome.unsure for outcome in outcomes])),
        "error_when_ok": float(np.mean(wrong)) if wrong else None,
        "screened": float(np.mean([outcome.screened for outcome in outcomes])),
        "pictures": len(outcomes),
        "groups": len({outcome.group for outcome in outcomes}),
    }


def unsure_share(outcomes: Sequence[Outcome]) -> float:
    """On the pictures most like those to come: a few-shot model's heap, or else all that are held out."""
    kinds = ([each.unsure for each in outcomes if each.split in splits] for splits in ([HEAP], [VAL, TEST], [TRAIN]))
    return float(np.mean(next(filter(None, kinds))))


def held_out_scores(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """On validation and test, and under `sets` on each saved evaluation set. Only a few-shot model may have None."""

    def on(split: str) -> dict[str, Any] | None:
        rows = [outcome for outcome in outcomes if outcome.split == split]
        return scores(rows) if rows else None

    saved = sorted({outcome.split for outcome in outcomes if outcome.split.startswith(SET)})
    return {VAL: on(VAL), TEST: on(TEST), "sets": {split.removeprefix(SET): on(split) for split in saved}}


def drawn_scores(outcomes: Sequence[Outcome]) -> dict[str, Any] | None:
    """On the pictures that the queue drew at random, each with its group left out of the fit."""
    if not (drawn := [each for each in outcomes if each.drawn and each.may_decide]):
        return None
    low, high = exact_interval(sum(each.is_right for each in drawn), len(drawn))
    return scores(drawn) | {"accuracy_low": low, "accuracy_high": high}
