"""Infer classes and splits from a tree of folders."""

from collections import defaultdict
from collections.abc import Sequence

from vendimia.data.names import UNSURE_FOLDER, split_named
from vendimia.data.records import TRAIN, SourceFile
from vendimia.errors import UserError
from vendimia.listing import is_system_file

# Each file's row, with the part of its path that is not yet accounted for.
Tree = list[tuple[SourceFile, list[str]]]
NO_CLASS = "not in a class folder"


def read_layout(names: Sequence[str]) -> list[SourceFile]:
    """A row for each path. Knows `class/…`, `split/class/…` and `class/split/…`, inside any wrapping folders."""
    rows = [SourceFile(file=name, status="system file" if is_system_file(name) else NO_CLASS) for name in names]
    folders = _unwrap([(row, row.file.split("/")) for row in rows if row.status == NO_CLASS])
    splits = {name: split_named(name) for name in folders if split_named(name)}
    if not _are_splits(folders, splits):
        _label_classes(folders, "")
        return rows
    for name, tree in folders.items():
        if name in splits:
            _label_classes(_unwrap(tree, only_splits=True), splits[name])
        else:
            for row, _ in tree:
                row.status = "outside the split folders"
    return rows


def _subfolders(tree: Tree) -> dict[str, Tree]:
    folders: dict[str, Tree] = defaultdict(list)
    for row, parts in tree:
        if len(parts) > 1:
            folders[parts[0]].append((row, parts[1:]))
    return folders


def _holds_classes(tree: Tree) -> bool:
    return 2 * sum(len(parts) > 1 for _, parts in tree) > len(tree)


def _unwrap(tree: Tree, *, only_splits: bool = False) -> dict[str, Tree]:
    """Go down through folders that only wrap the rest, as archives have them."""
    folders = _subfolders(tree)
    while len(folders) == 1:
        [(name, inner)] = folders.items()
        wraps = bool(split_named(name)) or name.lower() == "images" if only_splits else not split_named(name)
        if not wraps or not _holds_classes(inner):
            break
        folders = _subfolders(inner)
    return folders


def _are_splits(folders: dict[str, Tree], splits: dict[str, str]) -> bool:
    """`train/` may also be a class, beside `bus/` and `car/`; then it holds pictures, not folders."""
    training = [name for name, split in splits.items() if split == TRAIN and _holds_classes(folders[name])]
    if len(splits) == len(folders) > 1 and not any(map(_holds_classes, folders.values())):
        raise UserError(
            f"The folders {', '.join(splits)} hold pictures but no class folders: "
            "add a folder per class inside each, or give a CSV of labels."
        )
    others = [name for name in folders if name not in splits]
    if training and len(splits) == 1 and others:
        raise UserError(
            f"'{training[0]}' may be the training split or a class beside '{others[0]}': "
            "name the folder that holds the class folders as the source, or rename the class."
        )
    return bool(training) or (len(splits) == len(folders) > 0 and any(map(_holds_classes, folders.values())))


def _label_classes(folders: dict[str, Tree], split: str) -> None:
    for label, tree in folders.items():
        for row, parts in tree:
            row.label, row.status = ("", "no label") if label == UNSURE_FOLDER else (label, "ok")
            row.split = split or (split_named(parts[0]) if len(parts) > 1 else "")
