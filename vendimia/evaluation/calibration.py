"""Temperature scaling, and the thresholds for unsure pictures. Both are fitted on validation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from vendimia.config.schema import Unsure
from vendimia.data.records import VAL
from vendimia.evaluation.metrics import Outcome
from vendimia.models.bundle import Thresholds


def _loss(logits: NDArray, targets: NDArray, temperature: float) -> float:
    """Cross-entropy of logits (N, K) with Platt's smoothed targets, which keep the temperature above zero."""
    log_probabilities = log_softmax(logits / temperature, axis=1)
    rows = np.arange(len(targets))
    right = log_probabilities[rows, targets]
    log_probabilities[rows, targets] = -np.inf
    doubt = 1 / (len(targets) + 2)
    return float(-np.mean((1 - doubt) * right + doubt * log_probabilities.max(axis=1)))


def fit_temperature(logits: NDArray, targets: NDArray) -> float:
    best = minimize_scalar(lambda power: _loss(logits, targets, np.exp(power)), bounds=(-7, 7), method="bounded")
    return float(f"{np.exp(best.x):.5g}")


def calibrated_loss(logits: NDArray, targets: NDArray) -> float:
    return _loss(logits, targets, fit_temperature(logits, targets))


def fit_thresholds(
    right: NDArray, confidence: NDArray, support: NDArray, similarity: NDArray, settings: Unsure
) -> Thresholds:
    """Each array has shape (N,)."""
    min_support = settings.min_support * float(np.median(support))
    min_similarity = float(np.quantile(similarity, settings.outliers, method="lower")) if settings.outliers else -1.0
    familiar = (support >= min_support) & (similarity >= min_similarity)
    # The lowest bar at which the pictures that pass it are wrong no more often than allowed.
    bars = np.linspace(settings.min_confidence, max(0.99, settings.min_confidence), 40)
    passing = (familiar & (confidence >= bar) for bar in bars)
    good = (
        bar for bar, kept in zip(bars, passing, strict=True) if (kept & ~right).sum() <= settings.max_error * kept.sum()
    )
    # Rounded down, so that no validation picture sits exactly on a threshold.
    return Thresholds(
        confidence=round(float(next(good, bars[-1])), 4),
        support=round(min_support, 4),
        similarity=round(min_similarity - 1e-4, 5),
    )


def thresholds_for(outcomes: Sequence[Outcome], settings: Unsure) -> Thresholds:
    """From the validation pictures among these."""
    rows = [(o.label == o.predicted, o.confidence, o.support, o.similarity) for o in outcomes if o.split == VAL]
    right, confidence, support, similarity = map(np.array, zip(*rows, strict=True))
    return fit_thresholds(right, confidence, support, similarity, settings)


def mark_unsure(outcomes: Sequence[Outcome], thresholds: Thresholds) -> list[Outcome]:
    return [
        o if o.support is None else replace(o, unsure=bool(thresholds.doubts(o.confidence, o.support, o.similarity)))
        for o in outcomes
    ]
