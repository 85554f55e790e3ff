"""Names in a sorted folder."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from urllib.parse import quote, unquote

from vendimia.data.names import DECISIONS, UNSURE_FOLDER
from vendimia.files import digest
from vendimia.listing import is_system_file

_MAX_BYTES = 200


def folder_of(label: str) -> str:
    """One folder name, whatever the label holds. What a file system would misread is percent-encoded."""
    name = re.sub(r'[\x00-\x1f/\\:*?"<>|]|%(?=[0-9a-fA-F]{2})', lambda match: quote(match[0], safe=""), label)
    if is_system_file(name) or name.lower() in (UNSURE_FOLDER, DECISIONS):
        name = f"%{ord(name[0]):02X}{name[1:]}"
    return name if len(name.encode()) <= _MAX_BYTES else f"{_shortened(name, _MAX_BYTES - 21)}~{digest(label)}"


def label_of(folder: str) -> str:
    return unquote(folder)


class Names:
    """Allocates unused file names, also on disks that ignore letter case."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(map(str.casefold, taken))
        self._last: dict[str, int] = {}

    def free(self, folder: str, file: str) -> str:
        name = PurePosixPath(file)
        place = f"{folder}/{name.name}"
        key = place.casefold()
        while place.casefold() in self._taken:
            self._last[key] = self._last.get(key, 1) + 1
            place = f"{folder}/{_shortened(name.stem, _MAX_BYTES)}-{self._last[key]}{name.suffix}"
        self._taken.add(place.casefold())
        return place


def _shortened(name: str, size: int) -> str:
    while len(name.encode(errors="surrogateescape")) > size:
        name = name[:-1]
    return name
