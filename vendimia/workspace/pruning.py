"""Drop from `.vendimia/` and the caches what no run needs any more."""

import time
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vendimia.caching import FILE_NAME, users
from vendimia.config.params import load_params
from vendimia.data.ledger import read_ledger
from vendimia.errors import UserError
from vendimia.features.cache import ArrayCache
from vendimia.files import remove
from vendimia.layout import DatasetPaths, Workspace
from vendimia.tables import read_rows

UNUSED_DAYS = 14


@dataclass(frozen=True, slots=True)
class _Row:
    hash: str


def prune(workspace: Workspace) -> None:
    """Drop what has lain unused for a while, so that a year of runs does not fill the disk, and removed pictures."""
    cached = _cache_files(workspace)
    for path in (*cached, *workspace.cache.glob("fetched/files/md5/*/*")):
        with suppress(OSError):  # in a shared cache it may be another user's, or just pruned
            if time.time() - path.stat().st_mtime > UNUSED_DAYS * 86400:
                remove(path)
    if removed := _removed_pictures(workspace):
        drop_from_caches(workspace, removed)


def drop_from_caches(workspace: Workspace, hashes: Set[str]) -> None:
    for path in _cache_files(workspace):
        if path.suffix == ".sqlite":
            ArrayCache(path).drop(hashes)


def _cache_files(workspace: Workspace) -> list[Path]:
    kinds = ("graphs", "features", "matches", "squares", "trials", "weights")
    return [path for kind in kinds for path in workspace.cache.glob(f"{kind}/*") if FILE_NAME.fullmatch(path.name)]


def _removed_pictures(workspace: Workspace) -> set[str]:
    """Those that one of this workspace's data sets once had, and that no workspace with the same cache has now."""
    removed = {entry.hash for paths in _ingested(workspace) for entry in read_ledger(paths.ledger)}
    for user in users(workspace):
        with suppress(OSError, UserError):  # another may be gone, or not ours to read; it then computes them again
            removed -= {row.hash for paths in _ingested(user) for row in read_rows(paths.files, _Row)}
    return removed


def _ingested(workspace: Workspace) -> list[DatasetPaths]:
    datasets = map(workspace.dataset, load_params(workspace.params).datasets)
    return [paths for paths in datasets if paths.files.exists()]
