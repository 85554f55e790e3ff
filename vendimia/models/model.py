"""Models, and models made of models: a network with its head, a blend of such networks, and a cascade of two blends.

Shapes: N pictures, K classes.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from vendimia.config.schema import PARTNER, SCREEN
from vendimia.models.bundle import Bundle, Thresholds
from vendimia.models.engine import engine_for
from vendimia.models.head import Array, Head, Outputs
from vendimia.parallel import chunks, ordered_map

CHUNK = 64
# BLAS has one thread limit for the whole process. Two threads that lowered it together would each take the other's
# value for the one to put back.
_limiting_blas = threading.Lock()


class Answers(NamedTuple):
    """A model's answers. Support and similarity are the broad network's, and NaN where that did not see the picture."""

    probabilities: Array  # (N, K)
    confidence: Array  # (N,)
    support: Array  # (N,)
    similarity: Array  # (N,)
    screened: Array = False  # whether a screen gave the answer, (N,)

    def fall_short(self, bars: Thresholds) -> Array:
        """Whether each answer is unsure under these bars, (N,)."""
        return bars.doubts(self.confidence, self.support, self.similarity)


class Network:
    """One backbone and its head."""

    def __init__(self, bundle: Bundle, *, gpu: bool = False) -> None:
        self.bundle, self.gpu, self.head = bundle, gpu, Head.read(bundle.tensors)
        self.engine = engine_for(bundle.card.backbone, bundle.read, bundle.tuned, gpu=gpu)
        self._blas = ThreadpoolController().select(user_api="blas")

    def outputs(self, features: Iterable[NDArray]) -> Outputs:
        """The head's outputs for these pictures' features."""
        parts = []
        for chunk in chunks(features, CHUNK):
            with _limiting_blas, self._blas.limit(limits=1):  # idle BLAS threads spin, on the backbone's cores
                parts.append(self.head(np.array(chunk, np.float64), ordered_map))
        return Outputs(*map(np.concatenate, zip(*parts, strict=True)))


# Gives a network's features for each of these pictures, in whatever form the caller holds them.
type FeatureSource[Item] = Callable[[Network, Sequence[Item]], Iterable[NDArray[Any]]]


@dataclass(frozen=True)
class Blend:
    """A network and its partner, if it has one, with the first one's calibration."""

    networks: Sequence[Network]

    def score[Item](self, pictures: Sequence[Item], features: FeatureSource[Item]) -> Answers:
        return self.answers([each.outputs(features(each, pictures)) for each in self.networks])

    def answers(self, outputs: Sequence[Outputs], xp: Any = np) -> Answers:
        """From each network's outputs, as arrays of `xp`."""
        bundle = self.networks[0].bundle
        logits, support, similarity = self.networks[0].head.blend(outputs, xp)
        if bundle.has_none_column:  # then the support is the best class's lead over it
            logits, support = logits[:, :-1], xp.amax(logits[:, :-1], 1) - logits[:, -1]
        probabilities = bundle.task.probabilities(logits / bundle.card.temperature, xp)
        return Answers(probabilities, bundle.task.confidence(probabilities, xp), support, similarity)


@dataclass(frozen=True)
class Cascade:
    """A small screen that answers what it is sure of, and a broad model for the rest."""

    screen: Blend
    broad: Blend

    @property
    def networks(self) -> Sequence[Network]:
        return [*self.screen.networks, *self.broad.networks]

    def score[Item](self, pictures: Sequence[Item], features: FeatureSource[Item]) -> Answers:
        def ask(rows: NDArray) -> Answers:
            return self.broad.score([pictures[row] for row in rows.tolist()], features)

        return cascade(self.screen.score(pictures, features), self.screen.networks[0].bundle.card.thresholds, ask)


def cascade(first: Answers, bars: Thresholds, ask: Callable[[NDArray], Answers], seen: Array = None) -> Answers:
    """The screen's answers where they meet its bars, and elsewhere the broad model's, which `ask` gives for rows.

    In training, the broad model has answers for just the pictures that it has `seen`, (N,), passed on or not.
    """
    passed = first.fall_short(bars)
    asked = passed if seen is None else seen
    probabilities, confidence, passed = first.probabilities.copy(), first.confidence.copy(), passed & asked
    support, similarity = np.full((2, len(passed)), np.nan)
    if asked.any():
        second, used = ask(np.flatnonzero(asked)), passed[asked]
        probabilities[passed], confidence[passed] = second.probabilities[used], second.confidence[used]
        support[asked], similarity[asked] = second.support, second.similarity
    return Answers(probabilities, confidence, support, similarity, ~passed)


Model = Blend | Cascade


def load_model(bundle: Bundle, *, gpu: bool = False) -> Model:
    """The first of its `networks` is the one that sees every picture."""
    blend = Blend([Network(each, gpu=gpu) for each in (bundle, bundle.member(PARTNER)) if each])
    screen = bundle.member(SCREEN)
    return Cascade(Blend([Network(screen, gpu=gpu)]), blend) if screen else blend
