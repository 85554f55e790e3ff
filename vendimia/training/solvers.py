"""Heads that are solved for, on fixed embeddings."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from vendimia.evaluation.calibration import calibrated_loss
from vendimia.models.head import Kernel, dense_logits

MAX_CENTRES = 3072
KERNEL_WIDTH = 0.7  # by cross-validation on the training and validation pictures of the two study data sets
RIDGES = (0.01, 0.05, 0.25)
LINEAR_PENALTIES = (1.0, 30.0, 1000.0)
_CHUNK = 1024
_FOLDS = 5
Tensors = dict[str, NDArray]


@dataclass(frozen=True)
class Points:
    embeddings: NDArray  # (N, D)
    targets: NDArray  # class indices, (N,)
    weights: NDArray  # (N,)

    def __getitem__(self, rows: NDArray | slice) -> "Points":
        return Points(self.embeddings[rows], self.targets[rows], self.weights[rows])

    def chunks(self) -> Iterator["Points"]:
        return (self[start : start + _CHUNK] for start in range(0, len(self.targets), _CHUNK))


def _moments(points: Points) -> tuple[NDArray, NDArray]:
    """Mean and standard deviation, each (D,). The floor keeps a constant feature from swamping the rest."""
    mean = points.embeddings.mean(0, dtype=np.float64)
    spread = np.sqrt(sum(((part.embeddings - mean) ** 2).sum(0) for part in points.chunks()) / len(points.targets))
    return mean.astype(np.float32), (spread + 0.01 * spread.mean() + 1e-8).astype(np.float32)


def centre_rows(targets: NDArray, count: int = MAX_CENTRES) -> NDArray:
    """The rows that serve as landmarks: the first of each class, round-robin, so that a rare class has some."""
    turn = np.zeros(len(targets), int)
    for target in np.unique(targets):
        turn[targets == target] = np.arange((targets == target).sum())
    return np.sort(np.argsort(turn, kind="stable")[:count])


class Ridge:
    """Kernel ridge regression by the Nyström method: M landmarks at most, so memory does not grow with the data."""

    def __init__(self, points: Points, classes: int, max_centres: int = MAX_CENTRES) -> None:
        centres = points.embeddings[centre_rows(points.targets, max_centres)].clip(-65000, 65000).astype(np.float16)
        mean, scale = _moments(points)
        self.tensors = {"kernel.centres": centres, "kernel.mean": mean, "kernel.scale": scale}
        self.tensors["kernel.width"] = np.array(KERNEL_WIDTH)
        self._kernel = Kernel({key: value.astype(np.float64) for key, value in self.tensors.items()})
        self._penalty = self._kernel.basis(centres.astype(np.float64))
        self._penalty[np.diag_indices(len(centres))] += 1e-5
        self._classes = classes

    def normal_equations(self, points: Points) -> tuple[NDArray, NDArray]:
        """The weighted Gram matrix (M, M) and right-hand side (M, K). Both add up over pictures."""
        gram, moments = np.zeros_like(self._penalty), np.zeros((len(self._penalty), self._classes))
        for part in points.chunks():
            root = np.sqrt(part.weights)[:, None]
            basis = root * self._kernel.basis(part.embeddings)
            gram += basis.T @ basis
            moments += basis.T @ (root * (part.targets[:, None] == np.arange(self._classes)))
        return gram, moments

    def solve(self, gram: NDArray, moments: NDArray, ridge: float) -> NDArray:
        system = ridge * self._penalty
        system += gram
        return scipy.linalg.cho_solve(scipy.linalg.cho_factor(system.T, overwrite_a=True), moments)

    def scores(self, points: Points, weights: NDArray) -> NDArray:
        return np.concatenate([self._kernel.basis(part.embeddings) @ weights for part in points.chunks()])


def fit_kernel(training: Points, validation: Points, classes: int, ridge: float | None = None) -> Tensors:
    model = Ridge(training, classes)
    equations = model.normal_equations(training)
    solutions = [model.solve(*equations, value) for value in ([ridge] if ridge else RIDGES)]
    scores = np.split(model.scores(validation, np.hstack(solutions)), len(solutions), axis=1)
    best = int(np.argmin([calibrated_loss(part, validation.targets) for part in scores]))
    return model.tensors | {"kernel.weights": solutions[best].astype(np.float32)}


def fit_linear(training: Points, validation: Points, classes: int, penalty: float | None = None) -> Tensors:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    mean, scale = _moments(training)
    solutions = []
    for value in [penalty] if penalty else LINEAR_PENALTIES:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(C=1 / value, max_iter=300)
            model.fit((training.embeddings - mean) / scale, training.targets, training.weights)
        weight, bias = model.coef_ / scale, model.intercept_ - model.coef_ @ (mean / scale)
        if classes == 2:  # scikit-learn gives one row, for the second class against the first
            weight, bias = np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
        solutions.append({"dense.0.weight": weight.astype(np.float32), "dense.0.bias": bias.astype(np.float32)})
    return min(solutions, key=lambda t: calibrated_loss(dense_logits(t, validation.embeddings), validation.targets))


def out_of_fold(points: Points, groups: list[str], classes: int) -> NDArray:
    """Class scores (N, K) by grouped five-fold cross-validation."""
    folds = np.unique(groups, return_inverse=True)[1] % _FOLDS
    model = Ridge(points, classes, max_centres=1024)
    gram, moments = model.normal_equations(points)
    scores = np.zeros((len(folds), classes))
    for fold in np.unique(folds):
        held = points[folds == fold]
        held_gram, held_moments = model.normal_equations(held)
        scores[folds == fold] = model.scores(held, model.solve(gram - held_gram, moments - held_moments, RIDGES[-1]))
    return scores
