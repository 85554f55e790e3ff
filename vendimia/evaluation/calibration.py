"""Temperature scaling, and the thresholds for unsure pictures. Both are fitted on pictures that `calibrates`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from vendimia.config.schema import Unsure
from vendimia.data.records import HEAP, PERSON, TRAIN, VAL
from vendimia.evaluation.drift import MIN_ANSWERS, Answer, Profile
from vendimia.evaluation.metrics import Outcome, weights_of
from vendimia.models.bundle import Thresholds

# Where supports spread widely, as with hundreds of classes, the default bar doubts only this share of right answers.
NEEDLESS_DOUBTS = 0.05
TRUSTED_MISTAKES = 20  # the calibration counts for as much as so many mistakes that came as expected
MIN_LEAD = 0.15  # of a few-shot model's best class over none of the classes


def enough_to_calibrate(classes: int) -> int:
    """How many pictures, in a random order, to fit one number on. More would only cost time and memory."""
    return max(4096, 2**19 // classes)


def _loss(logits: NDArray, targets: NDArray, weights: NDArray, temperature: float) -> float:
    """Cross-entropy of logits (N, K) with Platt's smoothed targets, which keep the temperature above zero."""
    log_probabilities = log_softmax(logits / temperature, axis=1)
    rows = np.arange(len(targets))
    right = log_probabilities[rows, targets]
    log_probabilities[rows, targets] = -np.inf
    doubt = 1 / (weights.sum() + 2)
    return float(-np.average((1 - doubt) * right + doubt * log_probabilities.max(axis=1), weights=weights))


def fit_temperature(logits: NDArray, targets: NDArray, weights: NDArray) -> float:
    from scipy.optimize import minimize_scalar  # slow to import, and the driver never needs it

    best = minimize_scalar(
        lambda power: _loss(logits, targets, weights, np.exp(power)), bounds=(-7, 7), method="bounded"
    )
    return float(f"{np.exp(best.x):.5g}")


def calibrated_loss(logits: NDArray, targets: NDArray, weights: NDArray) -> float:
    return _loss(logits, targets, weights, fit_temperature(logits, targets, weights))


def thresholds_for(outcomes: Sequence[Outcome], settings: Unsure) -> Thresholds:
    used = [outcome for outcome in outcomes if outcome.calibrates]
    right, screened = np.array([(each.is_right, each.screened) for each in used]).T
    confidence, support, similarity = np.array([(e.confidence, e.support, e.similarity) for e in used], float).T
    weights = weights_of(used)

    def quantile(values: NDArray, share: float, among: NDArray) -> float:
        return float(np.quantile(values[among], share, weights=weights[among], method="inverted_cdf"))

    usual = quantile(support, 0.5, seen := ~np.isnan(support))
    if right.any():
        low = quantile(np.where(screened, np.inf, support), NEEDLESS_DOUBTS, right)
        usual = min(usual, low / Unsure().min_support)
    min_support = settings.min_support * usual
    min_similarity = quantile(similarity, settings.outliers, seen) if settings.outliers else -1.0
    familiar = screened | ((support >= min_support) & (similarity >= min_similarity))

    bar = _confidence_bar(confidence[familiar], weights[familiar], ~right[familiar], settings)
    # Rounded down, so that none of these pictures sits exactly on a threshold.
    return Thresholds(
        confidence=settings.min_confidence if right.all() else bar,
        support=round(min_support, 4),
        similarity=round(min_similarity - 1e-4, 5),
    )


def few_shot_thresholds(outcomes: Sequence[Outcome], settings: Unsure) -> Thresholds:
    """A few labels cannot show an error rate, so the bar for confidence is set on the heap, with no mistake known."""
    used = [each for each in outcomes if each.split in (HEAP, TRAIN)]
    confidence, support, similarity = np.array([(e.confidence, e.support, e.similarity) for e in used], float).T
    confidence = confidence[support >= MIN_LEAD]
    lowest = np.quantile(similarity, settings.outliers, method="lower") if settings.outliers else -1
    return Thresholds(
        confidence=_confidence_bar(confidence, np.ones(len(confidence)), np.zeros(len(confidence)), settings),
        support=MIN_LEAD if settings.min_support else -10,
        similarity=round(float(lowest) - 1e-4, 5),
    )


def _confidence_bar(confidence: NDArray, weights: NDArray, is_wrong: NDArray, settings: Unsure) -> float:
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

    passing = weights * (confidence >= lowest(1))
    seen, expected = passing @ is_wrong, passing @ (1 - confidence)
    return round(lowest(max(1, (seen + TRUSTED_MISTAKES) / (expected + TRUSTED_MISTAKES))), 4)


def mark_unsure(outcomes: Sequence[Outcome], thresholds: Thresholds) -> list[Outcome]:
    def is_unsure(each: Outcome) -> bool:
        if each.screened:
            return each.confidence < thresholds.confidence
        if each.support is None:
            return each.unsure
        return bool(thresholds.doubts(each.confidence, each.support, each.similarity))

    return [each if (unsure := is_unsure(each)) == each.unsure else replace(each, unsure=unsure) for each in outcomes]


def usual_profiles(outcomes: Sequence[Outcome], thresholds: Thresholds) -> list[dict[str, Any]]:
    """What `drift.evidence` compares with. A few-shot model's heap stands in for validation."""

    def answer(each: Outcome) -> Answer:
        is_unfamiliar = not each.screened and bool(thresholds.doubts(1.0, each.support, each.similarity))
        return Answer(each.predicted, each.confidence, is_unfamiliar)

    first = [each for each in outcomes if each.split == HEAP] or [each for each in outcomes if each.split == VAL]
    labelled = [each for each in outcomes if each.labelled_by == PERSON and each.may_decide]
    kinds = [kind for kind in (first, labelled) if len(kind) >= (1 if kind is first else MIN_ANSWERS)]
    return [vars(Profile.of(list(map(answer, kind)))) for kind in kinds]
