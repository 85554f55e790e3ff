"""Where to keep a file that can be made again, when its usual folder may be read-only."""

import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from vendimia.errors import UserError
from vendimia.files import digest, read_json, write_json
from vendimia.layout import Workspace
from vendimia.listing import visible

# Of a cached file. VENDIMIA_CACHE may name a folder that also holds the user's own `weights/`.
FILE_NAME = re.compile(r"[0-9a-f]{20}\.(json|onnx|sqlite|safetensors)")
_USERS = "vendimia-workspaces-1"  # a file for each workspace that shares the cache, with its path

_noting: list[set[Path]] = []


def cache_path(name: str, *folders: Path) -> Path:
    """`name` in the first folder that has it, else in the first that can take it, else in a temporary folder."""
    paths = [folder / name for folder in folders]
    usable = [path for path in paths if os.access(path, os.R_OK)] or [path for path in paths if _can_create(path)]
    return usable[0] if usable else Path(_temporary_folder().name, name)


def mark_used(path: Path) -> None:
    """Pruning goes by the time of the last change."""
    with suppress(OSError):  # the cache may be read-only
        os.utime(path)


def join(workspace: Workspace) -> None:
    """Tell the other users of a cache outside the workspace that this one needs it too."""
    if not workspace.cache.is_relative_to(workspace.state):
        with suppress(OSError):  # the cache may be read-only
            write_json(workspace.cache / _USERS / f"{digest(str(workspace.root))}.json", quote(bytes(workspace.root)))


def users(workspace: Workspace) -> set[Workspace]:
    """The workspaces that have used this one's cache, itself included. Some may have been deleted since."""
    notes = (path for path in visible(workspace.cache / _USERS) if os.access(path, os.R_OK))
    return {workspace, *(Workspace(Path(unquote(read_json(path), errors="surrogateescape"))) for path in notes)}


def mark_portable(path: Path) -> None:
    """Note that another machine would save time with this file. See `noting_portable`."""
    for noted in _noting:
        noted.add(path)


@contextmanager
def noting_portable() -> Iterator[set[Path]]:
    """Yield the files that any thread marks meanwhile."""
    _noting.append(noted := set[Path]())
    try:
        yield noted
    finally:
        _noting[:] = [each for each in _noting if each is not noted]


def remembered(path: Path, compute: Callable[[], Any], *, portable: bool = True) -> Any:
    """A small result, kept as JSON."""
    if not path.exists():
        write_json(path, compute())
    mark_used(path)
    if portable:
        mark_portable(path)
    return read_json(path)


def remove_temporary_folder() -> None:
    """For a process that ends without Python's own clean-up."""
    if _temporary_folder.cache_info().currsize:
        _temporary_folder().cleanup()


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
