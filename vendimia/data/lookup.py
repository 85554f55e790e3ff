"""Find the files that a label table's cells name."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from urllib.parse import unquote

from vendimia.data.names import is_document, is_picture, split_of_path, split_within
from vendimia.data.records import TEST, TRAIN
from vendimia.listing import is_system_file

_ABSOLUTE = re.compile(r"/|\w+:/")
_UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")  # Label Studio's


def _key(path: str) -> str:
    """A table made on Windows or macOS may differ from the disk in letter case, or in how accents are encoded."""
    return unicodedata.normalize("NFC", path).casefold()


def _spellings(path: str) -> list[str]:
    key = _key(path)
    return [key, key.rpartition(".")[0]] if is_picture(path) else [key]


class Files:
    """The files of a source, which are listed only if a cell needs it."""

    def __init__(self, names: Callable[[], Iterable[str]], disk: Path | None = None) -> None:
        """With `disk`, the folder that holds `names`, a cell may also name a file outside it."""
        self._list, self._disk = names, disk
        self._children = cache(_children)

    def find(self, cells: Sequence[str], table: str) -> list[list[str]]:
        """Each cell's matches, for the table with this path.

        Where most cells are right as they are written, the others are missing files. They are not searched for,
        or a deleted picture would come back from a backup, or as its namesake in another class.
        """
        paths, folder = [cell.replace("\\", "/") for cell in cells], posixpath.dirname(table)
        found = [self._as_written(posixpath.join(folder, path) if folder else path) if path else [] for path in paths]
        search = cache(partial(self._searched, folder=folder, split=split_of_path(table)))
        for is_absolute in (True, False):
            rows = [row for row, path in enumerate(paths) if path and bool(_ABSOLUTE.match(path)) == is_absolute]
            if 2 * sum(bool(found[row]) for row in rows) <= len(rows):
                for row in rows:
                    found[row] = found[row] or search(paths[row])
        return found

    def _as_written(self, path: str) -> list[str]:
        """Apart from letter case, and with or without the extension."""
        if self._disk is None:
            return [path] if path in self._names else self._paths.get(_key(posixpath.normpath(path)), [])
        try:
            if (self._disk / path).is_file():
                return [path]
            matches = [""]
            for part in Path(path).parts:
                matches = [
                    posixpath.join(match, name)
                    for match in matches
                    for name in ([part] if part in ("/", "..") else self._children(self._disk / match)[_key(part)])
                ]
            return [match for match in matches if (self._disk / match).is_file()]
        except (OSError, ValueError):  # free text, such as a caption, may be no valid path
            return []

    def _searched(self, path: str, folder: str, split: str) -> list[str]:
        """The files that share the longest ending with it. Those in the table's folder and split come first."""
        for spelling in _as_paths(path):
            parts = _key(spelling).split("/")
            for start in range(len(parts)):
                if matches := self._by_ending.get("/".join(parts[start:])):
                    if start and "/".join(parts[start - 1 : -1]) in self._folders:  # its own folder lacks it
                        break
                    matches = _of_split(matches, split_within(parts[-2]) or split if len(parts) > 1 else split)
                    if len(matches) < 2:
                        return matches
                    whole = [match for match in matches if match.count("/") == len(parts) - start - 1]
                    return [match for match in matches if folder and match.startswith(f"{folder}/")] or whole or matches
        return []

    @cached_property
    def _names(self) -> dict[str, None]:
        return dict.fromkeys(self._list())

    @cached_property
    def _paths(self) -> dict[str, list[str]]:
        return _index((spelling, name) for name in self.pictures for spelling in _spellings(name))

    @cached_property
    def pictures(self) -> list[str]:
        return [name for name in self._names if not is_document(name) and not is_system_file(name)]

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = defaultdict(list)
        for path, names in self._paths.items():
            for end in _endings(path):
                index[end] += names
                if " " in end:  # as Label Studio stores it
                    index[end.replace(" ", "_")] += names
        return index

    @cached_property
    def _folders(self) -> set[str]:
        return {end for folder in {posixpath.dirname(name) for name in self.pictures} for end in _endings(_key(folder))}


def _of_split(matches: list[str], split: str) -> list[str]:
    """Kaggle's train/1.png and test/1.png are two pictures, and the second never takes a label of train.csv."""
    if not split or (split != TRAIN and len(matches) == 1):
        return matches
    splits = [split_of_path(match.rpartition("/")[0]) for match in matches]
    if split in splits and len(set(splits)) > 1:
        return [match for match, its in zip(matches, splits, strict=True) if its in (split, "")]
    return [match for match, its in zip(matches, splits, strict=True) if (split, its) != (TRAIN, TEST)]


def _as_paths(cell: str) -> Iterable[str]:
    """The cell, and the paths that it stands for as a URL. Nothing is ever downloaded."""
    if "/" not in cell and "%" not in cell:
        return dict.fromkeys((cell, cell.removesuffix(".0")))  # pandas writes whole numbers so beside a gap
    url = unquote(cell.partition("?d=")[2] or cell.partition("?")[0])
    return dict.fromkeys(map(posixpath.normpath, (cell, url, _UPLOAD_PREFIX.sub("", url))))


def _endings(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.partition("/")[2]


def _children(folder: Path) -> dict[str, list[str]]:
    names = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    return _index((spelling, name) for name in names for spelling in _spellings(name))


def _index(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for key, name in pairs:
        index[key].append(name)
    return index
