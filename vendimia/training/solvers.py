"""Heads that are solved for, on fixed embeddings."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import NDArray

from vendimia.evaluation.calibration import calibrated_loss, enough_to_calibrate
from vendimia.models.head import SMOOTH, STRETCH, Kernel, dense_logits, gaussian, standardised, unit
from vendimia.spilling import DiskArray, Rows, in_parts

# Up to MIN_CENTRES, every picture is a landmark. Each picture costs their number squared, so it then grows slowly.
MIN_CENTRES, MAX_CENTRES, GROWTH = 3072, 6144, 1 / 6
AUDIT_CENTRES = 1024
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
    embeddings: Rows  # (N, D)
    targets: NDArray  # class indices, (N,)
    repeats: NDArray  # from oversampling, (N,)
    groups: NDArray  # indices, (N,)
    shares: NDArray  # from `group_weights`, (N,)

    @property
    def weights(self) -> NDArray:
        return self.repeats * self.shares

    def __getitem__(self, rows: NDArray | slice) -> "Points":
        return Points(*(column[rows] for column in vars(self).values()))

    def loaded(self) -> "Points":
        return replace(self, embeddings=np.asarray(self.embeddings))

    def chunks(self) -> Iterator["Points"]:
        return (self[start : start + _CHUNK].loaded() for start in range(0, len(self.targets), _CHUNK))


def moments_of(points: Points) -> tuple[NDArray, NDArray]:
    """Mean and standard deviation, each (D,). The floor keeps a constant feature from swamping the rest."""
    total = points.weights.sum()
    mean = (sum(part.weights @ part.embeddings for part in points.chunks()) / total).astype(np.float32)
    spread = np.sqrt(sum(part.weights @ (part.embeddings - mean) ** 2 for part in points.chunks()) / total)
    return mean, (spread + 0.01 * spread.mean() + 1e-8).astype(np.float32)


def centres_for(pictures: int) -> int:
    return min(int(MIN_CENTRES * max(1, pictures / MIN_CENTRES) ** GROWTH), MAX_CENTRES)


def centre_rows(points: Points, count: int) -> NDArray:
    """The rows that serve as landmarks. Classes take turns, so that a rare one has some; bursts come last."""
    order = np.lexsort((-points.shares, points.targets))
    turn, targets = np.zeros(len(order)), points.targets[order]
    turn[order] = (1 + np.arange(len(order)) - np.searchsorted(targets, targets)) / points.shares[order]
    return np.sort(np.argsort(turn, kind="stable")[:count])


class Ridge:
    """Kernel ridge regression by the Nyström method. It holds three (M, M) matrices, for any number of pictures."""

    def __init__(self, points: Points, classes: int, centres: int) -> None:
        self.rows, self._classes = centre_rows(points, centres), classes
        landmarks = np.asarray(points.embeddings[self.rows]).clip(-65000, 65000).astype(np.float16)
        mean, scale = moments_of(points)
        self.tensors = {"kernel.centres": landmarks, "kernel.mean": mean, "kernel.scale": scale}
        self.tensors["kernel.width"] = np.array(KERNEL_WIDTH)
        # Single precision is twice as fast. Its rounding only perturbs the pictures, but would make this indefinite.
        self.kernel = Kernel({key: value.astype(np.float32) for key, value in self.tensors.items()})
        directions = standardised(landmarks.astype(np.float64), self.tensors)
        self._penalty = directions @ directions.T
        for start in range(0, len(landmarks), 64):
            self._penalty[start : start + 64] = gaussian(self._penalty[start : start + 64], KERNEL_WIDTH)
        self._penalty[np.diag_indices(len(landmarks))] += 1e-5

    def normal_equations(self, points: Points) -> tuple[NDArray, NDArray]:
        """The weighted Gram matrix (M, M), in its upper triangle, and the right-hand side (M, K).

        Both add up over pictures.
        """
        gram, moments = np.zeros_like(self._penalty), np.zeros((len(self._penalty), self._classes))
        for part in points.chunks():
            root = np.sqrt(part.weights)[:, None]
            basis = root * self.kernel.basis(part.embeddings)
            scipy.linalg.blas.dsyrk(1, basis.T, 1, gram.T, lower=True, overwrite_c=True)
            moments += (scipy.sparse.csr_array(root * self._wanted(part)).T @ basis).T
        return gram, moments

    def factor(self, gram: NDArray, ridge: float) -> NDArray:
        """The lower Cholesky factor of the penalised Gram matrix, (M, M)."""
        system = ridge * self._penalty
        system += gram
        return _cholesky(system)

    def scores(self, points: Points, weights: NDArray) -> Iterator[NDArray]:
        return (self.kernel.basis(part.embeddings) @ weights for part in points.chunks())

    def leave_groups_out(self, points: Points, factor: NDArray, weights: NDArray) -> Iterator[tuple[NDArray, NDArray]]:
        """Rows, and their scores without each one's own group, from the blocks of the hat matrix.

        It overwrites `factor`.
        """
        inverse = _inverted(factor).astype(np.float32)
        for rows, groups in _whole_groups(points):
            part = points[rows].loaded()
            root, basis = np.sqrt(part.weights)[:, None], self.kernel.basis(part.embeddings)
            residuals = root * (self._wanted(part) - basis @ weights)
            levers = root * scipy.linalg.blas.strmm(1, inverse, basis.T, lower=True, overwrite_b=True).T
            for block in groups:
                kept = np.eye(block.shape[1]) - levers[block] @ levers[block].mT
                residuals[block] = np.linalg.solve(kept, residuals[block])
            yield rows, self._wanted(part) - residuals / root

    def _wanted(self, points: Points) -> NDArray:
        return points.targets[:, None] == np.arange(self._classes)


class ExactRidge(Ridge):
    """The same where every picture is a landmark. Its dual form, (K + ridge / weight) a = y, takes half the time."""

    def normal_equations(self, points: Points) -> tuple[NDArray, NDArray]:
        return 1 / points.weights, self._wanted(points).astype(float)

    def factor(self, gram: NDArray, ridge: float) -> NDArray:
        system = self._penalty.copy()
        system[np.diag_indices(len(gram))] += ridge * gram
        return _cholesky(system)

    def leave_groups_out(self, points: Points, factor: NDArray, weights: NDArray) -> Iterator[tuple[NDArray, NDArray]]:
        """From the blocks of the system's inverse."""
        halves = _inverted(factor).T
        for rows, groups in _whole_groups(points):
            residuals = weights[rows]
            for block in groups:
                part = halves[rows[block]]
                residuals[block] = np.linalg.solve(part @ part.mT, residuals[block])
            yield rows, self._wanted(points[rows]) - residuals


