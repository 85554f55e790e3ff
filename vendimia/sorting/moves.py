"""Tell a person's decisions from where the files of a sorted folder lie. Pure functions on plain data.

A decision is a picture that has arrived in a folder since `sort` placed it, or since `feedback` last looked.
Folders are named by their `folder_key`.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from vendimia import storage
from vendimia.data.names import UNSURE_FOLDER, label_key
from vendimia.sorting.journal import Decision
from vendimia.sorting.receipts import Receipt


@dataclass(frozen=True)
class FoundFile:
    path: str  # below the sorted folder
    hash: str
    folder: str  # the one that stands for its class, as it is spelled


@dataclass(frozen=True)
class Move:
    """A picture whose copies do not lie as they last did."""

    targets: list[FoundFile]  # a copy in each folder that a person chose: none if copies were only deleted
    net: dict[str, int]  # for its receipt


def folder_key(folder: str) -> str:
    return label_key(storage.printable(folder))


def class_folder(path: str, known: Collection[str]) -> str:
    """The top folder, unless it is new and only wraps a known one, as in `checked/rot/`."""
    folders = path.split("/")[:-1]
    return next((folder for folder in folders if folder_key(folder) in known), folders[0])


def renamed_folders(
    found: Sequence[FoundFile],
    decisions: Sequence[Decision],
    classes: Mapping[str, Collection[str]],
    present: Collection[str],
) -> dict[FoundFile, str]:
    """For each file in a class folder that was renamed, the folder's former name.

    That is a class folder which is gone, with most of its pictures in one that its model did not know. `classes`
    holds each model's folders, and `present` those that exist.
    """
    gone = {folder for folder in {each.folder for each in decisions} if folder_key(folder) not in present}
    lost = {each.hash: each for each in decisions if each.folder in gone and each.folder != UNSURE_FOLDER}
    pairs = [(file, lost[file.hash]) for file in found if file.hash in lost]
    totals = Counter(old.folder for _, old in pairs)
    strange = [(file, old) for file, old in pairs if folder_key(file.folder) not in classes.get(old.model, ())]
    went = Counter((old.folder, file.folder) for file, old in strange if folder_key(file.folder) != UNSURE_FOLDER)
    renames = {(old, new) for (old, new), count in went.items() if 2 * count > totals[old]}
    former = {new: old for old, new in sorted(renames)}
    # The second part tells apart several folders that were merged under the new name.
    return {file: former[file.folder] for file in found if file.folder in former} | {
        file: old.folder for file, old in pairs if (old.folder, file.folder) in renames
    }


def edited_in_place(found: Sequence[FoundFile], decisions: Sequence[Decision]) -> list[FoundFile]:
    """The files that took the place of a filed one without coming from another folder: rotated, tagged, converted."""
    lacking = Counter(each.hash for each in decisions)
    lacking.subtract(file.hash for file in found)
    vacated = {_stem(each.destination) for each in decisions if lacking[each.hash] > 0}
    filed = {(each.destination, each.hash) for each in decisions}
    return [
        file
        for file in found
        if lacking[file.hash] < 0 and _stem(file.path) in vacated and (file.path, file.hash) not in filed
    ]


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
    if len(now) == 1 and now.keys() == before.keys():  # duplicated where it lay
        return []
    gained = sorted(now - before)
    classes = [folder for folder in gained if folder != UNSURE_FOLDER]
    # To withdraw a label, the picture must have left its class.
    return classes or (gained if before - now else [])
