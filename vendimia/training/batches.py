"""What the loop reads: pictures augmented afresh, or cached activations."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from vendimia import progress
from vendimia.cache_keys import key_of
from vendimia.data.shards import Pictures
from vendimia.features.augment import augmentation
from vendimia.features.cache import ArrayCache
from vendimia.features.extraction import CachedViews
from vendimia.files import digest
from vendimia.images.preprocess import Pixels
from vendimia.models.spec import BackboneSpec
from vendimia.parallel import ordered_map

MAX_SHARE_OF_FREE_DISK = 0.25


@dataclass(frozen=True)
class Row:
    hash: str
    target: int
    repeat: int = 0
    share: float = 1.0  # the chance that an epoch shows it


# The rows of one batch, and the epoch; None stands for validation, which is never augmented.
Request = tuple[list[Row], int | None]


class Batches(torch.utils.data.Dataset):
    def inputs(self, rows: list[Row], epoch: int | None) -> list[NDArray]:
        raise NotImplementedError

    def __getitem__(self, request: Request) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.from_numpy(np.stack(self.inputs(*request))), torch.tensor([row.target for row in request[0]])


class PixelBatches(Batches):
    def __init__(self, pictures: Pictures, spec: BackboneSpec, cache: Path, seed: int, *, augment: bool) -> None:
        self.pictures, self.spec, self.seed, self.augment = pictures, spec, seed, augment
        key = digest(spec.size, spec.fit, spec.max_aspect, spec.rendering.model_dump(), key_of("squares"))
        self._squares = ArrayCache(cache / "squares" / f"{key}.sqlite")
        self._stored = self._squares.stored()

    def cache(self, hashes: Sequence[str], title: str) -> None:
        """Decode these pictures once for all epochs. Those that the disk has no room for are decoded in each."""
        room = int(MAX_SHARE_OF_FREE_DISK * shutil.disk_usage(self._squares.path).free / (3 * self.spec.size**2))
        missing = [content for content in hashes if content not in self._stored][:room]
        squares = progress.track(ordered_map(self._square, missing), f"{title} decoding", len(missing))
        self._squares.add(zip(missing, squares, strict=True))
        self._stored.update(missing)

    def inputs(self, rows: list[Row], epoch: int | None) -> list[NDArray]:
        stored = [row.hash for row in rows if row.hash in self._stored]
        found = dict(zip(stored, self._squares.read(stored), strict=True))
        squares = [found[row.hash] if row.hash in found else self._square(row.hash) for row in rows]
        augment = self.augment and epoch is not None
        changes = [augmentation(self.seed, epoch, row.hash, row.repeat) if augment else None for row in rows]
        return list(map(self.spec.finish, squares, changes))

    def _square(self, content: str) -> Pixels:
        return self.spec.square(self.pictures[content])


class CachedBatches(Batches):
    """Each row cycles through its picture's cached views, one an epoch."""

    def __init__(self, cached: CachedViews, views: int) -> None:
        self.cached, self.views = cached, views

    def inputs(self, rows: list[Row], epoch: int | None) -> list[NDArray]:
        def view(row: Row) -> int:
            return 0 if epoch is None else (int(row.hash[:8], 16) + epoch + row.repeat) % (self.views + 1)

        return list(self.cached.read([(row.hash, view(row)) for row in rows]))


def steps_per_epoch(rows: Sequence[Row], batch_size: int) -> int:
    """The last partial batch is dropped, as batch norm cannot learn from one picture."""
    return max(1, int(sum(row.share for row in rows) + 1e-6) // batch_size)


def shuffled(rows: Sequence[Row], batch_size: int, seed: int, epoch: int) -> Iterator[Request]:
    order = [rows[index] for index in np.random.default_rng([seed, epoch]).permutation(len(rows)).tolist()]
    # Systematic sampling, which draws as many rows in every epoch.
    drawn = list(compress(order, np.diff(np.floor(np.cumsum([row.share for row in order]) + 1e-6), prepend=0) > 0))
    for step in range(steps_per_epoch(rows, batch_size)):
        yield drawn[step * batch_size : (step + 1) * batch_size], epoch
