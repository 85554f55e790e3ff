"""The kernel's centres on disk: most of a frozen model's head, and nearly the same in the next version.

Each shard of pictures has its centres in one of 256 files. New pictures come in new shards, so most files keep
their bytes and DVC does not store or upload them again.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from vendimia.models.stand_ins import FORGOTTEN, NOBODY

PATTERN = "centres-*.safetensors"
_COLUMNS = ("values", "hashes", "views")


@dataclass(frozen=True)
class Centres:
    """Sorted by view, then by hash."""

    values: NDArray  # (M, D)
    hashes: NDArray[np.uint64]  # each one's picture, (M,)
    views: NDArray[np.uint8]  # and which augmented view of it, (M,)
    forgotten: NDArray[np.uint64] = field(default_factory=NOBODY.copy)  # the pictures whose rows are now zeros

    @property
    def sha256(self) -> str:
        """Independent of how they are divided into files."""
        return hashlib.sha256(self.values.tobytes()).hexdigest()

    def write(self, folder: Path, shards: Sequence[str]) -> None:
        """`shards` names the shard of each centre's picture."""
        for file in set(files := np.array([shard[:2] for shard in shards])):
            rows = files == file
            data = safetensors.numpy.save({key: getattr(self, key)[rows] for key in _COLUMNS})
            (folder / PATTERN.replace("*", hashlib.sha256(data).hexdigest()[:16])).write_bytes(data)

    @classmethod
    def read(cls, files: Iterable[bytes]) -> Self:
        parts = list(map(safetensors.numpy.load, files))
        values, hashes, views = (np.concatenate([part[key] for part in parts]) for key in _COLUMNS)
        order = np.lexsort((hashes, views))
        forgotten = np.concatenate([part.get(FORGOTTEN, NOBODY) for part in parts])
        return cls(values[order], hashes[order], views[order], forgotten)
