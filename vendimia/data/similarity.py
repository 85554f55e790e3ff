"""How alike two pictures are as subjects, and how often strangers are as alike."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

_SAMPLE = 1024
_CHUNK = 2048
_STRANGERS = 512  # every pair of them is compared


def whitened(features: NDArray, sample: Sequence[int]) -> NDArray[np.float32]:
    """Unit vectors for (N, D) features, with what many pictures have in common muted, and what marks one subject left.

    `sample` holds rows in a random order. Only its strongest quarter of components is levelled: the weakest are noise.
    """
    rows = features[list(sample[:_SAMPLE])].astype(np.float32)
    mean, spread = rows.mean(axis=0), rows.std(axis=0)
    spread += 0.1 * spread.mean() + 1e-6
    rows = (rows - mean) / spread
    variances, mixtures = np.linalg.eigh(rows @ rows.T)
    variances, mixtures = variances[1:], mixtures[:, 1:]  # centring leaves nothing in the first
    variances = variances.clip(1e-4 * variances[-1] + 1e-6)
    floor = variances[-1 - len(rows) // 4]
    projection = rows.T @ mixtures / np.sqrt(variances * (variances + floor)) / spread[:, None]
    vectors = np.empty((len(features), len(variances)), np.float32)
    for start in range(0, len(features), _CHUNK):
        part = (features[start : start + _CHUNK] - mean) @ projection
        vectors[start : start + _CHUNK] = part / (np.linalg.norm(part, axis=1, keepdims=True) + 1e-12)
    return vectors


def baseline(vectors: NDArray, classes: Iterable[Sequence[int]], related: Collection[tuple[int, int]]) -> NDArray:
    """The sorted cosines between rows of one class, but for related pairs. Each class's rows are in a random order."""
    cosines = [np.zeros(0, np.float32)]
    partners: dict[int, list[int]] = {}
    for first, second in related:
        partners.setdefault(first, []).append(second)
    for rows in classes:
        places = {row: place for place, row in enumerate(rows[:: 1 + len(rows) // _STRANGERS])}
        strange = np.ones((len(places), len(places)), bool)
        for row, place in places.items():
            strange[place, [places[other] for other in partners.get(row, ()) if other in places]] = False
        chosen = vectors[list(places)]
        cosines.append((chosen @ chosen.T)[np.triu(strange & strange.T, 1)])
    return np.sort(np.concatenate(cosines))


def chances(cosines: NDArray, baseline: NDArray) -> NDArray:
    """The share of the baseline that reaches each cosine: an empirical p-value, so never 0."""
    return 1 - baseline.searchsorted(cosines - 1e-5) / (len(baseline) + 1)