def _cholesky(system: NDArray) -> NDArray:
    return scipy.linalg.cholesky(system.T, lower=True, overwrite_a=True, check_finite=False)


def _inverted(factor: NDArray) -> NDArray:
    return scipy.linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]


def solve(factor: NDArray, moments: NDArray) -> NDArray:
    return scipy.linalg.cho_solve((factor, True), moments, check_finite=False)


def _whole_groups(points: Points) -> Iterator[tuple[NDArray, list[NDArray]]]:
    """Chunks of rows, each with its groups as places in it: an array (groups, size) for each size.

    Groups of more than MAX_LEFT_OUT are passed over.
    """
    sizes = np.bincount(points.groups)[points.groups]
    order = np.lexsort((points.groups, sizes))[: np.count_nonzero(sizes <= MAX_LEFT_OUT)]
    starts = np.flatnonzero(np.diff(points.groups[order], prepend=-1))
    cuts = starts[np.flatnonzero(np.diff(starts // _CHUNK)) + 1]
    for rows in np.split(order, cuts) if len(order) else ():
        yield rows, [np.flatnonzero(sizes[rows] == size).reshape(-1, size) for size in np.unique(sizes[rows])]


@dataclass(frozen=True)
class KernelFit:
    tensors: Tensors
    rows: NDArray  # the landmarks among the N training rows, (M,)
    left_out: NDArray  # the rows that have scores without their group, (L,)
    scores: DiskArray  # those, (L, K), yet to be multiplied by the gains
    gains: NDArray  # (K,)


def fit_kernel(
    training: Points, validation: Points, classes: int, ridge: float | None = None, scratch: Path | None = None
) -> KernelFit:
    count = centres_for(len(training.targets))
    model = (ExactRidge if len(training.targets) <= count else Ridge)(training, classes, count)
    gram, moments = model.normal_equations(training)
    best, weights, factor = _best_ridge(model, gram, moments, validation, [ridge] if ridge else RIDGES)
    own, scores, left_out = np.full(len(training.targets), np.nan), DiskArray(scratch), [np.zeros(0, int)]
    for rows, part in model.leave_groups_out(training, factor, weights):
        own[rows] = part[np.arange(len(rows)), training.targets[rows]]
        scores.append(part)
        left_out.append(rows)
    del factor
    gains, smooth = _class_gains(own, training, classes), solve(model.factor(gram, max(SMOOTH_RIDGE, best)), moments)
    tensors = model.tensors | {"kernel.weights": (weights * gains).astype(np.float32)}
    tensors[SMOOTH] = (smooth * gains).astype(np.float32)
    tensors[STRETCH] = _stretch(tensors["kernel.centres"], training.groups[model.rows])
    return KernelFit(tensors, model.rows, np.concatenate(left_out), scores, gains)


def _best_ridge(
    model: Ridge, gram: NDArray, moments: NDArray, validation: Points, ridges: Sequence[float]
) -> tuple[float, NDArray, NDArray]:
    """With its weights and its factor."""
    solutions = [solve(model.factor(gram, ridge), moments) for ridge in ridges]
    validation = validation[: enough_to_calibrate(moments.shape[1])]
    scores = np.split(np.concatenate(list(model.scores(validation, np.hstack(solutions)))), len(ridges), axis=1)
    best = int(np.argmin([calibrated_loss(part, validation.targets, validation.shares) for part in scores]))
    return ridges[best], solutions[best], model.factor(gram, ridges[best])


def _stretch(centres: NDArray, groups: NDArray) -> NDArray:
    """How many times sparser than usual the landmarks are around each, (M,), as in the local outlier factor.

    So a few pictures of a new and varied kind make that kind familiar. A lone oddity gets no more stretch than its
    neighbours, or everything would be familiar.
    """
    directions, count = unit(centres.astype(np.float32)), min(NEIGHBOURS, len(groups))
    cosines, rows = directions @ directions.T, np.arange(len(groups))
    cosines[groups[:, None] == groups] = -1
    nearest = np.empty((len(rows), count), int)
    for rank in range(count):
        nearest[:, rank] = cosines.argmax(1)
        cosines[rows, nearest[:, rank]] = -2
    # Not from the product above, whose rounding depends on the number of threads.
    radii = 1 - np.einsum("ij,ij->i", directions, directions[nearest[:, -1]], dtype=float)
    radii = np.where(groups == groups[nearest[:, -1]], 2, radii).clip(1e-6)
    return (np.minimum(radii, np.median(radii[nearest], 1)) / np.median(radii)).clip(1).astype(np.float32)


def _class_gains(own: NDArray, training: Points, classes: int) -> NDArray:
    """A factor for each class's scores, (K,), that lifts an oversampled class's toward the usual height.

    Repeats make the regression fit a rare class's own pictures, but its scores on fresh ones stay low. `own` has each
    picture's score for its label with its group left out, (N,), or NaN.
    """
    known = np.isfinite(own)
    targets, shares = training.targets[known], training.shares[known]
    own, counted = shares * own[known], np.bincount(targets, shares, classes)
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

    (mean, scale), training = moments_of(training), training.loaded()
    validation = validation[: enough_to_calibrate(classes)].loaded()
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


def out_of_fold(points: Points, classes: int) -> tuple[NDArray, NDArray]:
    """By grouped five-fold cross-validation: each picture's guess (N,), and by how much that beats its label (N,)."""
    model = Ridge(points, classes, AUDIT_CENTRES)
    folds = [np.flatnonzero(points.groups % _FOLDS == fold) for fold in range(_FOLDS)]
    equations = [model.normal_equations(points[rows]) for rows in folds]
    gram, moments = map(sum, zip(*equations, strict=True))
    guesses, margins = np.zeros(len(points.targets), int), np.zeros(len(points.targets))
    for held, (held_gram, held_moments) in zip(folds, equations, strict=True):
        weights = solve(model.factor(gram - held_gram, RIDGES[-1]), moments - held_moments)
        for rows, scores in zip(in_parts(held, _CHUNK), model.scores(points[held], weights), strict=True):
            guesses[rows], margins[rows] = (
                scores.argmax(1),
                scores.max(1) - scores[range(len(rows)), points.targets[rows]],
            )
    return guesses, margins
