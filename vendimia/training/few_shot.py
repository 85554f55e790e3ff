"""Learning from a few labels: Gaussian process regression on what a prior, such as the classes' names, leaves.

Shapes: N pictures, L labelled ones, K classes. Scores have one more column, for none of the classes. The constants come
from simulated labelling of the study sets' training and validation pictures; a few labels could not choose them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vendimia.evaluation.calibration import MIN_LEAD, fit_temperature
from vendimia.models.head import against_none, gaussian

WIDTH, RIDGE = 0.5, 0.1
TRUST = 0.5  # the prior starts with as much credit as this many labels' squared error
TEMPERATURE, TEMPERATURE_LABELS = 0.12, 20  # the temperature without labels, and how many labels it counts as
MAX_LABELS = 4096  # in one exact fit


@dataclass(frozen=True)
class Embedded:
    vectors: tuple[NDArray, ...]  # for each network, standardised to unit length, (N, D)
    prior: NDArray  # (N, K + 1)

    def __getitem__(self, rows: NDArray | slice) -> "Embedded":
        return Embedded(tuple(each[rows] for each in self.vectors), self.prior[rows])

    def __len__(self) -> int:
        return len(self.prior)

    def kernel(self, other: "Embedded") -> NDArray:
        """The mean of the networks' kernels, so each network's head can hold the same weights."""
        total = sum(gaussian(a @ b.T, WIDTH) for a, b in zip(self.vectors, other.vectors, strict=True))
        return np.asarray(total / len(self.vectors))


class Regression:
    def __init__(self, known: Embedded, targets: NDArray, groups: NDArray) -> None:
        """`targets` (L,) are columns of the scores. The prior's weight minimises the error with each group left out."""
        self.known, self.targets = known, targets
        self._inverse = np.linalg.inv(known.kernel(known).astype(np.float64) + RIDGE * np.eye(len(known)))
        wanted = (targets[:, None] == np.arange(known.prior.shape[1])).astype(float)
        solved = self._inverse @ np.hstack([wanted, known.prior])
        labels, prior = np.split(self._left_out_residuals(solved, groups), 2, axis=1)
        self.prior_weight = float(np.clip(((labels * prior).sum() + TRUST) / ((prior**2).sum() + TRUST), 0, 1))
        of_labels, of_prior = np.split(solved, 2, axis=1)
        self.weights = of_labels - self.prior_weight * of_prior  # (L, K + 1)
        self.left_out = wanted - labels + self.prior_weight * prior  # the scores without each picture's group

    def _left_out_residuals(self, solved: NDArray, groups: NDArray) -> NDArray:
        residuals = solved / np.diag(self._inverse)[:, None]
        names, sizes = np.unique(groups, return_counts=True)
        for rows in (np.flatnonzero(groups == name) for name in names[sizes > 1]):
            residuals[rows] = np.linalg.solve(self._inverse[np.ix_(rows, rows)], solved[rows])
        return residuals

    def scores(self, pictures: Embedded) -> NDArray:
        return self.prior_weight * pictures.prior + pictures.kernel(self.known) @ self.weights

    def covariance(self, pictures: Embedded) -> NDArray:
        """What the labels leave open about these pictures, (N, N)."""
        cross = pictures.kernel(self.known)
        return pictures.kernel(pictures) - cross @ self._inverse.astype(cross.dtype) @ cross.T

    @cached_property
    def temperature(self) -> float:
        of_a_class = self.targets < self.left_out.shape[1] - 1
        if not (count := int(of_a_class.sum())):
            return TEMPERATURE
        fitted = fit_temperature(self.left_out[of_a_class, :-1], self.targets[of_a_class], np.ones(count))
        share = count / (count + TEMPERATURE_LABELS)
        return round(float(np.clip(fitted, 0.02, 1) ** share * TEMPERATURE ** (1 - share)), 5)


def answers(scores: NDArray, targets: NDArray) -> NDArray:
    """The columns to score, (N,): the best class, but none for a picture of no class that is too weak to be filed."""
    logits, support = against_none(scores)
    none = logits.shape[1]
    return np.where((targets == none) & (support < MIN_LEAD), none, logits.argmax(1))


def in_turns(targets: NDArray) -> NDArray:
    """The rows, in an order in which the classes take turns."""
    order = np.argsort(targets, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    return order[np.argsort(turns, kind="stable")]


def most_telling(known: Embedded, targets: NDArray, groups: NDArray, drawn: NDArray) -> NDArray:
    """At most MAX_LABELS rows: half from the random sample and each class in turn, then those that these get worst."""
    if len(known) <= MAX_LABELS:
        return np.arange(len(known))
    order = in_turns(targets)
    first, rest = np.split(order[np.argsort(~drawn[order], kind="stable")], [MAX_LABELS // 2])
    fit = Regression(known[first], targets[first], groups[first])
    parts = np.array_split(rest, len(rest) // 2048 + 1)
    own = np.concatenate([fit.scores(known[part])[np.arange(len(part)), targets[part]] for part in parts])
    return np.sort(np.concatenate([first, rest[np.argsort(own, kind="stable")[: MAX_LABELS - len(first)]]]))
