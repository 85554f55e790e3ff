"""Heads that are solved for, on fixed embeddings."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from vendimia.evaluation.calibration import calibrated_loss
from vendimia.models.head import SMOOTH, STRETCH, Kernel, dense_logits, unit
from vendimia.parallel import chunks

MAX_CENTRES = 3072
KERNEL_WIDTH = 0.7  # by cross-validation on the training and validation pictures of the two study data sets
RIDGES = (0.01, 0.05, 0.25)
SMOOTH_RIDGE = 3  # the best on validation pictures that were given other backgrounds, framing and light
LINEAR_PENALTIES = (1.0, 30.0, 1000.0)
MAX_LEFT_OUT = 256
MAX_GAIN = 20
NEIGHBOURS = 3
_CHUNK = 1024
_FOLDS = 5
Tensors = dict[str, NDArray]


@dataclass(frozen=True)
class Points:
    embeddings: NDArray  # (N, D)
    targets: NDArray  # class indices, (N,)
    repeats: NDArray  # from oversampling, (N,)
    groups: NDArray  # indices, (N,)
    shares: NDArray  # from `group_weights`, (N,)

    @property
    def weights(self) -> NDArray:
        return self.repeats * self.shares

    def __getitem__(self, rows: NDArray | slice) -> "Points":
        return Points(*(column[rows] for column in vars(self).values()))

    def chunks(self) -> Iterator["Points"]:
        return (self[start : start + _CHUNK] for start in range(0, len(self.targets), _CHUNK))


def moments_of(points: Points) -> tuple[NDArray, NDArray]:
    """Mean and standard deviation, each (D,). The floor keeps a constant feature from swamping the rest."""
    total = points.weights.sum()
    mean = sum(part.weights @ part.embeddings for part in points.chunks()) / total
    spread = np.sqrt(sum(part.weights @ (part.embeddings - mean) ** 2 for part in points.chunks()) / total)
    return mean.astype(np.float32), (spread + 0.01 * spread.mean() + 1e-8).astype(np.float32)


def centre_rows(points: Points, count: int = MAX_CENTRES) -> NDArray:
    """The rows that serve as landmarks. Classes take turns, so that a rare one has some; bursts come last."""
    order = np.argsort(-points.shares, kind="stable")
    turn = np.zeros(len(order))
    for target in np.unique(points.targets):
        rows = order[points.targets[order] == target]
        turn[rows] = np.arange(1, len(rows) + 1) / points.shares[rows]
    return np.sort(np.argsort(turn, kind="stable")[:count])


class Ridge:
    """Kernel ridge regression by the Nyström method: M landmarks at most, so memory does not grow with the data."""

    def __init__(self, points: Points, classes: int, max_centres: int = MAX_CENTRES) -> None:
        self.rows = centre_rows(points, max_centres)
        centres = points.embeddings[self.rows].clip(-65000, 65000).astype(np.float16)
        mean, scale = moments_of(points)
        self.tensors = {"kernel.centres": centres, "kernel.mean": mean, "kernel.scale": scale}
        self.tensors["kernel.width"] = np.array(KERNEL_WIDTH)
        self.kernel = Kernel({key: value.astype(np.float64) for key, value in self.tensors.items()})
        self._penalty = self.kernel.basis(centres.astype(np.float64))
        self._penalty[np.diag_indices(len(centres))] += 1e-5
        self._classes = classes

    def normal_equations(self, points: Points) -> tuple[NDArray, NDArray]:
        """The weighted Gram matrix (M, M) and right-hand side (M, K). Both add up over pictures."""
        gram, moments = np.zeros_like(self._penalty), np.zeros((len(self._penalty), self._classes))
        for part in points.chunks():
            root = np.sqrt(part.weights)[:, None]
            basis = root * self.kernel.basis(part.embeddings)
            gram += basis.T @ basis
            moments += basis.T @ (root * (part.targets[:, None] == np.arange(self._classes)))
        return gram, moments

    def factor(self, gram: NDArray, ridge: float) -> NDArray:
        """The lower Cholesky factor of the penalised Gram matrix, (M, M)."""
        system = ridge * self._penalty
        system += gram
        return scipy.linalg.cholesky(system.T, lower=True, overwrite_a=True)

    def solve(self, gram: NDArray, moments: NDArray, ridge: float) -> NDArray:
        return scipy.linalg.cho_solve((self.factor(gram, ridge), True), moments)

    def scores(self, points: Points, weights: NDArray) -> NDArray:
        return np.concatenate([self.kernel.basis(part.embeddings) @ weights for part in points.chunks()])

    def leave_groups_out(self, points: Points, factor: NDArray, weights: NDArray) -> NDArray:
        """Scores (N, K) without each picture's own group, from the blocks of the hat matrix.

        They are NaN in a group of more than MAX_LEFT_OUT.
        """
        scores = np.full((len(points.targets), self._classes), np.nan)
        order = np.argsort(points.groups, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(points.groups[order])) + 1)
        for chunk in chunks(
            (rows for rows in groups if len(rows) <= MAX_LEFT_OUT), max(1, _CHUNK * len(groups) // len(order))
        ):
            part = points[rows := np.concatenate(chunk)]
            root, basis = np.sqrt(part.weights)[:, None], self.kernel.basis(part.embeddings)
            wanted = part.targets[:, None] == np.arange(self._classes)
            residuals = root * (wanted - basis @ weights)
            levers = scipy.linalg.solve_triangular(factor, (root * basis).T, lower=True, check_finite=False).T
            for group in np.split(np.arange(len(rows)), np.cumsum(list(map(len, chunk)))[:-1]):
                kept = np.eye(len(group)) - levers[group] @ levers[group].T
                scores[rows[group]] = wanted[group] - np.linalg.solve(kept, residuals[group]) / root[group]
        return scores


@dataclass(frozen=True)
class KernelFit:
    tensors: Tensors
    rows: NDArray  # the landmarks among the N training rows, (M,)
    scores: NDArray  # from `leave_groups_out`


def fit_kernel(training: Points, validation: Points, classes: int, ridge: float | None = None) -> KernelFit:
    model = Ridge(training, classes)
    gram, moments = model.normal_equations(training)
    ridges = [ridge] if ridge else RIDGES
    solutions = [model.solve(gram, moments, value) for value in ridges]
    scores = np.split(model.scores(validation, np.hstack(solutions)), len(solutions), axis=1)
    best = int(np.argmin([calibrated_loss(part, validation.targets, validation.shares) for part in scores]))
    left_out = model.leave_groups_out(training, model.factor(gram, ridges[best]), solutions[best])
    gains = _class_gains(left_out, training)
    tensors = model.tensors | {"kernel.weights": (solutions[best] * gains).astype(np.float32)}
    tensors[SMOOTH] = (model.solve(gram, moments, max(SMOOTH_RIDGE, ridges[best])) * gains).astype(np.float32)
    tensors[STRETCH] = _stretch(tensors["kernel.centres"], training.groups[model.rows])
    return KernelFit(tensors, model.rows, left_out * gains)


def _stretch(centres: NDArray, groups: NDArray) -> NDArray:
    """How many times sparser than usual the landmarks are around each, (M,), as in the local outlier factor.

    So a few pictures of a new and varied kind make that kind familiar. A lone oddity gets no more stretch than its
    neighbours, or everything would be familiar.
    """
    directions, count = unit(centres.astype(np.float64)), min(NEIGHBOURS, len(groups))
    distances = np.where(groups[:, None] == groups, 2, 1 - directions @ directions.T).clip(1e-6)
    nearest = np.argpartition(distances, count - 1)[:, :count]
    radii = np.take_along_axis(distances, nearest, 1).max(1)
    return (np.minimum(radii, np.median(radii[nearest], 1)) / np.median(radii)).clip(1).astype(np.float32)


def _class_gains(left_out: NDArray, training: Points) -> NDArray:
    """A factor for each class's scores, (K,), that lifts an oversampled class's toward the usual height.

    Repeats make the regression fit a rare class's own pictures, but its scores on fresh ones stay low.
    """
    classes, known = left_out.shape[1], np.isfinite(left_out[:, 0])
    targets, shares = training.targets[known], training.shares[known]
    own, counted = shares * left_out[known, targets], np.bincount(targets, shares, classes)
    if (usual := own.sum() / max(shares.sum(), 1)) <= 0:
        return np.ones(classes)
    heights = np.where(counted > 0, np.bincount(targets, own, classes) / np.maximum(counted, 1e-9), usual)
    sizes = np.bincount(training.targets, training.shares, classes)
    rarity = (1 - sizes / sizes.max()) * (np.bincount(training.targets, training.repeats > 1, classes) > 0)
    rarity *= sizes > 2  # fewer pictures leave nothing to estimate it from
    return (usual / heights.clip(usual / MAX_GAIN, usual)) ** rarity


def fit_linear(training: Points, validation: Points, classes: int, penalty: float | None = None) -> Tensors:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    mean, scale = moments_of(training)
    solutions = []
    for value in [penalty] if penalty else LINEAR_PENALTIES:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(C=1 / value, max_iter=300)
            model.fit((training.embeddings - mean) / scale, training.targets, training.weights)
        weight, bias = model.coef_ / scale, model.intercept_ - model.coef_ @ (mean / scale)
        if classes == 2:  # scikit-learn gives one row, for the second class against the first
            weight, bias = np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
        solutions.append({"dense.0.weight": weight.astype(np.float32), "dense.0.bias": bias.astype(np.float32)})
    return min(
        solutions,
        key=lambda t: calibrated_loss(dense_logits(t, validation.embeddings), validation.targets, validation.shares),
    )


def out_of_fold(points: Points, classes: int) -> NDArray:
    """Class scores (N, K) by grouped five-fold cross-validation."""
    folds = points.groups % _FOLDS
    model = Ridge(points, classes, max_centres=1024)
    gram, moments = model.normal_equations(points)
    scores = np.zeros((len(folds), classes))
    for fold in np.unique(folds):
        held = points[folds == fold]
        held_gram, held_moments = model.normal_equations(held)
        scores[folds == fold] = model.scores(held, model.solve(gram - held_gram, moments - held_moments, RIDGES[-1]))
    return scores
