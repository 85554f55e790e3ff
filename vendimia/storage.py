"""Local paths, and URLs of any object store that fsspec knows, behind the same few calls.

Local files bypass fsspec, whose writes are not atomic. Of fsspec, only the calls on one file (`cat_file`, `put_file`…)
are used, as the others expand `*?[]` in names.
"""

import functools
import os
import re
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vendimia.errors import TransientError, UserError, is_disk_full
from vendimia.files import atomic, digest

STAGING = ".vendimia"
_REPOSITORIES = {".git", ".dvc", STAGING}


@dataclass(frozen=True, slots=True)
class Listed:
    name: str  # below the listed folder, with forward slashes
    size: int
    stamp: str  # changes when the content may have


def is_url(location: str) -> bool:
    """Whether it names a place in an object store. fsspec also opens web pages and local files, which are none."""
    return bool(re.match(r"(?!https?:|file:|local:)\w+://", location))


def absolute(location: str) -> str:
    """One text for one place, however it was typed: links are followed, and names are spelled as the disk has them."""
    if is_url(location):
        return location.rstrip("/")
    root, *names = Path(location).expanduser().resolve().parts
    return str(functools.reduce(_as_on_disk, names, Path(root)))


def _as_on_disk(folder: Path, name: str) -> Path:
    with suppress(OSError):  # a folder may be closed to listing
        if (folder / name).exists() and name not in (names := os.listdir(folder)):  # noqa: PTH208
            name = next((each for each in names if folded(each) == folded(name)), name)
    return folder / name


def folded(name: str) -> str:
    """Equal for names that are one on a disk that ignores letter case and how accents are encoded, as macOS's does."""
    return unicodedata.normalize("NFD", name).casefold()


def is_same_file(first: str, second: str) -> bool:
    """Whether two absolute locations are one file. A network or FUSE disk may number each spelling differently."""
    if is_url(first) or is_url(second):
        return first == second
    one, other = Path(first).resolve(), Path(second).resolve()
    with suppress(OSError):
        if one.samefile(other):
            return True
    return folded(str(one)) == folded(str(other)) and absolute(first) == absolute(second)


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def is_within(location: str, folder: str) -> bool:
    """Whether a location is this folder, or lies below it. Both must be as `absolute` gives them."""
    return f"{location}/".startswith(join(folder, ""))


@functools.cache
def aws_client(service: str) -> Any:
    import boto3
    from botocore.config import Config

    return boto3.Session().client(service, config=Config(retries={"mode": "standard"}))


@contextmanager
def aws_errors(subject: str) -> Iterator[None]:
    """Sort AWS's errors into the user's mistakes and transient faults."""
    from botocore import exceptions

    try:
        yield
    except (exceptions.NoCredentialsError, exceptions.NoRegionError, exceptions.ProfileNotFound) as error:
        raise UserError(f"AWS is not set up for {subject}: {error}") from None
    except exceptions.ClientError as error:
        code, message = (error.response["Error"].get(key, "") for key in ("Code", "Message"))
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if code in ("NoSuchKey", "404"):
            raise FileNotFoundError(2, "No such file", subject) from None
        if status >= 500 or status == 429 or "Throttl" in code or code == "RequestTimeout":
            raise TransientError(f"AWS failed on {subject}: {code} {message}") from None
        raise UserError(f"AWS refused {subject}: {code} {message}") from None
    except exceptions.BotoCoreError as error:
        raise TransientError(f"Could not reach {subject}: {error}") from None


def _filesystem(url: str) -> Any:
    """fsspec keeps one instance for each process. The imports are slow, and local paths need none of them."""
    if url.startswith("s3://"):
        from vendimia.s3 import S3

        return S3(use_listings_cache=False, config_kwargs={"retries": {"mode": "standard"}, "max_pool_connections": 32})
    import fsspec

    try:
        return fsspec.url_to_fs("/".join(url.split("/")[:3]), use_listings_cache=False)[0]  # a path may hold `::`
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(f"Cannot open {url.partition('://')[0]}:// locations: {error}") from None


@contextmanager
def _store(url: str) -> Iterator[Any]:
    """The URL's file system. Its errors become FileNotFoundError, UserError or TransientError."""
    filesystem = _filesystem(url)
    with aws_errors(url):
        try:
            yield filesystem
        except Exception as error:
            for cause in filter(None, (error, error.__cause__)):
                if type(cause).__module__.startswith(("botocore", "aiobotocore")):
                    raise cause from None  # s3fs's translation of it takes a missing bucket for a missing file
            if getattr(error, "filename", None) or is_disk_full(error):  # the local side of a copy
                raise
            if isinstance(error, FileNotFoundError):
                raise FileNotFoundError(2, "No such file", url) from None
            kind = UserError if isinstance(error, PermissionError | ValueError) else TransientError
            raise kind(f"Could not access {printable(url)}: {error!r}") from None


