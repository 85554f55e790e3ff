"""Where to keep a file that can be made again, when its usual folder may be read-only."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path

from vendimia.errors import UserError


def cache_path(name: str, *folders: Path) -> Path:
    """`name` in the first folder that has it, else in the first that can take it, else in a temporary folder."""
    paths = [folder / name for folder in folders]
    usable = [path for path in paths if os.access(path, os.R_OK)] or [path for path in paths if _can_create(path)]
    return usable[0] if usable else _temporary_folder() / name


def _can_create(path: Path) -> bool:
    parent = next(parent for parent in path.absolute().parents if os.access(parent, os.F_OK))
    return os.access(parent, os.W_OK | os.X_OK)


@functools.cache
def _temporary_folder() -> Path:
    """One that lasts as long as this process."""
    try:
        folder, owner = tempfile.mkdtemp(prefix="vendimia-"), os.getpid()
    except FileNotFoundError:
        raise UserError("The cache is read-only and there is no temporary folder: set TMPDIR to one.") from None

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # a server's forked workers share it
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
