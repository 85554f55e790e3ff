"""Where to keep a file that can be made again, when its usual folder may be read-only."""

import functools
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from vendimia.errors import UserError


def cache_path(name: str, *folders: Path) -> Path:
    """`name` in the first folder that has it, else in the first that can take it, else in a temporary folder."""
    paths = [folder / name for folder in folders]
    usable = [path for path in paths if os.access(path, os.R_OK)] or [path for path in paths if _can_create(path)]
    return usable[0] if usable else Path(_temporary_folder().name, name)


def mark_used(path: Path) -> None:
    """Pruning goes by the time of the last change."""
    with suppress(OSError):  # the cache may be read-only
        os.utime(path)


def _can_create(path: Path) -> bool:
    parent = next(parent for parent in path.absolute().parents if os.access(parent, os.F_OK))
    return os.access(parent, os.W_OK | os.X_OK)


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as this process."""
    try:
        return tempfile.TemporaryDirectory(prefix="vendimia-", ignore_cleanup_errors=True)
    except FileNotFoundError:
        raise UserError("The cache is read-only and there is no temporary folder: set TMPDIR to one.") from None
