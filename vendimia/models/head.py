"""From a backbone's features to scores. Written once for NumPy and PyTorch, which is passed as `xp`.

Every model has a Gaussian kernel ridge regression on its training pictures, with Nyström landmarks (`centres`).
Its scores fall toward zero away from them, which tells an unfamiliar picture. A model with dense layers
classifies by those; one without classifies by the kernel's scores.

Shapes: N pictures, F features, D embedding values, M landmarks, K classes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

Array = Any
Tensors = Mapping[str, Array]
Answers = tuple[Array, Array, Array]  # logits (N, K), support (N,) and similarity (N,)
STRETCH, REACH, SMOOTH, PARTNER_WEIGHT = "kernel.stretch", "kernel.reach", "kernel.smooth", "partner.weight"


def embedding(features: Array, length: int) -> Array:
    """Features (N, F) as embeddings (N, D), averaged in equal runs if F is more than `length`."""
    total = int(features.shape[1])
    run = next(n for n in range(1, total + 1) if total % n == 0 and total // n <= length)
    return features.reshape(-1, total // run, run).mean(2) if run > 1 else features


def unit(vectors: Array) -> Array:
    return vectors / ((vectors * vectors).sum(1)[:, None] + 1e-12) ** 0.5


def dense_logits(tensors: Tensors, features: Array) -> Array:
    values, layer = features, 0
    while f"dense.{layer}.weight" in tensors:
        values = values * (values > 0) if layer else values
        values = values @ tensors[f"dense.{layer}.weight"].T + tensors[f"dense.{layer}.bias"]
        layer += 1
    return values


def softmax(logits: Array, xp: Any = np) -> Array:
    weights = xp.exp(logits - xp.amax(logits, 1)[:, None])
    return weights / weights.sum(1)[:, None]


class Kernel:
    def __init__(self, tensors: Tensors, xp: Any = np) -> None:
        self.tensors, self.xp = tensors, xp
        self._standard_centres = self._standard(tensors["kernel.centres"]).T
        self._plain_centres = unit(tensors["kernel.centres"]).T

    def _standard(self, embeddings: Array) -> Array:
        return unit((embeddings - self.tensors["kernel.mean"]) / self.tensors["kernel.scale"])

    def basis(self, embeddings: Array) -> Array:
        """The kernel between each embedding and each landmark, (N, M)."""
        return self.xp.exp(self.tensors["kernel.width"] * (2 * self._standard(embeddings) @ self._standard_centres - 2))

    def scores(self, embeddings: Array, similarity: Array) -> Array:
        """Out of the landmarks' reach, the fine detail of the fit only misleads, so a smoother fit answers there."""
        scores = (basis := self.basis(embeddings)) @ self.tensors["kernel.weights"]
        if SMOOTH not in self.tensors:
            return scores
        return self.xp.where(similarity[:, None] < self.tensors[REACH], basis @ self.tensors[SMOOTH], scores)

    def cosines(self, embeddings: Array) -> Array:
        """To each landmark, (N, M)."""
        return unit(embeddings) @ self._plain_centres

    def similarity(self, cosines: Array) -> Array:
        """The best of each row of `cosines`, (N,). Distances count for less where the landmarks lie far apart."""
        if STRETCH in self.tensors:
            cosines = 1 - (1 - cosines) / self.tensors[STRETCH]
        return self.xp.amax(cosines, 1)


class Head:
    def __init__(self, tensors: Tensors, xp: Any = np) -> None:
        convert = (lambda value: value.astype(np.float64)) if xp is np else (lambda value: xp.tensor(value).float())
        self._tensors = {key: convert(value) for key, value in tensors.items() if key.startswith(("dense", "kernel"))}
        self._kernel, self._xp = Kernel(self._tensors, xp), xp

    def __call__(self, features: Array) -> Answers:
        """Support is the kernel's best score, and similarity is that to the nearest landmark."""
        embeddings = embedding(features, self._tensors["kernel.centres"].shape[1])
        similarity = self._kernel.similarity(self._kernel.cosines(embeddings))
        logits = scores = self._kernel.scores(embeddings, similarity)
        if (first := self._tensors.get("dense.0.weight")) is not None:
            # A solved head saw only the embeddings; a trained one, all the features.
            logits = dense_logits(self._tensors, embeddings if first.shape[1] == embeddings.shape[1] else features)
        return logits, self._xp.amax(scores, 1), similarity


def blend(own: Answers, partner_scores: Array, tensors: Tensors, xp: Any = np) -> Answers:
    """The weighted mean of two kernel heads' scores, within the reach of the pictures that the weight was chosen on."""
    scores, _, similarity = own
    mean = scores + float(tensors[PARTNER_WEIGHT]) * (partner_scores - scores)
    scores = xp.where(similarity[:, None] < float(tensors[REACH]), scores, mean)
    return scores, xp.amax(scores, 1), similarity
