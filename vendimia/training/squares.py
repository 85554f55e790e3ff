"""Pictures decoded and fitted to a network's square once, for the recipes that read them in every epoch."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from vendimia import progress
from vendimia.cache_keys import key_of
from vendimia.data.shards import Pictures
from vendimia.features.cache import ArrayCache
from vendimia.files import digest
from vendimia.images.preprocess import Pixels
from vendimia.models.spec import BackboneSpec
from vendimia.parallel import ordered_map

MAX_SHARE_OF_FREE_DISK = 0.25


class Squares:
    def __init__(self, pictures: Pictures, spec: BackboneSpec, cache: Path, hashes: Sequence[str], title: str) -> None:
        """Cache these pictures' squares. Those that the disk has no room for are decoded each time instead."""
        self._pictures, self._spec = pictures, spec
        key = digest(spec.size, spec.fit, spec.max_aspect, key_of("squares"))
        self._cache = ArrayCache(cache / "squares" / f"{key}.sqlite")
        self._stored = self._cache.stored()
        room = int(MAX_SHARE_OF_FREE_DISK * shutil.disk_usage(cache).free / (3 * spec.size**2))
        missing = [content for content in hashes if content not in self._stored][:room]
        squares = progress.track(ordered_map(self._decoded, missing), f"{title} decoding", len(missing))
        self._cache.add(zip(missing, squares, strict=True))
        self._stored.update(missing)

    def of(self, hashes: Sequence[str]) -> list[Pixels]:
        stored = [content for content in hashes if content in self._stored]
        found = dict(zip(stored, self._cache.read(stored), strict=True))
        return [found[content] if content in found else self._decoded(content) for content in hashes]

    def _decoded(self, content: str) -> Pixels:
        return self._spec.square(self._pictures[content])
