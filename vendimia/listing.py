"""Expand the files and folders that a user names."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from vendimia import storage
from vendimia.errors import UserError
from vendimia.storage import Listed

_SYSTEM = re.compile(r"/\.|/(__macosx|(eh)?thumbs\.db|desktop\.ini|@eadir|\$recycle\.bin|__pycache__)/")


def is_system_file(path: str) -> bool:
    """Hidden files, and what operating systems and notebooks leave in folders."""
    return bool(_SYSTEM.search(f"/{path.lower()}/"))


def visible(folder: Path, pattern: str = "*") -> list[Path]:
    """The sorted matches below a folder, without system files. List every folder of Vendimia's own with this.

    `Path.glob` also matches hidden files, such as the `._NAME` that macOS writes beside each file on a shared drive.
    """
    start = len(folder.parts)
    return sorted(path for path in folder.glob(pattern) if not is_system_file("/".join(path.parts[start:])))


def files_in(folder: str) -> Iterator[Listed]:
    return (entry for entry in storage.walk(folder) if not is_system_file(entry.name))


def expand(paths: Sequence[str]) -> list[str]:
    """Replace each folder by its files. A missing file stays in the list, so that it is reported."""
    files = []
    for path in paths:
        is_folder = path.endswith("/") or not storage.exists(path) if storage.is_url(path) else Path(path).is_dir()
        files += [storage.join(path, entry.name) for entry in files_in(path)] if is_folder else [path]
    if not any(map(storage.exists, files)):
        raise UserError(f"There is no picture at {paths[0]}.")
    return files
