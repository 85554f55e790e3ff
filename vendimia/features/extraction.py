"""A trunk's output for each picture, computed once and cached by content hash."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from numpy.typing import NDArray
from PIL import Image

from vendimia import progress
from vendimia.cache_keys import key_of
from vendimia.caching import mark_portable
from vendimia.features.augment import augmentation
from vendimia.features.cache import ArrayCache, Evicted
from vendimia.images.preprocess import Pixels
from vendimia.images.rendering import Rendering
from vendimia.models.engine import GPU_SUFFIX, Engine

# A picture's hash, and which augmented view of it; view 0 is the picture as it is.
View = tuple[str, int]


class Rendered(Protocol):
    """Decoded pictures by their hash, as `Pictures` has them."""

    def rendered(self, content: str, rendering: Rendering) -> Image.Image: ...


@dataclass(frozen=True)
class CachedViews:
    """The cache's side of `Features`. It holds no engine, so it can be pickled for a data loader's workers."""

    cache: ArrayCache
    seed: int
    suffixes: tuple[str, ...]  # of the engines whose output will do, the preferred one first

    @property
    def is_exact(self) -> bool:
        """Whether only the CPU's output will do."""
        return GPU_SUFFIX not in self.suffixes

    def key(self, view: View) -> str:
        content, number = view
        return f"{content}-{number}-{self.seed}-{key_of('views')[:8]}" if number else content

    def missing(self, views: Sequence[View]) -> list[View]:
        keys = self.cache.missing(map(self.key, views), self.suffixes)
        return list(dict.fromkeys(view for view in views if self.key(view) in keys)) if keys else []

    def add(self, views: Iterable[View], activations: Iterable[NDArray], suffix: str) -> None:
        self.cache.add(zip((self.key(view) + suffix for view in views), activations, strict=True))

    def read(self, views: Iterable[View]) -> Iterator[NDArray]:
        return self.cache.read(map(self.key, views), self.suffixes)


def cache_of(key: str, cache: Path) -> ArrayCache:
    return ArrayCache(cache / "features" / f"{key}.sqlite")


def activations_of(engine: Engine, pictures: Rendered, views: Iterable[View], seed: int) -> Iterator[NDArray]:
    def pixels(view: View) -> Pixels:
        content, number = view
        image = pictures.rendered(content, engine.spec.rendering)
        return engine.spec.pixels(image, augmentation(seed, *view) if number else None)

    return engine.activations(pixels, views)


@dataclass(frozen=True)
class Features:
    engine: Engine
    pictures: Rendered
    cache: Path
    title: str
    seed: int = 0
    # Caches these views by other means, if they are enough to be worth it. With `exact`, it may not use a GPU.
    offload: Callable[[CachedViews, list[View], str], bool] | None = None
    exact: bool = True

    @cached_property
    def cached(self) -> CachedViews:
        suffixes = ("", GPU_SUFFIX) if self.offload and not self.exact else (self.engine.suffix,)
        return CachedViews(cache_of(self.engine.key, self.cache), self.seed, suffixes)

    def fill(self, views: Sequence[View]) -> None:
        """Pass the views that are not cached yet through the trunk."""
        if not self.engine.spec.tail_layers:  # a tail's input is a hundred times as large
            mark_portable(self.cached.cache.path)
        missing = self.cached.missing(views)
        if missing and not (self.offload and self.offload(self.cached, missing, self.title)):
            self.cached.add(missing, self._activations(missing), self.engine.suffix)

    def of(self, views: Sequence[View], *, keep: bool = True) -> Iterator[NDArray]:
        """The whole backbone's features. With the CPU's engine and `exact`, they are exactly those of prediction.

        Without `keep` nothing is cached, which suits a trained trunk that no other job will use.
        """
        if not keep:
            return self.engine.features(self._activations(views))
        self.fill(views)
        return self.engine.features(self._read(views))

    def _read(self, views: Sequence[View]) -> Iterator[NDArray]:
        """What a process that shares the cache has dropped meanwhile is computed again."""
        done = 0
        try:
            for activation in self.cached.read(views):
                done += 1
                yield activation
        except Evicted:
            self.fill(views[done:])
            yield from self.cached.read(views[done:])

    def _activations(self, views: Sequence[View]) -> Iterator[NDArray]:
        return progress.track(activations_of(self.engine, self.pictures, views, self.seed), self.title, len(views))
