"""Kernel ridge regression on fixed embeddings: the one learner of the heads, of a heap and of the labelling queue.

It fits what a prior, such as the classes' names, leaves of the targets. Each picture also gets the scores of the fit
without its group, in closed form, so nothing has to be held out to calibrate or to audit it.

Shapes: N pictures, D embedding values, M centres, K classes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from vendimia.models.head import Kernel, scale_of
from vendimia.models.task import Task
from vendimia.spilling import DiskArray, Rows, in_parts

WIDTH, RIDGE = 0.2, 0.05  # to choose them for each data set by cross-validation gained nothing
# Up to MIN_CENTRES, every picture is a centre. Each picture costs their number squared, so it then grows slowly.
MIN_CENTRES, MAX_CENTRES, GROWTH = 3072, 6144, 1 / 6
TRUST = 0.5  # the prior starts with as much credit as this many labels' squared error
MAX_LEFT_OUT = 256  # pictures of one group
_CHUNK = 1024
_Residuals = Callable[[NDArray, list[NDArray]], NDArray]  # for one of the chunks of `_whole_groups`


@dataclass(frozen=True)
class Points:
    embeddings: Rows  # of all the networks, side by side, (N, D)
    prior: Rows  # (N, K), or an array (N, 0) for none
    codes: NDArray  # the task's, for the labels
    groups: NDArray  # indices, (N,)
    weights: NDArray  # (N,)

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, rows: NDArray | slice) -> "Points":
        return Points(*(column[rows] for column in vars(self).values()))

    def loaded(self) -> "Points":
        return replace(self, embeddings=np.asarray(self.embeddings), prior=np.asarray(self.prior))

    def chunks(self) -> Iterator["Points"]:
        return (self[start : start + _CHUNK].loaded() for start in range(0, len(self), _CHUNK))


def in_half_precision(embeddings: Rows) -> NDArray:
    """As a bundle stores its centres."""
    return np.asarray(embeddings).clip(-65000, 65000).astype(np.float16)


def moments_of(points: Points) -> tuple[NDArray, NDArray]:
    """The embeddings' weighted mean and standard deviation, each (D,)."""
    total = points.weights.sum()
    mean = (sum(part.weights @ part.embeddings for part in points.chunks()) / total).astype(np.float32)
    return mean, np.sqrt(sum(part.weights @ (part.embeddings - mean) ** 2 for part in points.chunks()) / total)


@dataclass(frozen=True)
class MeanKernel:
    """The mean of each network's kernel. The mean of their heads' scores, with the same weights, is then the fit's."""

    kernels: Sequence[Kernel]

    @classmethod
    def standardising(cls, points: Points, widths: Sequence[int], pooled: Sequence[int]) -> Self:
        """For these points. Each network has so many values, of which so many are `pooled`. It has no centres yet."""
        means, spreads = (np.split(each, np.cumsum(widths)[:-1]) for each in moments_of(points))
        scales = map(scale_of, spreads, pooled)
        return cls([Kernel(None, mean, scale, WIDTH) for mean, scale in zip(means, scales, strict=True)])

    def split(self, embeddings: NDArray) -> list[NDArray]:
        """Each network's columns. Any further ones are left out."""
        return np.split(embeddings, np.cumsum([len(each.mean) for each in self.kernels]), axis=1)[:-1]

    def around(self, centres: NDArray, dtype: type = np.float32) -> Self:
        """With these centres, (M, D). It then computes in `dtype`."""
        pairs = zip(self.kernels, self.split(centres), strict=True)
        return type(self)([Kernel(*(np.asarray(v, dtype) for v in (c, k.mean, k.scale, k.width))) for k, c in pairs])

    def basis(self, embeddings: NDArray | None = None) -> NDArray:
        """Between each embedding and each centre, (N, M); without embeddings, between the centres."""
        parts = [None] * len(self.kernels) if embeddings is None else self.split(embeddings)
        first, *others = (kernel.basis(part) for kernel, part in zip(self.kernels, parts, strict=True))
        return sum(others, first) / len(self.kernels) if others else first


