"""From a backbone's features to scores. Written once for NumPy and PyTorch, which is passed as `xp`.

Every head has a Gaussian kernel ridge regression on its training pictures, some of which are its centres. Its scores
fall toward zero away from them, which tells an unfamiliar picture. The classes' names may add their zero-shot
probabilities to the scores, as a prior. A head with dense layers classifies by those, and one without by the scores.

Shapes: N pictures, F features, D embedding values, M centres, K classes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

Array = Any
# The tensors' names in a bundle, in the order of the fields that they fill.
CENTRES, NAMES = "kernel.centres", "names.vectors"
_KERNEL = (CENTRES, "kernel.mean", "kernel.scale", "kernel.width")
_NAMES = (NAMES, "names.bias", "names.weight", "names.margin")
_OWN = {name: f"kernel.{name}" for name in ("weights", "gains", "pooled", "stretch", "smooth", "reach")}
_OWN["partner"] = "partner.weight"
SMOOTH_RIDGE = 3  # the best on validation pictures that were given other backgrounds, framing and light


def embedding(features: Array, length: int) -> Array:
    """Features (N, F) as embeddings (N, D), averaged in equal runs if F is more than `length`."""
    total = int(features.shape[1])
    run = next(n for n in range(1, total + 1) if total % n == 0 and total // n <= length)
    return features.reshape(-1, total // run, run).mean(2) if run > 1 else features


def unit(vectors: Array) -> Array:
    return vectors / ((vectors * vectors).sum(1)[:, None] + 1e-12) ** 0.5


def scale_of(spread: np.ndarray, pooled: int | None = None) -> np.ndarray:
    """What to divide values of these standard deviations by, (D,). A floor keeps a constant one from swamping the rest.

    The `pooled` leading ones, which are the backbone's own output, then weigh as much as all the others together.
    """
    scale, pooled = spread + 0.01 * spread.mean() + 1e-8, pooled or len(spread)
    scale[pooled:] *= np.sqrt(len(spread) / pooled - 1)
    return scale.astype(np.float32)


def softmax(logits: Array, xp: Any = np) -> Array:
    weights = xp.exp(logits - xp.amax(logits, 1)[:, None])
    return weights / weights.sum(1)[:, None]


class Outputs(NamedTuple):
    logits: Array  # (N, K)
    support: Array  # the regression's best score, (N,)
    similarity: Array  # the cosine to the nearest centre, (N,)


@dataclass(frozen=True)
class Kernel:
    """A Gaussian kernel on the directions of standardised embeddings, around some centres."""

    centres: Array  # (M, D)
    mean: Array  # (D,)
    scale: Array  # (D,)
    width: Array

    def leading(self, count: int) -> "Kernel":
        """The same on the first so many values of each embedding."""
        if count == len(self.mean):
            return self
        return Kernel(self.centres[:, :count], self.mean[:count], self.scale[:count], self.width)

    def directions(self, embeddings: Array) -> Array:
        return unit((embeddings[:, : len(self.mean)] - self.mean) / self.scale)

    @cached_property
    def _directions(self) -> Array:
        return self.directions(self.centres)

    @cached_property
    def _plain_directions(self) -> Array:
        return unit(self.centres)

    def basis(self, embeddings: Array = None, xp: Any = np) -> Array:
        """The kernel between each embedding and each centre, (N, M); without embeddings, between the centres."""
        directions = self._directions if embeddings is None else self.directions(embeddings)
        return xp.exp(self.width * (2 * (directions @ self._directions.T) - 2))

    def cosines(self, embeddings: Array) -> Array:
        """To each centre, (N, M). They are not standardised, which would hide how far all the centres are."""
        return unit(embeddings[:, : len(self.mean)]) @ self._plain_directions.T


@dataclass(frozen=True)
class Names:
    """The classes' names as a zero-shot classifier on the first P values of an embedding."""

    vectors: Array  # (P, K)
    bias: Array  # (K,)
    weight: Array = 1.0  # of its probabilities in the head's scores
    margin: Array = 0.0  # by how much a name must beat `none of these`, in that column of (K,)

    def probabilities(self, embeddings: Array, xp: Any = np) -> Array:
        """Each class's, (N, K). Within the margin, neither a name nor `none of these` gets much."""
        logits = unit(embeddings[:, : len(self.vectors)]) @ self.vectors + self.bias
        return xp.minimum(softmax(logits, xp), softmax(logits + self.margin, xp))


