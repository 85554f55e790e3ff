"""What the loop reads: pictures augmented afresh, or cached activations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from vendimia.features.augment import augmentation
from vendimia.features.extraction import CachedViews
from vendimia.models.spec import BackboneSpec
from vendimia.training.squares import Squares


@dataclass(frozen=True)
class Row:
    hash: str
    target: int
    repeat: int = 0


# The rows of one batch, and the epoch; None stands for validation, which is never augmented.
Request = tuple[list[Row], int | None]


class Batches(torch.utils.data.Dataset):
    def inputs(self, rows: list[Row], epoch: int | None) -> list[NDArray]:
        raise NotImplementedError

    def __getitem__(self, request: Request) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.from_numpy(np.stack(self.inputs(*request))), torch.tensor([row.target for row in request[0]])


class PixelBatches(Batches):
    def __init__(self, squares: Squares, spec: BackboneSpec, seed: int, *, augment: bool) -> None:
        self.squares, self.spec, self.seed, self.augment = squares, spec, seed, augment

    def inputs(self, rows: list[Row], epoch: int | None) -> list[NDArray]:
        augment = self.augment and epoch is not None
        changes = [augmentation(self.seed, epoch, row.hash, row.repeat) if augment else None for row in rows]
        return list(map(self.spec.finish, self.squares.of([row.hash for row in rows]), changes))


class CachedBatches(Batches):
    """Each repeat of a picture goes round its views, one an epoch, as every other picture does."""

    def __init__(self, cached: CachedViews, views: int) -> None:
        self.cached, self.views = cached, views

    def inputs(self, rows: list[Row], epoch: int | None) -> list[NDArray]:
        def view(row: Row) -> int:
            return 0 if epoch is None else (int(row.hash[:8], 16) + epoch + row.repeat) % (self.views + 1)

        return list(self.cached.read([(row.hash, view(row)) for row in rows]))


def steps_per_epoch(rows: int, batch_size: int) -> int:
    """Only whole batches train, as batch norm cannot learn from one picture. Other rows are left over each epoch."""
    return max(1, rows // batch_size)


def shuffled(rows: Sequence[Row], batch_size: int, seed: int, epoch: int) -> Iterator[Request]:
    order = np.random.default_rng([seed, epoch]).permutation(len(rows))
    for step in range(steps_per_epoch(len(rows), batch_size)):
        yield [rows[index] for index in order[step * batch_size : (step + 1) * batch_size]], epoch