def in_turns(codes: NDArray, weights: NDArray) -> NDArray:
    """The rows, in an order in which the labels take turns, so that a rare one is early. Light rows come last."""
    kinds = np.unique(codes, axis=0, return_inverse=True)[1]
    order = np.lexsort((-weights, kinds))
    turns = np.empty(len(order))
    turns[order] = (1 + np.arange(len(order)) - np.searchsorted(kinds[order], kinds[order])) / weights[order].clip(0, 1)
    return np.argsort(turns, kind="stable")


class Regression:
    def __init__(
        self,
        points: Points,
        task: Task,
        kernel: MeanKernel,
        ridge: float | None = None,
        scratch: Path | None = None,
        *,
        exact: bool = False,
    ) -> None:
        """The prior gets the weight, from 0 to 1, that minimises the squared error with each group left out.

        With `exact`, every point is a centre, however many there are.
        """
        count = min(int(MIN_CENTRES * max(1, len(points) / MIN_CENTRES) ** GROWTH), MAX_CENTRES)
        count = len(points) if exact else count
        self.points, self.ridge, self.task = points, ridge or RIDGE, task
        self.rows = np.sort(in_turns(points.codes, points.weights)[:count])  # of the centres
        self.kernel = kernel.around(centres := in_half_precision(points.embeddings[self.rows]))
        # Single precision is twice as fast. Its rounding only perturbs the pictures, but would make this indefinite.
        penalty = kernel.around(centres, np.float64).basis()
        solve = self._exact if len(points) <= count else self._nystrom
        solved, self._residuals_of = solve(penalty)
        self._scratch, self.prior_weight = scratch, 0.0
        if solved.shape[1] > len(task.classes):
            parts = (np.split(part, 2, axis=1) for part in in_parts(self._residuals))
            products = sum(
                (np.array([(labels * prior).sum(), (prior**2).sum()]) for labels, prior in parts), [TRUST] * 2
            )
            self.prior_weight = float(np.clip(products[0] / products[1], 0, 1))
        self.weights = self._less_prior(solved)  # (M, K)

    @cached_property
    def _residuals(self) -> DiskArray:
        """Of `_wanted`, for each point with its group left out."""
        chunks = list(_whole_groups(self.points.groups))
        residuals = DiskArray(self._scratch, (self._residuals_of(*each) for each in chunks))
        return residuals[np.argsort(np.concatenate([np.zeros(0, int), *(rows for rows, _ in chunks)]))]

    def scores(self, points: Points) -> NDArray:
        """The fit's, (N, K)."""
        scores = self.kernel.basis(np.asarray(points.embeddings)) @ self.weights
        return scores + self.prior_weight * np.asarray(points.prior) if self.prior_weight else scores

    def left_out(self, rows: NDArray | slice = slice(None)) -> NDArray:
        """The scores of these rows of its own points, each without its group, (N, K). But see `leaves_out`."""
        targets = self.task.targets(self.points.codes[rows])
        return targets - self._less_prior(np.asarray(self._residuals[rows])) if len(targets) else 1.0 * targets

    @property
    def leaves_out(self) -> NDArray:
        """Whether each point's group is small enough for that, (N,). The others have the whole fit's scores."""
        return np.bincount(self.points.groups)[self.points.groups] <= MAX_LEFT_OUT

    @property
    def has_peers(self) -> NDArray:
        """Whether another group has each point's label, (N,). If not, its left-out scores are bound to be wrong."""
        kinds = np.unique(self.points.codes, axis=0, return_inverse=True)[1]
        return np.asarray(np.bincount(np.unique([kinds, self.points.groups], axis=1)[0].astype(int))[kinds] > 1)

    def covariance(self, points: Points) -> NDArray:
        """What the labels leave open about these points, (N, N). It takes a fit whose points are all centres."""
        explained = self.kernel.basis(embeddings := np.asarray(points.embeddings)) @ self._inverse_factor.T
        return self.kernel.around(embeddings).basis() - explained @ explained.T

    def _wanted(self, points: Points) -> NDArray:
        """The targets and then the prior, side by side. All that follows is linear, so both are fitted at once."""
        return np.hstack([self.task.targets(points.codes), points.prior], dtype=float)

    def _less_prior(self, both: NDArray) -> NDArray:
        """From something that is linear in `_wanted`, the same for the targets less the weighted prior."""
        of_targets, of_prior = np.split(both, [len(self.task.classes)], axis=1)
        return of_targets - self.prior_weight * of_prior if of_prior.shape[1] else of_targets

    def _exact(self, penalty: NDArray) -> tuple[NDArray, _Residuals]:
        """The weights where every picture is a centre, and the function that gives left-out residuals.

        A group's come from its block of the system's inverse (Rifkin and Lippert, 2007).
        """
        noise = self.ridge / self.points.weights
        penalty[np.diag_indices(len(noise))] += noise
        self._inverse_factor = inverse_factor = _inverse_factor(penalty)
        solved = inverse_factor.T @ (inverse_factor @ self._wanted(self.points.loaded()))

        def residuals(rows: NDArray, blocks: list[NDArray]) -> NDArray:
            found = noise[rows, None] * solved[rows]
            for block in blocks:
                halves = inverse_factor.T[rows[block]]
                found[block] = np.linalg.solve(halves @ halves.mT, solved[rows[block]])
            return found

        return solved, residuals

    def _nystrom(self, penalty: NDArray) -> tuple[NDArray, _Residuals]:
        """The same by the Nyström method, which holds two (M, M) matrices for any number of pictures.

        A group's residuals come from its block of the hat matrix.
        """
        penalty[np.diag_indices(len(penalty))] += 1e-5
        penalty *= self.ridge
        moments: Any = 0.0
        for part in self.points.chunks():
            basis = (root := np.sqrt(part.weights)[:, None]) * self.kernel.basis(np.asarray(part.embeddings))
            scipy.linalg.blas.dsyrk(1, basis.T, 1, penalty.T, lower=True, overwrite_c=True)
            moments += basis.T @ (root * self._wanted(part))
        inverse_factor = _inverse_factor(penalty)
        solved, single = inverse_factor.T @ (inverse_factor @ moments), inverse_factor.astype(np.float32)

        def residuals(rows: NDArray, blocks: list[NDArray]) -> NDArray:
            part = self.points[rows].loaded()
            root, basis = np.sqrt(part.weights)[:, None], self.kernel.basis(np.asarray(part.embeddings))
            found = root * (self._wanted(part) - basis @ solved)
            levers = root * scipy.linalg.blas.strmm(1, single, basis.T, lower=True, overwrite_b=True).T
            for block in blocks:
                found[block] = np.linalg.solve(np.eye(block.shape[1]) - levers[block] @ levers[block].mT, found[block])
            return found / root

        return solved, residuals


def _inverse_factor(system: NDArray) -> NDArray:
    """The inverse of the lower Cholesky factor. It reads the system's upper triangle, and overwrites it."""
    factor = scipy.linalg.cholesky(system.T, lower=True, overwrite_a=True, check_finite=False)
    return scipy.linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)[0] if len(factor) else factor


def _whole_groups(groups: NDArray) -> Iterator[tuple[NDArray, list[NDArray]]]:
    """Chunks of rows, each with its groups of up to MAX_LEFT_OUT as places in it: (groups, size) for each size."""
    sizes = np.bincount(groups)[groups]
    order = np.lexsort((groups, sizes))
    starts = np.flatnonzero((np.diff(groups[order], prepend=-1) != 0) | (sizes[order] > MAX_LEFT_OUT))
    for rows in np.split(order, starts[np.flatnonzero(np.diff(starts // _CHUNK)) + 1]) if len(order) else ():
        kinds = np.unique(sizes[rows].clip(max=MAX_LEFT_OUT + 1))
        yield rows, [np.flatnonzero(sizes[rows] == size).reshape(-1, size) for size in kinds[kinds <= MAX_LEFT_OUT]]