@dataclass(frozen=True)
class Dense:
    """Dense layers, with a ReLU between each two."""

    layers: Sequence[tuple[Array, Array]]  # each one's weight (outputs, inputs) and bias

    def logits(self, values: Array) -> Array:
        for number, (weight, bias) in enumerate(self.layers):
            values = (values * (values > 0) if number else values) @ weight.T + bias
        return values


@dataclass(frozen=True, kw_only=True)
class Head:
    kernel: Kernel
    weights: Array  # (M, K)
    gains: Array = 1.0  # on the scores, which lift those of rare classes, (K,)
    pooled: Array = None  # how many values lead each embedding as the backbone's own output; by default, all
    stretch: Array = None  # how many times sparser than usual the centres lie around each, (M,)
    smooth: Array = None  # the weights of a smoother fit, (M, K), which answers below the similarity `reach`
    reach: Array = -1.0
    names: Names | None = None
    dense: Dense | None = None
    partner: Array = None  # the share of a second network's head in the scores

    @classmethod
    def read(cls, tensors: Mapping[str, np.ndarray], xp: Any = np) -> Self:
        """From a bundle's tensors, in double precision for NumPy and in single for PyTorch."""

        def get(key: str) -> Array:
            return tensors[key].astype(np.float64) if xp is np else xp.tensor(tensors[key]).float()

        pooled = {"pooled": int(tensors[key])} if (key := _OWN["pooled"]) in tensors else {}
        depth = sum(key.startswith("dense.") for key in tensors) // 2
        return cls(
            kernel=Kernel(*map(get, _KERNEL)),
            names=Names(*(get(key) for key in _NAMES if key in tensors)) if NAMES in tensors else None,
            dense=Dense([(get(f"dense.{n}.weight"), get(f"dense.{n}.bias")) for n in range(depth)]) if depth else None,
            **{name: get(key) for name, key in _OWN.items() if key in tensors} | pooled,
        )

    def tensors(self) -> dict[str, np.ndarray]:
        """What `read` takes."""
        tensors = dict(zip(_KERNEL, vars(self.kernel).values(), strict=False))
        tensors |= zip(_NAMES, vars(self.names).values(), strict=True) if self.names else ()
        for number, (weight, bias) in enumerate(self.dense.layers if self.dense else ()):
            tensors |= {f"dense.{number}.weight": weight, f"dense.{number}.bias": bias}
        tensors |= {key: getattr(self, name) for name, key in _OWN.items()}
        return {key: np.asarray(value) for key, value in tensors.items() if value is not None}

    @cached_property
    def pooled_kernel(self) -> Kernel:
        """That of the similarity and of the smoother fit: earlier layers change too much with light and background."""
        return self.kernel.leading(int(self.pooled or len(self.kernel.mean)))

    def __call__(self, features: Array, each: Callable[..., Iterable[Array]] = map, xp: Any = np) -> Outputs:
        """`each` maps over the two passes over the centres, which are nearly all the work."""
        embeddings = embedding(features, self.kernel.centres.shape[1])
        passes = (lambda: self.pooled_kernel.cosines(embeddings), lambda: self.kernel.basis(embeddings, xp))
        cosines, basis = each(lambda work: work(), passes)
        scores, similarity = basis @ self.weights, self.similarity(cosines, xp)
        if self.smooth is not None:  # far from the centres, the fine detail of the fit only misleads
            basis = basis if self.pooled_kernel is self.kernel else self.pooled_kernel.basis(embeddings, xp)
            scores = xp.where(similarity[:, None] < self.reach, basis @ self.smooth, scores)
        if self.names:
            scores = scores + self.names.weight * self.names.probabilities(embeddings, xp)
        logits = scores = scores * self.gains
        if self.dense:  # a solved head saw only the embeddings; a trained one, all the features
            is_solved = self.dense.layers[0][0].shape[1] == embeddings.shape[1]
            logits = self.dense.logits(embeddings if is_solved else features)
        return Outputs(logits, xp.amax(scores, 1), similarity)

    def similarity(self, cosines: Array, xp: Any = np) -> Array:
        """The best of each row of cosines (N, M). Distances count for less where the centres lie far apart."""
        return xp.amax(cosines if self.stretch is None else 1 - (1 - cosines) / self.stretch, 1)

    def blend(self, outputs: Sequence[Outputs], xp: Any = np) -> Outputs:
        """From this head's outputs and then its partner's, if it has one. A partner has no say out of reach."""
        own, *others = outputs
        if not others:
            return own
        mean = own.logits + float(self.partner) * (others[0].logits - own.logits)
        scores = xp.where(own.similarity[:, None] < float(self.reach), own.logits, mean)
        return Outputs(scores, xp.amax(scores, 1), own.similarity)
