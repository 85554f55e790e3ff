"""Predict with a bundle."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from vendimia import machine, storage
from vendimia.images.decode import MAX_BYTES, TOO_LARGE, Unreadable, decode, normalise
from vendimia.images.preprocess import Pixels
from vendimia.models.bundle import Bundle
from vendimia.models.model import CHUNK, FeatureSource, Network, load_model
from vendimia.models.spec import BackboneSpec
from vendimia.parallel import chunks, ordered_map

Picture = str | os.PathLike[str] | bytes | Image.Image
Seen = tuple[Pixels, NDArray | None]  # the square that all networks take and, on the CPU, the first one's features
Looked = Seen | Unreadable
OK, UNSURE, UNREADABLE = "ok", "unsure", "unreadable"
UNFAMILIAR = ("unlike the training pictures of any class", "may be none of the classes")  # by `has_none_column`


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
        self.model, self.gpu = load_model(self.bundle, gpu=gpu), gpu
        self.first = self.model.networks[0]  # which sees every picture
        for network in () if lazy else self.model.networks:
            network.engine.load()

    @property
    def classes(self) -> list[str]:
        return self.bundle.card.classes

    def predict(self, pictures: Picture | Iterable[Picture]) -> list[Prediction]:
        """One prediction for each path, file content or PIL image, in order."""
        single = isinstance(pictures, str | os.PathLike | bytes | Image.Image)
        return list(self.stream([pictures] if single else pictures))  # type: ignore[list-item,arg-type]

    def stream(self, pictures: Iterable[Picture | Unreadable], threads: int | None = None) -> Iterator[Prediction]:
        """Like `predict`, with only a few pictures in memory at a time."""
        # A PIL image may still be reading from its file, which is not safe to do from several threads.
        spec = self.bundle.card.backbone
        opened = (_loaded(picture, spec) if isinstance(picture, Image.Image) else picture for picture in pictures)
        for chunk in chunks(ordered_map(self.look, opened, threads), CHUNK):
            yield from self.answer(chunk, threads)

    def look(self, picture: Picture | Unreadable) -> Looked:
        """Decode one picture and, on the CPU, pass it through the first network. Any thread may do that."""
        content = content_of(os.fspath(picture)) if isinstance(picture, str | os.PathLike) else picture
        if isinstance(content, Unreadable):
            return content
        engine = self.first.engine
        spec = engine.spec
        try:
            image = content if isinstance(content, Image.Image) else decode(content, spec.bound, spec.rendering)
        except Unreadable as reason:
            return Unreadable(str(reason))  # without the traceback, which holds the file's bytes
        return (pixels := spec.pixels(image)), None if self.gpu else engine.run(pixels)

    def answer(self, looked: Sequence[Looked], threads: int | None = None) -> list[Prediction]:
        """The predictions for what `look` gave."""
        return self.decide(looked, partial(self.features, threads=threads))

    def features(self, network: Network, seen: Sequence[Seen], threads: int | None = None) -> Iterable[Any]:
        """The features of one of this model's networks, for what `look` gave."""
        if network is self.first and not self.gpu:
            return [found for _, found in seen]
        return network.engine.run_all([pixels for pixels, _ in seen], threads)

    def decide[Item](self, pictures: Sequence[Item | Unreadable], features: FeatureSource[Item]) -> list[Prediction]:
        readable = iter(self._predictions([each for each in pictures if not isinstance(each, Unreadable)], features))
        return [_unreadable(each) if isinstance(each, Unreadable) else next(readable) for each in pictures]

    def _predictions[Item](self, pictures: Sequence[Item], features: FeatureSource[Item]) -> list[Prediction]:
        if not pictures:
            return []
        task, bars, answers = self.bundle.task, self.bundle.card.thresholds, self.model.score(pictures, features)
        labels, strange = task.labels(task.decide(answers.probabilities)), UNFAMILIAR[self.bundle.has_none_column]
        unfamiliar = bars.is_unfamiliar(answers.support, answers.similarity)
        columns = answers.probabilities, answers.confidence, answers.fall_short(bars), unfamiliar
        return [
            Prediction(
                label=label,
                confidence=confidence,
                status=UNSURE if unsure else OK,
                reason=strange if is_unfamiliar else "hesitates between classes" if unsure else "",
                probabilities=dict(zip(self.classes, row, strict=True)),
            )
            for label, row, confidence, unsure, is_unfamiliar in zip(
                labels, *(each.tolist() for each in columns), strict=True
            )
        ]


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
