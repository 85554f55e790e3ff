"""Drop from `.vendimia/` and the caches what no run needs any more."""

import time
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from vendimia.caching import FILE_NAME
from vendimia.config.params import load_params
from vendimia.data.ledger import read_ledger
from vendimia.features.cache import ArrayCache
from vendimia.files import remove
from vendimia.layout import Workspace
from vendimia.tables import read_rows

UNUSED_DAYS = 14


@dataclass(frozen=True, slots=True)
class _Row:
    hash: str


def prune(workspace: Workspace) -> None:
    """Drop what has lain unused for a while, so that a year of runs does not fill the disk, and removed pictures."""
    names = list(load_params(workspace.params).datasets)
    cached = _cache_files(workspace)
    for path in (*cached, *workspace.cache.glob("fetched/files/md5/*/*")):
        if time.time() - path.stat().st_mtime > UNUSED_DAYS * 86400:
            remove(path)
    if removed := _removed_pictures(workspace, names):
        drop_from_caches(workspace, removed)


def drop_from_caches(workspace: Workspace, hashes: Set[str]) -> None:
    for path in _cache_files(workspace):
        if path.suffix == ".sqlite":
            ArrayCache(path).drop(hashes)


def _cache_files(workspace: Workspace) -> list[Path]:
    kinds = ("graphs", "features", "matches", "squares", "trials", "weights")
    return [path for kind in kinds for path in workspace.cache.glob(f"{kind}/*") if FILE_NAME.fullmatch(path.name)]


def _removed_pictures(workspace: Workspace, names: list[str]) -> set[str]:
    """Those that some data set once had, and that none has now."""
    datasets = [paths for paths in map(workspace.dataset, names) if paths.files.exists()]
    ever = {entry.hash for paths in datasets for entry in read_ledger(paths.ledger)}
    return ever - {row.hash for paths in datasets for row in read_rows(paths.files, _Row)}
