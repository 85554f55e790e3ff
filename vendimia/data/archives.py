"""Unpack a zip or tar source, within limits and never outside its own folder."""

import gzip
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from vendimia.errors import UserError
from vendimia.files import atomic

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MAX_ENTRIES = 5_000_000
# Pictures hardly compress, so only a bomb grows this much.
MAX_RATIO = 200
ALWAYS_ALLOWED = 2**30
_DAMAGED = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)
Entry = tuple[str, int, Callable[[], IO[bytes] | None]]


def unpack(archive: Path, folder: Path, name: str) -> None:
    limit = max(ALWAYS_ALLOWED, MAX_RATIO * archive.stat().st_size)
    try:
        with atomic(folder) as draft:
            draft.mkdir()
            total = 0
            for count, (path, size, open_entry) in enumerate(_entries(archive, name, limit), 1):
                total += size
                _check_size(name, count, total, limit)
                target = draft / _inside(path, name)
                if target.exists():
                    raise UserError(f"{name} holds '{path}' twice: pack it again.")
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as output:
                    # A link is not followed. Its empty file gives it a row in the manifest.
                    if stream := open_entry():
                        shutil.copyfileobj(stream, output)
    except (*_DAMAGED, RuntimeError, NotADirectoryError, FileExistsError) as error:
        reason = "it needs a password" if "password" in str(error) else str(error).splitlines()[0].rstrip(":")
        raise UserError(f"{name} cannot be unpacked ({reason}): unpack it yourself and name the folder.") from None


def _check_size(name: str, count: int, total: int, limit: int) -> None:
    if count > MAX_ENTRIES or total > limit:
        raise UserError(
            f"{name} unpacks to more than {limit / 2**30:.0f} GiB or {MAX_ENTRIES:,} files, the limit for an "
            "archive of its size: unpack it yourself if you trust it."
        )


def _inside(path: str, name: str) -> PurePosixPath:
    relative = PurePosixPath(path.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts:
        raise UserError(f"{name} holds '{path}', which points outside the archive: pack it again.")
    return relative


def _entries(archive: Path, name: str, limit: int) -> Iterator[Entry]:
    if name.lower().endswith(".zip"):
        # macOS and Linux write UTF-8 names without always saying so.
        try:
            zipped = zipfile.ZipFile(archive, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            zipped = zipfile.ZipFile(archive)
        with zipped:
            files = [entry for entry in zipped.infolist() if not entry.filename.endswith(("/", "\\"))]
            _check_size(name, len(files), sum(entry.file_size for entry in files), limit)
            yield from ((entry.filename, entry.file_size, partial(zipped.open, entry)) for entry in files)
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile():
                yield member.name, member.size, partial(tar.extractfile, member)
            elif not member.isdir():
                yield member.name, 0, lambda: None
