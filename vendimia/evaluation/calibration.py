"""Calibrate a head's scores, and set the thresholds for unsure pictures."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vendimia.config.schema import Unsure
from vendimia.data.records import HEAP, PERSON, TRAIN, VAL
from vendimia.evaluation.drift import MIN_ANSWERS, Answer, Profile
from vendimia.evaluation.metrics import Outcome, weights_of
from vendimia.models.bundle import Thresholds
from vendimia.models.task import Task

# A regression's scores need about this temperature on any data set. To stray from it by a factor of e costs FIRM log
# loss, or one more mistake among a few pictures would move the unsure share by ten points. Other priors are LOOSE.
USUAL_TEMPERATURE, FIRM, LOOSE = 0.12, 20, 4
# Where supports spread widely, as with hundreds of classes, the default bar doubts only this share of right answers.
NEEDLESS_DOUBTS = 0.05
TRUSTED_MISTAKES = 20  # the calibration counts for as much as so many mistakes that came as expected


class Calibration(NamedTuple):
    temperature: float
    gains: NDArray  # a factor for each class's scores, (K,)
    loss: float  # the sum over the pictures, and the cost of straying


def enough_to_calibrate(classes: int) -> int:
    """How many pictures, in a random order, to fit one number on. More would only cost time and memory."""
    return max(4096, 2**19 // classes)


def calibrate(task: Task, logits: NDArray, codes: NDArray, weights: NDArray, rarity: NDArray | None) -> Calibration:
    """Temperature scaling (Guo et al., 2017) on logits (N, K) that are held out, with a prior for when they are few.

    A regression scores a rare class's fresh pictures too low, so its scores come with each class's `rarity`, (K,): the
    logarithm of how many times larger the largest class is. The gain is that ratio to one fitted power. The fit weighs
    a class by the square root of its size, halfway between accuracy and macro-F1. Dense layers' logits come with None.
    """
    from scipy.optimize import minimize  # slow to import, and the driver never needs it

    usual, hold, lift = float(np.log(USUAL_TEMPERATURE)), FIRM, rarity
    if lift is None:
        usual, hold, lift = 0.0, LOOSE, np.zeros(logits.shape[1])
    tempered = weights * np.exp((task.targets(codes) * lift).max(1) / 2)
    tempered *= weights.sum() / max(tempered.sum(), 1e-9)

    def loss(values: NDArray) -> float:
        scaled = logits * np.exp(values[1] * lift - values[0])
        return task.loss(scaled, codes, tempered) + hold * (values[0] - usual) ** 2 + LOOSE * values[1] ** 2

    best = minimize(loss, [usual, 0], method="L-BFGS-B", bounds=[(-7, 7), (0, 1)])
    return Calibration(float(f"{np.exp(best.x[0]):.4g}"), np.exp(round(best.x[1], 3) * lift), best.fun)


def thresholds_for(outcomes: Sequence[Outcome], settings: Unsure) -> Thresholds:
    """From the pictures that `calibrates`. A heap has few of those or none, so all of its pictures count."""
    is_heap = any(e.split == HEAP for e in outcomes) or all(e.is_correction for e in outcomes if e.split == TRAIN)
    used = [
        e for e in outcomes if e.calibrates or (is_heap and (e.split == HEAP or (e.may_decide and e.representative)))
    ]
    used = used or [each for each in outcomes if each.split == TRAIN]
    labelled, right, screened = np.array([(each.split != HEAP, each.is_right, each.screened) for each in used]).T
    confidence, support, similarity = np.array([(e.confidence, e.support, e.similarity) for e in used], float).T
    weights, wrong = weights_of(used), labelled & ~right

    def quantile(values: NDArray, share: float, among: NDArray) -> float:
        return float(np.quantile(values[among], share, weights=weights[among], method="inverted_cdf"))

    usual = quantile(support, 0.5, seen := ~np.isnan(support))
    if not wrong.all():
        low = quantile(np.where(screened, np.inf, support), NEEDLESS_DOUBTS, ~wrong)
        usual = min(usual, low / Unsure().min_support)
    min_support = settings.min_support * usual
    min_similarity = quantile(similarity, settings.outliers, seen) if settings.outliers else -1.0
    weights *= screened | ((support >= min_support) & (similarity >= min_similarity))

    bar = settings.min_confidence if right.all() else _confidence_bar(confidence, weights, wrong, labelled, settings)
    # Rounded down, so that none of these pictures sits exactly on a threshold.
    return Thresholds(confidence=bar, support=round(min_support, 4), similarity=round(min_similarity - 1e-4, 5))


def _confidence_bar(
    confidence: NDArray, weights: NDArray, wrong: NDArray, labelled: NDArray, settings: Unsure
) -> float:
    """The lowest bar at which the pictures that pass, each array (N,), are wrong at most `max_error` of the time.

    That goes by the mistakes that their calibrated confidences lead one to expect. The mistakes that were seen are so
    few that one more would move the bar, and the share of unsure pictures, by several points from night to night.
    They only keep an overconfident model in check: if those that pass are more than expected, the expectation is
    scaled up by that ratio, which a prior draws towards one, and the bar is set again.
    """
    bars = np.linspace(settings.min_confidence, max(0.99, settings.min_confidence), 191)

    def lowest(scale: float) -> float:
        excess = weights * (scale * (1 - confidence) - settings.max_error)
        return float(next((bar for bar in bars if excess[confidence >= bar].sum() <= 0), bars[-1]))

    passing = weights * labelled * (confidence >= lowest(1))
    seen, expected = passing @ wrong, passing @ (1 - confidence)
    return round(lowest(max(1, (seen + TRUSTED_MISTAKES) / (expected + TRUSTED_MISTAKES))), 4)


def is_unfamiliar(outcome: Outcome, thresholds: Thresholds) -> bool:
    """An answer that a screen gave has met the screen's own bars."""
    is_measured = not outcome.screened and outcome.support is not None
    return is_measured and bool(thresholds.is_unfamiliar(outcome.support, outcome.similarity))


def mark_unsure(outcomes: Sequence[Outcome], thresholds: Thresholds) -> list[Outcome]:
    def is_unsure(each: Outcome) -> bool:
        if each.support is None and not each.screened:  # release 0.1.0 stored too little to tell again
            return each.unsure
        return each.confidence < thresholds.confidence or is_unfamiliar(each, thresholds)

    return [each if (unsure := is_unsure(each)) == each.unsure else replace(each, unsure=unsure) for each in outcomes]


def usual_profiles(outcomes: Sequence[Outcome], thresholds: Thresholds) -> list[dict[str, Any]]:
    """What `drift.evidence` compares with. A few-shot model's heap stands in for validation."""

    def answer(each: Outcome) -> Answer:
        return Answer(each.predicted, each.confidence, is_unfamiliar(each, thresholds))

    first = [each for each in outcomes if each.split == HEAP] or [each for each in outcomes if each.split == VAL]
    labelled = [each for each in outcomes if each.labelled_by == PERSON and each.may_decide]
    kinds = [kind for kind in (first, labelled) if len(kind) >= (1 if kind is first else MIN_ANSWERS)]
    return [vars(Profile.of(list(map(answer, kind)))) for kind in kinds]
