"""Pairs of pictures that their names or capture times suggest are of one subject. The pixels have the last word."""

import re
import statistics
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vendimia.data.records import LABELLERS, OK, SAVED, SOURCE, Fingerprint, SourceFile
from vendimia.images.capture import Capture
from vendimia.spilling import Blob

NAME, FRAMES, TIME = "export name", "frame numbers", "capture times"
_REACH = 3  # a picture is paired with this many after it, so that one odd shot does not cut a series
_CLOSE = {FRAMES: 3, TIME: 10}  # frames, seconds
_MAX_EXPORTS = 64  # of one original; more files with one name are a numbered series

_RANDOM = re.compile(
    r"(_(jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9a-z]+|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\d*[a-f])[0-9a-f]{12,}"
)
_EDIT = (
    r"(?:(?:new)?\d+deg[a-z]*|[hv]?flip(?:ped)?[_-]?(?:lr|tb|ud|[hvxy]|horizontal|vertical)?|mirror(?:ed)?"
    r"|rot(?:ated?|ation)?|aug(?:mented|mentation)?|crop(?:ped)?|blur(?:red)?|shear(?:ed)?|zoom(?:ed)?|shift(?:ed)?"
    r"|bright(?:ness)?|contrast|nois[ey]|resized|scaled|edited|orig(?:inal)?|copy(?: of)?|copia|copie|kopie)"
)
_EDITED = re.compile(rf"^(?:{_EDIT}[ _-])+|(?:[ _-]{{1,3}}{_EDIT}(?:[ _-]{{0,2}}\d{{1,4}})?){{1,6}}$")
_NUMBERED = re.compile(r" ?\(\d+\)$")
_CONVENTIONS = {"random part": _RANDOM, "(n)": _NUMBERED, "edit": _EDITED}
_NUMBER = re.compile(r"\d{1,18}")


@dataclass(frozen=True, kw_only=True, slots=True)
class Picture:
    """What grouping knows of one content hash."""

    hash: str
    file: str  # with its folders, separated by '/'
    label: str
    dhash: bytes
    thumbnail: Blob
    keypoints: Blob
    capture: Capture | None = None


def pictures_of(rows: Iterable[SourceFile], prints: Mapping[str, Fingerprint]) -> list[Picture]:
    """One for each readable content hash. It has the source's name, if any, and the label that ranks highest."""
    rank = {by: place for place, by in enumerate((*LABELLERS, SAVED))}
    usable = sorted(
        (row for row in rows if row.status == OK and not prints[row.hash].problem), key=lambda row: row.file
    )
    labels = {row.hash: row.label for row in sorted(usable, key=lambda row: -rank[row.labelled_by])}
    names = {row.hash: row.file for row in sorted(usable, key=lambda row: row.labelled_by == SOURCE)}
    return [
        Picture(
            hash=content,
            file=names[content],
            label=label,
            dhash=(each := prints[content]).dhash,
            thumbnail=each.thumbnail,
            keypoints=each.keypoints,
            capture=None if each.taken is None else Capture(each.taken, each.camera or ""),
        )
        for content, label in labels.items()
    ]


# Two pictures' indices; whether no other picture comes between them; and their frame numbers, if that is the hint.
Hint = tuple[int, int, bool, int, int]
HINT = np.dtype([("first", "i4"), ("second", "i4"), ("adjacent", "?"), ("a", "i8"), ("b", "i8")])
# The hints that stand or fall together, such as those of one class's files that are named IMG_n. Its kind comes first.
Source = tuple[str, ...]
# Positions in time or frame numbers, each with its picture's index.
_Series = list[tuple[Any, int]]
_Class = Sequence[tuple[int, Picture]]


def hints(pictures: Sequence[Picture], groups: Sequence[int]) -> dict[Source, NDArray]:
    """Pairs within one class, as arrays of HINT.

    Those already in one group, as a burst's frames are, are kept only for their names.
    """
    classes, found = defaultdict(list), defaultdict[Source, bytearray](bytearray)
    for index, picture in enumerate(pictures):
        classes[picture.label].append(index)
    pack = struct.Struct("=ii?qq").pack
    for label, indices in classes.items():
        members = [(index, pictures[index]) for index in indices]
        for source, hint in chain(_exports(members), _frames(label, members), _times(label, members)):
            if source[0] == NAME or groups[hint[0]] != groups[hint[1]]:
                found[source] += pack(*hint)
    return {source: np.frombuffer(data, HINT) for source, data in found.items()}


