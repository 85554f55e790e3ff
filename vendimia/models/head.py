"""From a backbone's features to scores. Written once for NumPy and PyTorch, which is passed as `xp`.

Every model has a Gaussian kernel ridge regression on its training pictures, with Nyström landmarks (`centres`).
Its scores fall toward zero away from them, which tells an unfamiliar picture. A model with dense layers
classifies by those; one without classifies by the kernel's scores.

A few-shot model adds the scores of its classes' names, and has one more column, for none of the classes.

Shapes: N pictures, F features, D embedding values, M landmarks, K classes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Array = Any
Tensors = Mapping[str, Array]
Answers = tuple[Array, Array, Array]  # logits (N, K), support (N,) and similarity (N,)
STRETCH, REACH, SMOOTH, PARTNER_WEIGHT = "kernel.stretch", "kernel.reach", "kernel.smooth", "partner.weight"
NAMES, NAME_BIAS, NAME_WEIGHT = "names.vectors", "names.bias", "names.weight"
_HEAD_KEYS = ("dense", "kernel", "names")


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


def standardised(embeddings: Array, tensors: Tensors) -> Array:
    return unit((embeddings - tensors["kernel.mean"]) / tensors["kernel.scale"])


def gaussian(cosines: Array, width: Array, xp: Any = np) -> Array:
    return xp.exp(width * (2 * cosines - 2))


def name_scores(embeddings: Array, tensors: Tensors, xp: Any = np) -> Array:
    """Zero-shot probabilities, (N, K + 1)."""
    return softmax(unit(embeddings) @ tensors[NAMES] + tensors[NAME_BIAS], xp)


class Kernel:
    def __init__(self, tensors: Tensors, xp: Any = np) -> None:
        self.tensors, self.xp = tensors, xp
        self._standard_centres = standardised(tensors["kernel.centres"], tensors).T
        self._plain_centres = unit(tensors["kernel.centres"]).T

    def basis(self, embeddings: Array) -> Array:
        """The kernel between each embedding and each landmark, (N, M)."""
        cosines = standardised(embeddings, self.tensors) @ self._standard_centres
        return gaussian(cosines, self.tensors["kernel.width"], self.xp)

    def scores(self, basis: Array, similarity: Array) -> Array:
        """Out of the landmarks' reach, the fine detail of the fit only misleads, so a smoother fit answers there."""
        scores = basis @ self.tensors["kernel.weights"]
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
        self._tensors = {key: convert(value) for key, value in tensors.items() if key.startswith(_HEAD_KEYS)}
        self._kernel, self._xp = Kernel(self._tensors, xp), xp

    def __call__(self, features: Array, each: Callable[..., Iterable[Array]] = map) -> Answers:
        """Support is the kernel's best score, and similarity is that to the nearest landmark.

        `each` maps over the two passes over the landmarks, which are nearly all the work.
        """
        embeddings = embedding(features, self._tensors["kernel.centres"].shape[1])
        cosines, basis = each(lambda part: part(embeddings), (self._kernel.cosines, self._kernel.basis))
        logits = scores = self._kernel.scores(basis, similarity := self._kernel.similarity(cosines))
        if NAMES in self._tensors:
            logits = scores + self._tensors[NAME_WEIGHT] * name_scores(embeddings, self._tensors, self._xp)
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


def against_none(scores: Array, xp: Any = np) -> tuple[Array, Array]:
    """From a few-shot model's scores (N, K + 1), its logits (N, K) and its support: the best one's lead over none."""
    return scores[:, :-1], xp.amax(scores[:, :-1], 1) - scores[:, -1]


def joined(networks: Sequence[Answers], tensors: Tensors, xp: Any = np) -> Answers:
    """A model's answers, from those of its own network and of its partner, if it has one."""
    answers = blend(networks[0], networks[1][0], tensors, xp) if len(networks) > 1 else networks[0]
    return (*against_none(answers[0], xp), answers[2]) if NAMES in tensors else answers
