"""Scores, and their uncertainty."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vendimia.data.records import TEST, VAL

RESAMPLES = 500


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A model's prediction for one labelled picture."""

    hash: str
    group: str
    split: str
    label: str
    predicted: str
    confidence: float = 1.0
    support: float | None = None  # None in the outcomes that release 0.1.0 stored
    similarity: float | None = None
    unsure: bool = False
    # The out-of-fold guess, and by how much its score beats the given label's.
    audit_label: str = ""
    suspicion: float = 0.0


def macro_f1(truth: ArrayLike, predicted: ArrayLike, weights: NDArray | None = None) -> float:
    """Over the classes that occur in `truth`. Not scikit-learn's, which is too slow to resample."""
    classes, indices = np.unique(np.concatenate([truth, predicted]), return_inverse=True)
    true, guess = np.split(indices, 2)
    weights = np.ones(len(true)) if weights is None else weights
    actual, claimed, hits = (
        np.bincount(i, w, len(classes))
        for i, w in ((true, weights), (guess, weights), (true, weights * (true == guess)))
    )
    return float(np.mean(2 * hits[actual > 0] / (actual + claimed)[actual > 0]))


def columns(outcomes: Sequence[Outcome]) -> tuple[NDArray, NDArray]:
    """Labels and predictions as numbers, which are faster to resample than text."""
    names = [outcome.label for outcome in outcomes] + [outcome.predicted for outcome in outcomes]
    truth, predicted = np.split(np.unique(names, return_inverse=True)[1], 2)
    return truth, predicted


def resampled(outcomes: Sequence[Outcome], statistic: Callable[[NDArray], float]) -> NDArray:
    """Cluster bootstrap over groups. `statistic` takes weights of shape (N,); the result has shape (RESAMPLES,)."""
    groups = np.unique([outcome.group for outcome in outcomes], return_inverse=True)[1]
    count = groups.max() + 1
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    return np.array([statistic(draw[groups]) for draw in draws])


def lead(first: Sequence[Outcome], second: Sequence[Outcome]) -> tuple[float, float]:
    """How far the first's macro-F1 is above the second's on the same pictures, and that figure's standard error."""
    a, b = columns(first), columns(second)
    gaps = resampled(first, lambda weights: macro_f1(*a, weights) - macro_f1(*b, weights))
    return macro_f1(*a) - macro_f1(*b), float(gaps.std())


def accuracy_interval(outcomes: Sequence[Outcome]) -> tuple[float, float]:
    """Wilson's 95% interval, on the effective sample size that the groups leave (Kish's design effect).

    A plain bootstrap interval would shrink to a point on a test split without mistakes.
    """
    right = np.array([outcome.label == outcome.predicted for outcome in outcomes])
    groups = np.unique([outcome.group for outcome in outcomes], return_inverse=True)[1]
    share, sizes = float(right.mean()), np.bincount(groups)
    variance = ((np.bincount(groups, right) - share * sizes) ** 2).sum() / len(right) ** 2
    effective = min(len(right), share * (1 - share) / variance) if variance > 1e-12 else len(sizes)
    pull = 1.96**2 / effective
    margin = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return float((share + pull / 2 - margin) / (1 + pull)), min(1.0, float((share + pull / 2 + margin) / (1 + pull)))


def calibration_error(outcomes: Sequence[Outcome], bins: int = 10) -> float:
    """Expected calibration error, over bins of equal width."""
    confidence = np.array([outcome.confidence for outcome in outcomes])
    right = np.array([outcome.label == outcome.predicted for outcome in outcomes])
    gaps = np.bincount(np.minimum(confidence * bins, bins - 1).astype(int), right - confidence)
    return float(np.abs(gaps).sum() / len(outcomes))


def scores(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    from sklearn.metrics import precision_recall_fscore_support

    truth, predicted = [o.label for o in outcomes], [o.predicted for o in outcomes]
    classes = sorted(set(truth))
    precision, recall, f1, _ = precision_recall_fscore_support(truth, predicted, labels=classes, zero_division=0)
    low, high = accuracy_interval(outcomes)
    return {
        "accuracy": float(np.mean(np.array(truth) == np.array(predicted))),
        "accuracy_low": low,
        "accuracy_high": high,
        "macro_f1": float(f1.mean()),
        "calibration_error": calibration_error(outcomes),
        "unsure": float(np.mean([outcome.unsure for outcome in outcomes])),
        "pictures": len(outcomes),
        "recall": dict(zip(classes, recall.tolist(), strict=True)),
        "precision": dict(zip(classes, precision.tolist(), strict=True)),
        "f1": dict(zip(classes, f1.tolist(), strict=True)),
    }


def held_out_scores(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    return {split: scores([outcome for outcome in outcomes if outcome.split == split]) for split in (VAL, TEST)}
