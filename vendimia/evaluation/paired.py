"""The paired comparison of two models on the same pictures. The race, the choice of the winner and the gate use it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from vendimia.data.balance import group_weights
from vendimia.evaluation.metrics import Outcome, Outcomes

Pairs = Sequence[tuple[Outcome, Outcome]]  # two models' answers for each picture


@dataclass(frozen=True)
class Means:
    """A measure's mean under each of two models. A large group of pictures weighs no more than a usual one."""

    first: float
    second: float
    error: float  # the standard error of their difference, if the models were equally good
    spread: float  # the standard error of either mean

    @property
    def gain(self) -> float:
        """How far the second model is ahead."""
        return self.second - self.first

    def is_ahead(self, errors: float = 1) -> bool:
        """Whether the second model leads by more than so many standard errors. One picture is exactly one."""
        return self.gain > errors * self.error + 1e-9


def compare(pairs: Pairs, measure: Callable[[Outcome], float] = attrgetter("is_right")) -> Means:
    """The error is that of a permutation test, which swaps the two models' answers for whole groups."""
    groups = np.unique([second.group for _, second in pairs], return_inverse=True)[1]
    weights = (unscaled := group_weights(groups)) / unscaled.sum()
    first, second = np.array([(measure(first), measure(second)) for first, second in pairs], float).T * weights
    errors = (np.linalg.norm(np.bincount(groups, part)) for part in (second - first, first - weights * first.sum()))
    return Means(*map(float, (first.sum(), second.sum(), *errors)))


def in_common(first: Outcomes, second: Outcomes) -> Pairs:
    """The pairs of answers for the pictures that both models have one for."""
    by_hash = {each.hash: each for each in first}
    return [(by_hash[each.hash], each) for each in second if each.hash in by_hash]
