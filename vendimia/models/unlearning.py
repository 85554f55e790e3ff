"""Refit a kernel head without some pictures, so that it answers nearly as before and no longer encodes their vectors.

To drop a centre is not enough. The head's mean is a sum over the training vectors, and its weights solve equations
in them, so either gives a missing vector back to whoever has the others. So both are made anew from the remaining
centres alone. All that passes from the old head to the new is its score on each of those, rounded coarsely.

Shapes: M centres, of which R remain; D embedding values; K classes.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from vendimia.models.centres import Centres
from vendimia.models.head import CENTRES, SMOOTH_RIDGE, Head, Kernel, scale_of
from vendimia.models.stand_ins import FORGOTTEN, NOBODY

WEIGHTS, SMOOTH, STRETCH, MEAN, SCALE = (f"kernel.{key}" for key in ("weights", "smooth", "stretch", "mean", "scale"))
PER_CENTRE = (WEIGHTS, SMOOTH, STRETCH)  # the tensors with a row for each centre
SCORE_STEP = 1 / 16  # scores lie between about 0 and 1, and one picture moves most of them by far less than this
RIDGE = 1e-3  # keeps near-copies among the centres from amplifying the rounding
PROXIES = 8


def unlearnt(head: Mapping[str, NDArray], centres: Centres, hashes: NDArray[np.uint64]) -> dict[str, NDArray]:
    """The head's tensors without these pictures, and without any whose vectors `centres` already lacks.

    The tensors keep their shapes: a centre that is gone has rows of zeros.
    """
    gone = np.unique(np.concatenate([hashes, centres.forgotten, head.get(FORGOTTEN, NOBODY)]))
    remains = ~np.isin(centres.hashes, gone)
    keys = [key for key in (WEIGHTS, SMOOTH) if key in head]
    new = {key: np.zeros_like(head[key]) for key in (*keys, MEAN, SCALE)}
    if STRETCH in head:
        new[STRETCH] = head[STRETCH] * remains
    if remains.any():
        vectors = centres.values[remains].astype(np.float32)
        new |= {MEAN: vectors.mean(0), SCALE: scale_of(vectors.std(0), int(head.get("kernel.pooled", 0)))}
        old, refitted = Head.read({**head, CENTRES: centres.values}), Head.read({**head, **new, CENTRES: vectors})
        scores = np.round(_scores(old.kernel, centres, remains, old.weights) / SCORE_STEP) * SCORE_STEP
        fits = {WEIGHTS: (refitted.kernel, RIDGE), SMOOTH: (refitted.pooled_kernel, SMOOTH_RIDGE)}
        for key in keys:
            kernel, ridge = fits[key]
            new[key][remains] = np.linalg.solve(kernel.basis() + ridge * np.eye(len(vectors)), scores)
    return {**head, **new, FORGOTTEN: gone, "trained": head["trained"][~np.isin(head["trained"], gone)]}


def _scores(kernel: Kernel, centres: Centres, remains: NDArray[np.bool_], weights: NDArray) -> NDArray:
    """What the old head answers on the remaining centres, (R, K).

    Another clone may have erased a vector that this head still uses. The centres where its term is most missed,
    which are its neighbours, then share its weight.
    """
    basis, is_erased = kernel.basis()[remains], np.isin(centres.hashes, centres.forgotten)
    scores = basis[:, ~is_erased] @ weights[~is_erased]
    proxies = np.argsort(scores @ weights[is_erased].T, axis=0)[:PROXIES]
    return np.asarray(scores + basis[:, np.flatnonzero(remains)[proxies]].mean(1) @ weights[is_erased])
