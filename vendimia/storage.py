"""Local folders and `s3://` prefixes behind the same few calls.

S3 goes through boto3, so credentials and AWS_ENDPOINT_URL come from the usual AWS chain.
"""

import functools
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vendimia.errors import TransientError, UserError
from vendimia.files import atomic

STAGING = ".vendimia"
_REPOSITORIES = {".git", ".dvc", STAGING}


@dataclass(frozen=True, slots=True)
class Listed:
    name: str  # below the listed folder, with forward slashes
    size: int
    stamp: str  # changes when the content may have


def is_s3(location: str) -> bool:
    return location.startswith("s3://")


def absolute(location: str) -> str:
    return location.rstrip("/") if is_s3(location) else str(Path(location).expanduser().resolve())


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def is_within(location: str, folder: str) -> bool:
    """Whether an absolute location is this folder, or lies below it."""
    return f"{location}/".startswith(join(folder, ""))


@functools.cache
def aws_client(service: str) -> Any:
    import boto3
    from botocore.config import Config

    return boto3.Session().client(service, config=Config(retries={"mode": "standard"}, max_pool_connections=32))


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


def _address(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def walk(folder: str) -> Iterator[Listed]:
    """Every file below a folder, in a stable order, without holding the whole listing."""
    if not is_s3(folder):
        yield from _walk_local(Path(folder), "", frozenset())
        return
    bucket, prefix = _address(join(folder, "")).values()
    with aws_errors(folder):
        for page in aws_client("s3").get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for entry in page.get("Contents", []):
                name = entry["Key"].removeprefix(prefix)
                if name and not name.endswith("/") and _REPOSITORIES.isdisjoint(name.split("/")):
                    yield Listed(name, entry["Size"], entry["ETag"].strip('"'))


def _walk_local(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[Listed]:
    real = folder.resolve()
    if real in above:  # a link back to one of its own parents
        return
    for name in sorted(entry.name for entry in os.scandir(folder)):
        path = folder / name
        if not path.is_dir():
            yield describe(str(path), prefix + name)
        elif name not in _REPOSITORIES:
            yield from _walk_local(path, f"{prefix}{name}/", above | {real})


def listing(folder: str) -> list[Listed]:
    """Like `walk`, for a folder that may not have been made yet."""
    return list(walk(folder)) if is_s3(folder) or Path(folder).is_dir() else []


def describe(path: str, name: str) -> Listed:
    """A local file's listing. A broken link or a missing file has size -1."""
    if not Path(path).is_file():
        return Listed(name, -1, "")
    stat = Path(path).stat()
    return Listed(name, stat.st_size, f"{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}")


def stamp(location: str) -> str:
    """A text that changes when the file's content may have."""
    if not is_s3(location):
        return describe(location, "").stamp
    with aws_errors(location):
        return str(aws_client("s3").head_object(**_address(location))["ETag"].strip('"'))


def exists(location: str) -> bool:
    try:
        return bool(stamp(location)) if is_s3(location) else os.path.lexists(location)
    except FileNotFoundError:
        return False


def read(location: str, limit: int = -1) -> bytes:
    """The file's bytes, or its first `limit`."""
    if not is_s3(location):
        with Path(location).open("rb") as stream:
            return stream.read(min(limit, os.fstat(stream.fileno()).st_size))
    with aws_errors(location):
        body = aws_client("s3").get_object(**_address(location))["Body"]
        return bytes(body.read(None if limit < 0 else limit))


def write(location: str, data: bytes) -> None:
    if is_s3(location):
        with aws_errors(location):
            aws_client("s3").put_object(**_address(location), Body=io.BytesIO(data))
        return
    with atomic(Path(location)) as draft:
        draft.write_bytes(data)


def copy(source: str, target: str, *, keep_time: bool = False) -> None:
    """Copy a file of any size. The target appears whole or not at all."""
    if is_s3(target):
        with aws_errors(target):
            if is_s3(source):
                aws_client("s3").copy(_address(source), **_address(target))
                return
            with Path(source).open("rb") as stream:
                aws_client("s3").upload_fileobj(stream, **_address(target))
        return
    with atomic(Path(target)) as draft:
        if is_s3(source):
            with aws_errors(source):
                aws_client("s3").download_file(**_address(source), Filename=str(draft))
        else:
            shutil.copyfile(source, draft)
            if keep_time:
                os.utime(draft, ns=(Path(source).stat().st_atime_ns, Path(source).stat().st_mtime_ns))


def copy_once(source: str, target: str) -> None:
    """For a target that is named after its content, so that one which exists is right."""
    if not exists(target):
        copy(source, target)


def move(source: str, target: str) -> None:
    """Within one disk or bucket. A kill leaves the file in one place or in both, never in neither."""
    if is_s3(target):
        copy(source, target)
        delete(source)
    else:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)


def delete(location: str) -> None:
    if is_s3(location):
        with aws_errors(location):
            aws_client("s3").delete_object(**_address(location))
    else:
        Path(location).unlink(missing_ok=True)


def printable(name: str) -> str:
    """A file name that is not valid UTF-8, made fit to store and show."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
