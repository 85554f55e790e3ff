"""How alike two pictures are as subjects, and how often strangers are as alike."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vendimia.spilling import DiskArray, Rows, in_parts

_SAMPLE = 1024
_CHUNK = 2048
_STRANGERS = 512  # every pair of them is compared


def whitened(features: Rows, sample: Sequence[int], scratch: Path | None = None) -> DiskArray:
    """Unit vectors for (N, D) features, with what many pictures have in common muted, and what marks one subject left.

    `sample` holds rows in a random order. Only its strongest quarter of components is levelled: the weakest are noise.
    """
    rows = np.asarray(features[list(sample[:_SAMPLE])], np.float32)
    mean, spread = rows.mean(axis=0), rows.std(axis=0)
    spread += 0.1 * spread.mean() + 1e-6
    rows = (rows - mean) / spread
    variances, mixtures = np.linalg.eigh(rows @ rows.T)
    variances, mixtures = variances[1:], mixtures[:, 1:]  # centring leaves nothing in the first
    variances = variances.clip(1e-4 * variances[-1] + 1e-6)
    floor = variances[-1 - len(rows) // 4]
    projection = rows.T @ mixtures / np.sqrt(variances * (variances + floor)) / spread[:, None]
    parts = ((part - mean) @ projection for part in in_parts(features, _CHUNK))
    return DiskArray(scratch, (part / (np.linalg.norm(part, axis=1, keepdims=True) + 1e-12) for part in parts))


def cosines_of(vectors: DiskArray, pairs: NDArray) -> NDArray:
    """For pairs of rows, shape (P, 2). Neighbouring pairs often share a row, which is then read once."""

    def of(part: NDArray) -> NDArray:
        rows, places = np.unique(part, return_inverse=True)
        values, places = np.asarray(vectors[rows]), places.reshape(-1, 2)
        return np.einsum("ij,ij->i", values[places[:, 0]], values[places[:, 1]])

    return np.concatenate(list(map(of, in_parts(pairs))))


def baseline(vectors: DiskArray, classes: Iterable[Sequence[int]], related: NDArray) -> NDArray:
    """The sorted cosines between rows of one class, but for the `related` pairs, shape (P, 2).

    Each class's rows are in ascending order, which must be a random one.
    """
    samples = [np.array(rows[:: 1 + len(rows) // _STRANGERS]) for rows in classes]
    related, cosines = related[np.isin(related, np.concatenate(samples)).all(axis=1)], []
    for rows in samples:
        first, second = np.searchsorted(rows, related[np.isin(related, rows).all(axis=1)]).T
        strange, chosen = np.ones((len(rows), len(rows)), bool), np.asarray(vectors[rows])
        strange[first, second] = strange[second, first] = False
        cosines.append((chosen @ chosen.T)[np.triu(strange, 1)])
    return np.sort(np.concatenate(cosines))


def chances(cosines: NDArray, baseline: NDArray) -> NDArray:
    """The share of the baseline that reaches each cosine: an empirical p-value, so never 0."""
    return 1 - baseline.searchsorted(cosines - 1e-5) / (len(baseline) + 1)
