"""The features of sorted pictures, kept for the next champion, which most often has the same networks."""

import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from numpy.typing import NDArray

from vendimia.data import forgotten
from vendimia.features.cache import ArrayCache
from vendimia.features.extraction import cache_of
from vendimia.files import digest
from vendimia.layout import Workspace
from vendimia.models.model import Network

ByHash = dict[str, NDArray]


def is_worth_keeping(network: Network) -> bool:
    """A GPU only approximates the features, and the next champion's tuned layers give others."""
    return network.bundle.is_frozen and not network.engine.spec.tail_layers and not network.gpu


@dataclass(frozen=True)
class KeptFeatures:
    """Each sorted folder has its own files in the cache, which are pruned once it is no longer sorted into.

    The cache may be read-only, damaged or another user's. That only costs time.
    """

    workspace: Workspace
    destination: str

    def found(self, network: Network, hashes: Sequence[str]) -> ByHash:
        """Also those that training cached."""
        found: ByHash = {}
        for cache in (self._trained(network), self._own(network.engine.key)) if is_worth_keeping(network) else ():
            with suppress(OSError, sqlite3.DatabaseError):
                found |= cache.found(hashes)
        return found

    def trained_count(self, network: Network) -> int:
        with suppress(OSError, sqlite3.DatabaseError):
            return len(self._trained(network).stored())
        return 0

    def add(self, features: Mapping[str, ByHash]) -> None:
        """By each engine's key. To add none still marks its file as used."""
        gone = forgotten.hashes(self.workspace)  # `forget` does not wait for a sort
        for key, by_hash in features.items():
            with suppress(OSError, sqlite3.DatabaseError):
                self._own(key).add(entry for entry in by_hash.items() if entry[0] not in gone)

    def _trained(self, network: Network) -> ArrayCache:
        return cache_of(network.engine.key, self.workspace.cache)

    def _own(self, key: str) -> ArrayCache:
        return cache_of(digest(key, self.destination), self.workspace.cache)
