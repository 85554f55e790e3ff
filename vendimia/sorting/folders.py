"""Names in a sorted folder."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath
from urllib.parse import quote, unquote

from vendimia.data.names import DECISIONS, UNSURE_FOLDER, label_key
from vendimia.files import digest
from vendimia.listing import is_system_file
from vendimia.storage import folded, printable

_MAX_BYTES = 200


def folder_of(label: str) -> str:
    """One folder name, whatever the label holds. What a file system would misread is percent-encoded."""
    name = re.sub(r'[\x00-\x1f/\\:*?"<>|]|%(?=[0-9a-fA-F]{2})', lambda match: quote(match[0], safe=""), label)
    if is_system_file(name) or name.lower() in (UNSURE_FOLDER, DECISIONS):
        name = f"%{ord(name[0]):02X}{name[1:]}"
    return name if len(name.encode()) <= _MAX_BYTES else f"{_shortened(name, _MAX_BYTES - 21)}~{digest(label)}"


def label_of(folder: str) -> str:
    return unquote(folder)


def folder_key(folder: str) -> str:
    """Equal for the folders of one class. A single letter is the same whether or not `Names.folder` encoded it."""
    name = printable(folder)
    return label_key(letter if len(letter := label_of(name)) == 1 and letter.isalpha() else name)


def place_key(place: str) -> tuple[str, str]:
    """Equal for a place in the journal and its listing, in which a disk may spell the folder and accents its way."""
    folder, _, name = place.partition("/")
    return folder_key(folder), unicodedata.normalize("NFC", name)


class Names:
    """Allocates folders and unused file names, also on disks that ignore letter case."""

    def __init__(self, taken: Sequence[str], *, ignores_case: bool = False) -> None:
        """`taken` holds places below the sorted folder, with those that are on the disk first."""
        self._taken, self._ignores_case = set(map(folded, taken)), ignores_case
        self._last: dict[str, int] = {}
        folders = dict.fromkeys(place.partition("/")[0] for place in taken)
        self._owners = {folded(folder): folder_key(folder) for folder in reversed(folders)}

    def folder(self, label: str) -> str:
        """A class's folder. If the disk takes it for another class's, as `A` for `a`, it is percent-encoded."""
        name = folder_of(label)
        if self._ignores_case and self._owners.setdefault(folded(name), folder_key(name)) != folder_key(name):
            return "".join(f"%{byte:02X}" for byte in label.encode())
        return name

    def free(self, folder: str, file: str) -> str:
        name = PurePosixPath(file)
        place = f"{folder}/{name.name}"
        key = folded(place)
        while folded(place) in self._taken:
            self._last[key] = self._last.get(key, 1) + 1
            place = f"{folder}/{_shortened(name.stem, _MAX_BYTES)}-{self._last[key]}{name.suffix}"
        self._taken.add(folded(place))
        return place


def _shortened(name: str, size: int) -> str:
    while len(name.encode(errors="surrogateescape")) > size:
        name = name[:-1]
    return name