def _stamp_of(info: dict[str, Any]) -> str:
    """Workspaces and sorted folders have stored S3's bare ETags. Other stores' details include a time or a checksum."""
    return info.get("ETag", "").strip('"') or digest(str(info))


def is_in_repository(name: str) -> bool:
    """Such files are never listed."""
    return not _REPOSITORIES.isdisjoint(name.split("/")[:-1])


def walk(folder: str) -> Iterator[Listed]:
    """Every file below a folder, in a stable order."""
    if not is_url(folder):
        yield from _walk_local(Path(folder), "", frozenset())
        return
    with _store(folder) as store:
        prefix, files = join(store._strip_protocol(folder), ""), store.find(join(folder, ""), detail=True)
    for path, info in files.items():
        name = path.removeprefix(prefix)
        if name != path and not path.endswith("/") and not is_in_repository(name):
            yield Listed(name, info["size"], _stamp_of(info))


def _walk_local(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[Listed]:
    real = folder.resolve()
    if real in above:  # a link back to one of its own parents
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not (Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()):
            yield describe(entry.path, prefix + entry.name)
        elif entry.name not in _REPOSITORIES:
            yield from _walk_local(Path(entry), f"{prefix}{entry.name}/", above | {real})


def listing(folder: str) -> list[Listed]:
    """Like `walk`, for a folder that may not have been made yet."""
    return list(walk(folder)) if is_url(folder) or Path(folder).is_dir() else []


def describe(path: str, name: str) -> Listed:
    """A local file's listing. A broken link or a missing file has size -1."""
    if not os.path.isfile(path):  # noqa: PTH113 (a million Paths are slow)
        return Listed(name, -1, "")
    stat = os.stat(path)  # noqa: PTH116
    return Listed(name, stat.st_size, f"{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}")


def stamp(location: str) -> str:
    """A text that changes when the file's content may have."""
    if not is_url(location):
        return describe(location, "").stamp
    with _store(location) as store:
        if (info := store.info(location))["type"] != "file":
            raise FileNotFoundError
        return _stamp_of(info)


def exists(location: str) -> bool:
    try:
        return bool(stamp(location)) if is_url(location) else os.path.lexists(location)
    except FileNotFoundError:
        return False


def read(location: str, limit: int = -1) -> bytes:
    """The file's bytes, or its first `limit`."""
    if is_url(location):
        with _store(location) as store:
            return store.cat_file(location, start=0, end=limit) if limit > 0 else store.cat_file(location)
    with Path(location).open("rb") as stream:
        return stream.read(min(limit, os.fstat(stream.fileno()).st_size))


def write(location: str, data: bytes) -> None:
    if is_url(location):
        with _store(location) as store:
            store.pipe_file(location, data)
    else:
        with atomic(Path(location)) as draft:
            draft.write_bytes(data)


def copy(source: str, target: str, *, keep_time: bool = False) -> None:
    """The target appears whole or not at all. Only between two kinds of store must the file fit in memory."""
    if not is_url(target):
        with atomic(Path(target)) as draft:
            if is_url(source):
                with _store(source) as store:
                    store.get_file(source, str(draft))
            else:
                shutil.copyfile(source, draft)
                if keep_time:
                    os.utime(draft, ns=(Path(source).stat().st_atime_ns, Path(source).stat().st_mtime_ns))
    elif is_url(source) and _filesystem(source) != _filesystem(target):
        write(target, read(source))
    else:
        with _store(target) as store:
            (store.cp_file if is_url(source) else store.put_file)(source, target)


def copy_once(source: str, target: str) -> None:
    """For a target that is named after its content, so that one which exists is right."""
    if not exists(target):
        copy(source, target)


def move(source: str, target: str) -> None:
    """Within one disk or bucket. A kill leaves the file in one place or in both, never in neither."""
    if is_url(target):
        copy(source, target)
        delete(source)
    else:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)


def delete(location: str) -> None:
    if is_url(location):
        with suppress(FileNotFoundError), _store(location) as store:
            store.rm_file(location)
    else:
        Path(location).unlink(missing_ok=True)


def printable(name: str) -> str:
    """A file name that is not valid UTF-8, made fit to store and show."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
