"""Infer a person's corrections from where a sorted folder's files now are. Pure functions on plain data.

A decision is a picture that has arrived in a folder since `sort` placed it, or since `feedback` last looked.
Folders are named by their `folder_key`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from vendimia import storage
from vendimia.data.names import UNSURE_FOLDER
from vendimia.sorting.folders import folder_key, place_key
from vendimia.sorting.journal import Decision
from vendimia.sorting.receipts import Receipt


@dataclass(frozen=True)
class FoundFile:
    path: str  # below the sorted folder
    hash: str
    folder: str  # its class folder, as spelled on disk


@dataclass(frozen=True)
class Move:
    """A picture whose copies have moved since the last `sort` or `feedback`."""

    targets: list[FoundFile]  # a copy in each folder that a person chose: none if copies were only deleted
    net: dict[str, int]  # for its receipt


def class_folder(path: str, known: Collection[str]) -> str:
    """The top folder, unless it is new and only wraps a known one, as in `checked/rot/`."""
    folders = path.split("/")[:-1]
    return next((folder for folder in folders if folder_key(folder) in known), folders[0])


def whole_folders(
    found: Sequence[FoundFile],
    decisions: Sequence[Decision],
    classes: Mapping[str, Collection[str]],
    present: Collection[str],
) -> dict[str, str]:
    """Maps each folder that looks like a renamed or copied class folder to the original.

    Such a folder is not one of the model's classes, and holds nearly all the pictures sorted into the original.
    `classes` holds each model's folders, and `present` those that exist.
    """
    lies_in: dict[str, set[str]] = defaultdict(set)
    for file in found:
        lies_in[file.hash].add(file.folder)
    filed, went = defaultdict(list), defaultdict(list)
    for each in decisions:
        filed[each.folder].append(each)
        for folder in lies_in[each.hash] - {each.folder, UNSURE_FOLDER}:
            if folder_key(folder) not in classes[each.model]:
                went[each.folder, folder].append(each)

    def is_whole(old: str, new: str) -> bool:
        moved, last = went[old, new], max(each.round for each in went[old, new])
        stayed = [each for each in filed[old] if each.round <= last and old in lies_in[each.hash]]
        copied = sum(new in lies_in[each.hash] for each in stayed)
        is_made_again = any(each.round > last for each in filed[old])
        is_replaced = folder_key(old) not in present or (len(moved) > 1 and (is_made_again or copied > 0))
        return is_replaced and len(stayed) - copied <= len(moved) / 10

    return {new: old for old, new in sorted(went) if is_whole(old, new)}


def shared_folders(found: Sequence[FoundFile], decisions: Sequence[Decision]) -> set[str]:
    """The folders that hold two classes, such as `a` and `A`, because a disk took their names for one."""
    present = {folder_key(file.folder) for file in found}
    lost = {
        (storage.folded(each.destination), each.hash) for each in decisions if folder_key(each.folder) not in present
    }
    return {file.folder for file in found if (storage.folded(file.path), file.hash) in lost}


def stale_copies(
    found: Sequence[FoundFile], decisions: Sequence[Decision], vacated: Collection[tuple[str, str]]
) -> list[FoundFile]:
    """Old copies of pictures that a later sort moved, left behind by a sync tool that never deletes."""
    filed = {(place_key(each.destination), each.hash) for each in decisions}
    left = {(place_key(place), content) for place, content in vacated} - filed
    in_place = {file.hash for file in found if (place_key(file.path), file.hash) in filed}
    return [file for file in found if file.hash in in_place and (place_key(file.path), file.hash) in left]


def edited_in_place(found: Sequence[FoundFile], decisions: Sequence[Decision]) -> list[FoundFile]:
    """The files that look like in-place edits of sorted pictures: rotated, tagged or converted.

    Such a file replaced the original without coming from another folder, or is new and named after it.
    """
    lacking = Counter(each.hash for each in decisions)
    new = {file.hash for file in found} - lacking.keys()
    lacking.subtract(file.hash for file in found)
    stems = {_stem(each.destination) for each in decisions}
    vacated = {_stem(each.destination) for each in decisions if lacking[each.hash] > 0}
    filed = {(each.destination, each.hash) for each in decisions}

    def is_edited(file: FoundFile) -> bool:
        if file.hash in new:  # as `IMG_1.png` and `IMG_1 (edited).jpg` are after `IMG_1.jpg`
            return any(file.path[: gap.start()] in stems for gap in re.finditer(r"[\W_]|$", file.path))
        return lacking[file.hash] < 0 and _stem(file.path) in vacated and (file.path, file.hash) not in filed

    return list(filter(is_edited, found))


def _stem(path: str) -> str:
    return path.removesuffix(PurePosixPath(path).suffix)


def find_moves(
    found: Sequence[FoundFile], decisions: Sequence[Decision], receipts: Mapping[str, Receipt]
) -> dict[str, Move]:
    """By content hash. A picture that is nowhere in the folder has not moved: deleting it decides nothing."""
    sorted_into: dict[str, list[str]] = defaultdict(list)
    for decision in decisions:
        sorted_into[decision.hash].append(folder_key(decision.folder))
    copies: dict[str, list[FoundFile]] = defaultdict(list)
    for file in found:
        copies[file.hash].append(file)

    moves = {}
    for content, files in copies.items():
        filed, now = Counter(sorted_into[content]), Counter(folder_key(file.folder) for file in files)
        before = filed + Counter(receipts[content].moves if content in receipts else {})
        if now != before:
            by_folder = {folder_key(file.folder): file for file in files}
            net = {folder: now[folder] - filed[folder] for folder in now | filed}
            moves[content] = Move([by_folder[folder] for folder in _chosen(before, now)], net)
    return moves


def _chosen(before: Counter[str], now: Counter[str]) -> list[str]:
    if len(now) == 1 and now.keys() == before.keys():  # duplicated within its folder
        return []
    gained = sorted(now - before)
    classes = [folder for folder in gained if folder != UNSURE_FOLDER]
    # To withdraw a label, the picture must have left its class.
    return classes or (gained if before - now else [])
