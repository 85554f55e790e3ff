"""Unpack a zip or tar source, within limits and never outside its own folder."""

import gzip
import lzma
import posixpath
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from vendimia.errors import UserError
from vendimia.files import atomic
from vendimia.listing import is_system_file
from vendimia.storage import Listed, is_in_repository

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MAX_ENTRIES = 5_000_000
# Pictures hardly compress, so only a bomb grows this much.
MAX_RATIO = 200
ALWAYS_ALLOWED = 2**30
_UTF8_FLAG = 0x800
_DAMAGED = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)
Entry = tuple[str, int, Callable[[], IO[bytes] | None]]


def unpack(archive: Path, folder: Path, name: str) -> None:
    with _explaining(name), atomic(folder) as draft:
        draft.mkdir()
        total, limit = 0, _limit(archive)
        for count, (path, size, open_entry) in enumerate(_entries(archive, name), 1):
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


@contextmanager
def opened_zip(archive: Path, name: str) -> Iterator[tuple[list[Listed], Callable[[int, str], bytes]]]:
    """The files that `unpack` would write, and a function that reads the first bytes of one."""
    with _explaining(name), _zip(archive, name) as (zipped, files):
        entries = {str(_inside(entry.filename, name)): entry for entry in files}

        def read(limit: int, path: str) -> bytes:
            with zipped.open(entries[path]) as stream:
                return stream.read(limit)

        # In the order of `storage.walk`.
        paths = sorted((path for path in entries if not is_in_repository(path)), key=lambda path: path.split("/"))
        yield [Listed(path, entries[path].file_size, str(entries[path].CRC)) for path in paths], read


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGED, RuntimeError, UnicodeDecodeError, NotADirectoryError, FileExistsError) as error:
        reason = "it needs a password" if "password" in str(error) else str(error).splitlines()[0].rstrip(":")
        raise UserError(f"{name} cannot be unpacked ({reason}): unpack it yourself and name the folder.") from None


def _limit(archive: Path) -> int:
    return max(ALWAYS_ALLOWED, MAX_RATIO * archive.stat().st_size)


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


@contextmanager
def _zip(archive: Path, name: str) -> Iterator[tuple[zipfile.ZipFile, list[zipfile.ZipInfo]]]:
    try:
        # macOS and Linux write UTF-8 names without always saying so.
        zipped, is_utf8 = zipfile.ZipFile(archive, metadata_encoding="utf-8"), True
    except UnicodeDecodeError:
        zipped, is_utf8 = zipfile.ZipFile(archive), False
    with zipped:
        files = [entry for entry in zipped.infolist() if not entry.filename.endswith(("/", "\\"))]
        _check_size(name, len(files), sum(entry.file_size for entry in files), _limit(archive))
        if not is_utf8:
            _check_code_page(name, files)
        yield zipped, files


def _check_code_page(name: str, files: Sequence[zipfile.ZipInfo]) -> None:
    """Garbled names are harmless only on the folder that wraps the rest, or on pictures that no table names."""
    paths = {entry.filename.replace("\\", "/"): entry for entry in files if not is_system_file(entry.filename)}
    wrapper = len(posixpath.commonprefix([path.split("/")[:-1] for path in paths]))
    has_table = any(path.lower().endswith((".csv", ".tsv", ".json", ".jsonl")) for path in paths)
    for path, entry in paths.items():
        if (
            not entry.flag_bits & _UTF8_FLAG
            and not "".join(path.split("/")[wrapper : None if has_table else -1]).isascii()
        ):
            raise UserError(
                f"{name} does not record the code page of its file names, so they would be garbled, as in '{path}'. "
                "Unpack it on the computer that made it, or with `unzip -O CP850` and that computer's code page, "
                "and name the folder."
            )


def _entries(archive: Path, name: str) -> Iterator[Entry]:
    if name.lower().endswith(".zip"):
        with _zip(archive, name) as (zipped, files):
            yield from ((entry.filename, entry.file_size, partial(zipped.open, entry)) for entry in files)
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile():
                yield member.name, member.size, partial(tar.extractfile, member)
            elif not member.isdir():
                yield member.name, 0, lambda: None
