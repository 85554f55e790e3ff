"""A trunk's output for each picture, computed once and cached by content hash."""

from collections.abc import Iterator, Sequence

from numpy.typing import NDArray

from vendimia import progress
from vendimia.data.shards import Pictures
from vendimia.files import code_digest
from vendimia.images.preprocess import Pixels
from vendimia.models.engine import Engine
from vendimia.training.augment import augmentation
from vendimia.training.cache import ArrayCache

# A picture's hash, and which augmented view of it; view 0 is the picture as it is.
View = tuple[str, int]


class Features:
    def __init__(self, engine: Engine, pictures: Pictures, title: str, seed: int = 0) -> None:
        self.engine, self.pictures, self.title = engine, pictures, title
        self._augmented = f"{seed}-{code_digest('training/augment.py')[:8]}"
        self._seed = seed
        self._cache = ArrayCache(engine.cache / "features" / f"{engine.key}.sqlite")

    def fill(self, views: Sequence[View]) -> None:
        """Pass the views that are not cached yet through the trunk."""
        stored = self._cache.stored()
        missing = [view for view in dict.fromkeys(views) if self._key(view) not in stored]
        results = progress.track(self.engine.activations(self._pixels, missing), self.title, len(missing))
        self._cache.add(zip(map(self._key, missing), results, strict=True))

    def cached(self, views: Sequence[View]) -> Iterator[NDArray]:
        return self._cache.read(map(self._key, views))

    def of(self, views: Sequence[View], *, keep: bool = True) -> Iterator[NDArray]:
        """The whole backbone's features, exactly as prediction computes them.

        A trunk that was just trained will not be met again, so its output is not worth a `keep`.
        """
        if not keep:
            activations = self.engine.activations(self._pixels, views)
            return self.engine.features(progress.track(activations, self.title, len(views)))
        self.fill(views)
        return self.engine.features(self.cached(views))

    def _key(self, view: View) -> str:
        content, number = view
        return f"{content}-{number}-{self._augmented}" if number else content

    def _pixels(self, view: View) -> Pixels:
        content, number = view
        return self.engine.spec.pixels(self.pictures[content], augmentation(self._seed, *view) if number else None)
