"""Predict with a bundle."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from threadpoolctl import ThreadpoolController

from vendimia import machine, storage
from vendimia.config.schema import MEMBERS
from vendimia.images.decode import MAX_BYTES, TOO_LARGE, Unreadable, decode, normalise
from vendimia.images.preprocess import Pixels
from vendimia.models.bundle import Bundle
from vendimia.models.engine import engine_for
from vendimia.models.head import Answers, Head, joined, softmax
from vendimia.models.spec import BackboneSpec
from vendimia.parallel import chunks, ordered_map

Picture = str | os.PathLike[str] | bytes | Image.Image
# Gives a model's features, or a member's, for each of these pictures.
type FeatureSource[Item] = Callable[[Classifier, Sequence[Item]], Iterable[NDArray[Any]]]
Seen = tuple[Pixels, NDArray | None]  # the square that all networks take and, on the CPU, the first one's features
Looked = Seen | Unreadable
CHUNK = 64
OK, UNSURE, UNREADABLE = "ok", "unsure", "unreadable"
UNFAMILIAR = ("unlike the training pictures of any class", "may be none of the classes")  # the second if few-shot
# BLAS has one thread limit for the whole process. Two threads that lowered it together would each take the other's
# value for the one to put back.
_limiting_blas = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Prediction:
    label: str  # the best guess, even when unsure; empty only when unreadable
    confidence: float
    status: str
    reason: str = ""  # why it is not ok
    probabilities: dict[str, float]


class Classifier:
    def __init__(
        self,
        folder: str | os.PathLike[str] | Bundle,
        cache: Path | None = None,
        version: str | None = None,
        *,
        gpu: bool = False,
        lazy: bool = False,
    ) -> None:
        """Load a bundle: whole, unless `lazy` leaves its networks until a picture needs them.

        Only one of format 1 needs a `cache`, for its graphs.
        """
        if gpu:
            machine.require_gpu()
        self.bundle = (folder if isinstance(folder, Bundle) else Bundle.at(Path(folder))).migrated(cache)
        self.version = version  # in the registry; a bare folder has none
        self.engine = engine_for(self.bundle.card.backbone, self.bundle.read, self.bundle.tuned, gpu=gpu)
        if not lazy:
            self.engine.load()
        self._head, self.gpu = Head(self.bundle.tensors), gpu
        self._blas = ThreadpoolController().select(user_api="blas")
        members = map(self.bundle.member, MEMBERS)
        self.screen, self.partner = (Classifier(each, gpu=gpu, lazy=lazy) if each else None for each in members)

    @property
    def classes(self) -> list[str]:
        return self.bundle.card.classes

    @property
    def networks(self) -> list["Classifier"]:
        """This one and its partner, which answer together."""
        return [self, self.partner] if self.partner else [self]

    def predict(self, pictures: Picture | Iterable[Picture]) -> list[Prediction]:
        """One prediction for each path, file content or PIL image, in order."""
        single = isinstance(pictures, str | os.PathLike | bytes | Image.Image)
        return list(self.stream([pictures] if single else pictures))  # type: ignore[list-item,arg-type]

    def stream(self, pictures: Iterable[Picture | Unreadable], threads: int | None = None) -> Iterator[Prediction]:
        """Like `predict`, with only a few pictures in memory at a time."""
        # A PIL image may still be reading from its file, which is not safe to do from several threads.
        spec = self.engine.spec
        opened = (_loaded(picture, spec) if isinstance(picture, Image.Image) else picture for picture in pictures)
        for chunk in chunks(ordered_map(self.look, opened, threads), CHUNK):
            yield from self.answer(chunk, threads)

    def look(self, picture: Picture | Unreadable) -> Looked:
        """The first half of `stream`, for one picture and on any thread."""
        content = content_of(os.fspath(picture)) if isinstance(picture, str | os.PathLike) else picture
        if isinstance(content, Unreadable):
            return content
        engine = (self.screen or self).engine
        spec = engine.spec
        try:
            image = content if isinstance(content, Image.Image) else decode(content, spec.bound, spec.rendering)
        except Unreadable as reason:
            return Unreadable(str(reason))  # without the traceback, which holds the file's bytes
        return (pixels := spec.pixels(image)), None if self.gpu else engine.run(pixels)

    def answer(self, looked: Sequence[Looked], threads: int | None = None) -> list[Prediction]:
        """The second half."""
        return self.decide(looked, partial(self.features, threads=threads))

    def features(self, network: "Classifier", seen: Sequence[Seen], threads: int | None = None) -> Iterable[Any]:
        """Those of one of this model's networks, for what `look` gave."""
        if network is (self.screen or self) and not self.gpu:
            return [found for _, found in seen]
        return network.engine.run_all([pixels for pixels, _ in seen], threads)

    def scores[Item](self, pictures: Sequence[Item], features: FeatureSource[Item]) -> tuple[NDArray, NDArray, NDArray]:
        """Probabilities (N, K), support (N,) and similarity (N,). Both are infinite where the screen answered."""
        if not self.screen:
            return self._unscreened(pictures, features)
        probabilities, *measures = self.screen.scores(pictures, features)
        passed = np.flatnonzero(self.screen.bundle.card.thresholds.doubts(probabilities.max(1), *measures))
        support, similarity = np.full((2, len(pictures)), np.inf)
        if rest := [pictures[row] for row in passed.tolist()]:
            probabilities[passed], support[passed], similarity[passed] = self._unscreened(rest, features)
        return probabilities, support, similarity

    def _unscreened[Item](self, pictures: Sequence[Item], features: FeatureSource[Item]) -> Answers:
        answers = joined([each._answers(features(each, pictures)) for each in self.networks], self.bundle.tensors)
        return softmax(answers[0] / self.bundle.card.temperature), *answers[1:]

    def _answers(self, features: Iterable[NDArray]) -> Answers:
        parts = []
        for chunk in chunks(features, CHUNK):
            with _limiting_blas, self._blas.limit(limits=1):  # idle BLAS threads spin, on the backbone's cores
                parts.append(self._head(np.array(chunk, np.float64), ordered_map))
        logits, support, similarity = map(np.concatenate, zip(*parts, strict=True))
        return logits, support, similarity

    def decide[Item](self, pictures: Sequence[Item | Unreadable], features: FeatureSource[Item]) -> list[Prediction]:
        readable = iter(self._predictions([each for each in pictures if not isinstance(each, Unreadable)], features))
        return [_unreadable(each) if isinstance(each, Unreadable) else next(readable) for each in pictures]

    def _predictions[Item](self, pictures: Sequence[Item], features: FeatureSource[Item]) -> list[Prediction]:
        if not pictures:
            return []
        card, predictions = self.bundle.card, []
        strange = UNFAMILIAR[self.bundle.is_few_shot]
        for row, support, similarity in zip(*self.scores(pictures, features), strict=True):
            unfamiliar = card.thresholds.doubts(1.0, support, similarity)
            unsure = card.thresholds.doubts(row.max(), support, similarity)
            reason = strange if unfamiliar else "hesitates between classes"
            predictions.append(
                Prediction(
                    label=card.classes[row.argmax()],
                    confidence=float(row.max()),
                    status=UNSURE if unsure else OK,
                    reason=reason if unsure else "",
                    probabilities=dict(zip(card.classes, row.tolist(), strict=True)),
                )
            )
        return predictions


def _unreadable(reason: Unreadable) -> Prediction:
    return Prediction(label="", confidence=0, status=UNREADABLE, reason=str(reason), probabilities={})


def _loaded(image: Image.Image, spec: BackboneSpec) -> Image.Image | Unreadable:
    try:
        return normalise(image, spec.bound, spec.rendering)
    except Unreadable as reason:
        return reason
    except OSError as error:
        return Unreadable(f"damaged or truncated ({error})")


def content_of(location: str) -> bytes | Unreadable:
    size = 0 if storage.is_url(location) else storage.describe(location, "").size
    if not 0 <= size <= MAX_BYTES:
        return Unreadable("no such file" if size < 0 else TOO_LARGE)
    try:
        return storage.read(location, MAX_BYTES + 1)
    except OSError as error:
        return Unreadable((error.strerror or str(error)).lower())
