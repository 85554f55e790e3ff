"""Refit a kernel head without some pictures, so that it answers nearly as before and no longer encodes their vectors.

To drop a landmark is not enough. The head's mean is a sum over the training vectors, and its weights solve equations
in them, so either gives a missing vector back to whoever has the others. So both are made anew from the remaining
landmarks alone. All that passes from the old head to the new is its score on each of those, rounded coarsely.

Shapes: M landmarks, of which R remain; D embedding values; K classes.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from vendimia.models.centres import Centres
from vendimia.models.head import SMOOTH, STRETCH, Kernel
from vendimia.models.stand_ins import FORGOTTEN, NOBODY

WEIGHTS = "kernel.weights"
PER_LANDMARK = (WEIGHTS, SMOOTH, STRETCH)  # the tensors with a row for each landmark
SCORE_STEP = 1 / 16  # scores lie between about 0 and 1, and one picture moves most of them by far less than this
RIDGE = 1e-3  # keeps near-copies among the landmarks from amplifying the rounding
PROXIES = 8


def unlearnt(head: Mapping[str, NDArray], centres: Centres, hashes: NDArray[np.uint64]) -> dict[str, NDArray]:
    """The head's tensors without these pictures, and without any whose vectors `centres` already lacks.

    The tensors keep their shapes: a landmark that is gone has rows of zeros.
    """
    gone = np.unique(np.concatenate([hashes, centres.forgotten, head.get(FORGOTTEN, NOBODY)]))
    remains = ~np.isin(centres.hashes, gone)
    keys = [key for key in (WEIGHTS, SMOOTH) if key in head]
    new = {key: np.zeros_like(head[key]) for key in (*keys, "kernel.mean", "kernel.scale")}
    if STRETCH in head:
        new[STRETCH] = head[STRETCH] * remains
    if remains.any():
        vectors = centres.values[remains].astype(np.float32)
        scores = _scores(head, centres, remains, np.hstack([head[key] for key in keys]))
        spread = vectors.std(0)
        new |= {"kernel.mean": vectors.mean(0), "kernel.scale": spread + 0.01 * spread.mean() + np.float32(1e-8)}
        system = _kernel({**head, **new}, vectors).basis(vectors).astype(np.float64)
        system[np.diag_indices(len(system))] += RIDGE
        weights = np.linalg.solve(system, np.round(scores / SCORE_STEP) * SCORE_STEP)
        for key, part in zip(keys, np.split(weights, len(keys), axis=1), strict=True):
            new[key][remains] = part
    return {**head, **new, FORGOTTEN: gone, "trained": head["trained"][~np.isin(head["trained"], gone)]}


def _scores(head: Mapping[str, NDArray], centres: Centres, remains: NDArray[np.bool_], weights: NDArray) -> NDArray:
    """What the old head answers on the remaining landmarks, (R, columns of `weights`).

    Another clone may have erased a vector that this head still uses. The landmarks where its term is most missed,
    which are its neighbours, then share its weight.
    """
    values, is_erased = centres.values.astype(np.float32), np.isin(centres.hashes, centres.forgotten)
    basis = _kernel(head, values).basis(values[remains])
    scores = basis[:, ~is_erased] @ weights[~is_erased]
    proxies = np.argsort(scores @ weights[is_erased].T, axis=0)[:PROXIES]
    return np.asarray(scores + basis[:, np.flatnonzero(remains)[proxies]].mean(1) @ weights[is_erased])


def _kernel(head: Mapping[str, NDArray], vectors: NDArray) -> Kernel:
    constants = {key: head[key].astype(np.float32) for key in ("kernel.mean", "kernel.scale", "kernel.width")}
    return Kernel(constants | {"kernel.centres": vectors})