def describe(kind: str, hint: Hint, pictures: Sequence[Picture]) -> str:
    first, second = pictures[hint[0]], pictures[hint[1]]
    if kind == TIME and first.capture and second.capture:
        return f"taken {round(second.capture.time - first.capture.time, 1):g} s apart"
    return f"both named after '{original_name(second.file)[0]}'" if kind == NAME else f"frames {hint[3]} and {hint[4]}"


def original_name(file: str) -> tuple[str, str]:
    """The name without what an export or a file manager added, and the convention that this follows, if any."""
    name, followed = _stem(file), ""
    for convention, pattern in _CONVENTIONS.items():
        name, count = pattern.subn("", name)
        followed = followed or (convention if count else "")
    return name.strip(" ._-"), followed


def _stem(file: str) -> str:
    return re.sub(r"\.[a-z]{3,4}$", "", file.rpartition("/")[2].lower())


def _exports(members: _Class) -> Iterator[tuple[Source, Hint]]:
    families = defaultdict(list)
    for index, picture in members:
        name, convention = original_name(picture.file)
        families[name].append((convention, index))
    for name, family in families.items():
        if name and 1 < len(family) <= _MAX_EXPORTS:
            for (_, first), (convention, second), adjacent in _following(sorted(family)):
                if convention:  # plain names repeat by chance
                    yield (NAME, convention), (first, second, adjacent, 0, 0)


def _frames(label: str, members: _Class) -> Iterator[tuple[Source, Hint]]:
    everywhere: dict[tuple[str, ...], _Series] = defaultdict(list)
    folders = {index: sys.intern(picture.file.rpartition("/")[0]) for index, picture in members}
    for index, picture in members:
        name = _RANDOM.sub("", _stem(picture.file))
        for number in list(_NUMBER.finditer(name))[-2:]:
            everywhere[name[: number.start()], name[number.end() :]].append((int(number[0]), index))
    for (before, after), series in everywhere.items():
        # A series may be dealt out over train/ and test/, or each folder may count from 1.
        by_folder = defaultdict(list)
        for frame, index in series:
            by_folder[folders[index]].append((frame, index))
        pattern = _NUMBER.sub("#", f"{before}*{after}")
        for scope, part in [
            ("class", series),
            *(("folder", part) for part in by_folder.values() if len(by_folder) > 1),
        ]:
            for (a, first), (b, second), adjacent, pace in _nearby(part, _CLOSE[FRAMES]):
                yield (FRAMES, label, pattern, scope, pace), (first, second, adjacent, a, b)


def _times(label: str, members: _Class) -> Iterator[tuple[Source, Hint]]:
    by_camera = defaultdict(list)
    for index, picture in members:
        if picture.capture:
            by_camera[picture.capture.camera].append((picture.capture.time, index))
    for camera, series in by_camera.items():
        for (_, first), (_, second), adjacent, pace in _nearby(series, _CLOSE[TIME]):
            yield (TIME, label, camera, pace), (first, second, adjacent, 0, 0)


def _nearby(series: _Series, close: float) -> Iterator[tuple[tuple[Any, int], tuple[Any, int], bool, str]]:
    """Pairs that are close outright, or by the series' own pace, as every 30th frame of a video is."""
    if len(series) > 1:
        series = sorted(series)
        step = statistics.median(b - a for (a, _), (b, _) in pairwise(series))
        for a, b, adjacent in _following(series):
            if b[0] - a[0] <= max(close, _REACH * step):
                yield a, b, adjacent, "close" if b[0] - a[0] <= close else "paced"


def _following[Item](items: Sequence[Item]) -> Iterator[tuple[Item, Item, bool]]:
    for step in range(1, _REACH + 1):
        yield from ((a, b, step == 1) for a, b in zip(items, items[step:], strict=False))
