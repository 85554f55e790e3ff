"""The kernel's centres on disk: the bulk of a frozen model's head, and nearly the same from one version to the next.

They are filed as their pictures are, one file for each shard. New pictures come in new shards, so the
older files keep their bytes and DVC does not store or upload them again.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

PATTERN = "centres-*.safetensors"


@dataclass(frozen=True)
class Centres:
    """In the order of their views, then of their pictures' hashes."""

    values: NDArray
    hashes: NDArray[np.uint64]
    views: NDArray[np.uint8]

    @property
    def sha256(self) -> str:
        """The same however they are filed."""
        return hashlib.sha256(self.values.tobytes()).hexdigest()

    def write(self, folder: Path, shards: Sequence[str]) -> None:
        """`shards` names each centre's."""
        for shard in set(shards):
            rows = np.array(shards) == shard
            data = safetensors.numpy.save({key: column[rows] for key, column in vars(self).items()})
            (folder / PATTERN.replace("*", hashlib.sha256(data).hexdigest()[:16])).write_bytes(data)

    @classmethod
    def read(cls, folder: Path) -> Self:
        parts = [safetensors.numpy.load_file(path) for path in folder.glob(PATTERN)]
        values, hashes, views = (np.concatenate([part[key] for part in parts]) for key in ("values", "hashes", "views"))
        order = np.lexsort((hashes, views))
        return cls(values[order], hashes[order], views[order])
