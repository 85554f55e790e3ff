"""A trunk's output for each picture, computed once and cached by content hash."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from numpy.typing import NDArray
from PIL import Image

from vendimia import progress
from vendimia.cache_keys import key_of
from vendimia.features.augment import augmentation
from vendimia.features.cache import ArrayCache
from vendimia.images.preprocess import Pixels
from vendimia.images.rendering import Rendering
from vendimia.models.engine import Engine

# A picture's hash, and which augmented view of it; view 0 is the picture as it is.
View = tuple[str, int]


class Rendered(Protocol):
    """Decoded pictures by their hash, as `Pictures` has them."""

    def rendered(self, content: str, rendering: Rendering) -> Image.Image: ...


@dataclass(frozen=True)
class CachedViews:
    """The cache's side of `Features`. It holds no engine, so it can be pickled for a data loader's workers."""

    cache: ArrayCache
    augmentation_key: str

    def key(self, view: View) -> str:
        content, number = view
        return f"{content}-{number}-{self.augmentation_key}" if number else content

    def read(self, views: Sequence[View]) -> Iterator[NDArray]:
        return self.cache.read(map(self.key, views))


def cache_of(engine: Engine, cache: Path) -> ArrayCache:
    return ArrayCache(cache / "features" / f"{engine.key}.sqlite")


class Features:
    def __init__(self, engine: Engine, pictures: Rendered, cache: Path, title: str, seed: int = 0) -> None:
        self.engine, self.pictures, self.title = engine, pictures, title
        self._seed = seed
        self.cached = CachedViews(cache_of(engine, cache), f"{seed}-{key_of('views')[:8]}")

    def fill(self, views: Sequence[View]) -> None:
        """Pass the views that are not cached yet through the trunk."""
        stored = self.cached.cache.stored()
        missing = [view for view in dict.fromkeys(views) if self.cached.key(view) not in stored]
        results = progress.track(self.engine.activations(self._pixels, missing), self.title, len(missing))
        self.cached.cache.add(zip(map(self.cached.key, missing), results, strict=True))

    def of(self, views: Sequence[View], *, keep: bool = True) -> Iterator[NDArray]:
        """The whole backbone's features. With the CPU's engine, they are exactly those of prediction.

        Without `keep` nothing is cached, which suits a trained trunk that no other job will use.
        """
        if not keep:
            activations = self.engine.activations(self._pixels, views)
            return self.engine.features(progress.track(activations, self.title, len(views)))
        self.fill(views)
        return self.engine.features(self.cached.read(views))

    def _pixels(self, view: View) -> Pixels:
        content, number = view
        image = self.pictures.rendered(content, self.engine.spec.rendering)
        return self.engine.spec.pixels(image, augmentation(self._seed, *view) if number else None)
