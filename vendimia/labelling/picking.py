"""Which pictures to ask about, and in what order. Pure functions."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from vendimia.training.regression import Points, Regression

CANDIDATES = 1024  # the most doubtful pictures, among which the varied ones are sought
SOFTNESS = 0.4  # a margin of this share of the median one divides a picture's weight by e
WARM_UP = 20  # labels, before which the prior's doubts count for less than covering the heap
DRAW_EVERY, SUSPECT_EVERY = 5, 10  # of the places in the queue


def margins(scores: NDArray) -> NDArray:
    """By how much each picture's best score beats its second, (N,)."""
    second, best = np.partition(scores, -2, axis=1)[:, -2:].T
    return np.asarray(best - second)


def by_worth(pictures: Points, scores: NDArray, fit: Regression) -> Iterator[int]:
    """The rows, each the one whose label would most reduce the variance at the doubtful pictures (Cohn et al., 1996).

    A picture that is chosen counts as labelled for the next, which keeps its look-alikes away.
    """
    if not len(pictures):
        return
    gaps = margins(scores)
    doubt = np.exp(-gaps / (SOFTNESS * np.median(gaps) + 1e-6) * min(1, len(fit.points) / WARM_UP)).astype(np.float32)
    rows, rest = np.split(np.argsort(-doubt, kind="stable"), [CANDIDATES])
    covariance, is_open = fit.covariance(pictures[rows]).astype(np.float32), np.ones(len(rows), bool)
    for _ in rows:
        gains = doubt[rows] @ covariance**2 / (np.diag(covariance) + fit.ridge)
        is_open[best := np.argmax(np.where(is_open, gains, -1))] = False
        yield int(rows[best])
        covariance -= np.outer(covariance[best], covariance[best] / (covariance[best, best] + fit.ridge))
    yield from rest.tolist()


def mixed[Item](chosen: Iterator[Item], drawn: Iterator[Item], suspected: Iterator[Item], start: int) -> Iterator[Item]:
    """Any part of the queue has its share of each kind. `start` counts the labels so far, so short queues do too."""
    place = start
    while True:
        sources: Sequence[Iterator[Item]] = (chosen, drawn, suspected)
        if place % DRAW_EVERY == DRAW_EVERY // 2:
            sources = (drawn, chosen, suspected)
        elif place % SUSPECT_EVERY == SUSPECT_EVERY - 1:
            sources = (suspected, chosen, drawn)
        if (item := next((each for source in sources for each in source), None)) is None:
            return
        yield item
        place += 1
