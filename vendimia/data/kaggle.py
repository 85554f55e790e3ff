"""Download a Kaggle data set through kagglehub."""

import logging
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import kagglehub
import requests
from kagglehub.cache import get_cached_path
from kagglehub.exceptions import BackendError, DataCorruptionError
from kagglehub.handle import parse_dataset_handle

from vendimia import progress
from vendimia.errors import TransientError, UserError

TIMEOUT_SECONDS = 30
# A damaged download fails its checksum or, if it has none, is a bad archive or none at all, which is a ValueError.
_FAILURES = (requests.RequestException, BackendError, DataCorruptionError, zipfile.BadZipFile, ValueError)


def download(handle: str) -> str:
    """The data set's folder in kagglehub's cache. If the download fails, the newest cached version is used."""
    if not re.fullmatch(r"[\w-]+/[\w.-]+(/versions/\d+)?", handle):
        raise UserError(f"'kaggle:{handle}' should read kaggle:owner/name, or kaggle:owner/name/versions/N.")
    logging.getLogger("kagglehub").setLevel(logging.ERROR)
    try:
        with _request_timeout():
            return str(kagglehub.dataset_download(handle))
    except _FAILURES as error:
        if (response := getattr(error, "response", None)) is not None and response.status_code in (401, 403, 404):
            raise UserError(
                f"Kaggle has no data set {handle} that you may read: check the name, and your Kaggle token "
                "if it is private."
            ) from None
        failure = f"Could not download {handle} from Kaggle ({type(error).__name__})"
    if not (cached := _cached_versions(handle)):
        raise TransientError(f"{failure}.")
    progress.say(f"{failure}, so the cached copy of version {max(cached)} is used.")
    return str(cached[max(cached)])


def _cached_versions(handle: str) -> dict[int, Path]:
    """The folders of the finished downloads. A handle that names a version finds none, so it never gets another one."""
    home = Path(get_cached_path(parse_dataset_handle(handle)))
    folders = {int(marker.stem): home / "versions" / marker.stem for marker in home.glob("[0-9]*.complete")}
    return {version: folder for version, folder in folders.items() if folder.is_dir()}


@contextmanager
def _request_timeout() -> Iterator[None]:
    """kagglehub sends its requests without a timeout, which also overrides the sockets' default."""
    adapter: Any = requests.adapters.HTTPAdapter
    send = adapter.send

    def send_with_timeout(*args: Any, timeout: Any = None, **options: Any) -> requests.Response:
        return send(*args, **options, timeout=timeout or TIMEOUT_SECONDS)

    adapter.send = send_with_timeout
    try:
        yield
    finally:
        adapter.send = send
