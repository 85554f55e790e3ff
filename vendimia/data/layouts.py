"""Infer classes and splits from a tree of folders, one level at a time."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from vendimia.data.names import (
    DECISIONS,
    UNSURE_FOLDER,
    is_document,
    label_key,
    letters,
    listed,
    split_named,
    split_within,
)
from vendimia.data.records import MIN_PER_CLASS, NO_LABEL, OK, SYSTEM_FILE, TEST, TRAIN, VAL, SourceFile
from vendimia.errors import UserError
from vendimia.listing import is_system_file

# Each file's row, with the part of its path that is not yet accounted for.
Tree = list[tuple[SourceFile, list[str]]]
# What a folder may be. Any other role is the status of the files that it leaves out.
WRAPPER, SPLIT, BATCH, CLASS = "wrapper", "split", "batch", "class"
Roles = dict[str, str]
NO_CLASS = "not in a class folder"

_GENERIC = re.compile(r"(all|jpeg)?(images?|imgs?)|data(set)?|jpe?g|png|files")
_BATCH = re.compile(
    r"([a-z0-9]+[-_ ])*(images?|imgs?|batch|part|lote?|shard|chunk|session|upload|export|folder|set|run|day|week)"
    r"([-_ ]?\d+|[-_ ][a-z])|\d{4}[-_.]?\d\d[-_.]?\d\d([-_ t].*)?|20\d\d[-_.]\d\d"
    r"|1\d\d(canon|nikon|apple|media|msdcf|andro|gopro|olymp|_fuji|_pana)"
)
_UNLABELLED = re.compile(r".*(un|not)labell?ed.*|unsorted|to(label|predict)|(single)?predict(ions?)?|inference")
DOCUMENTATION = {"docs", "doc", "documentation", "figures", "assets", "notebooks", "scripts", "annotations", "meta"}
_AS_CLASSES = "If they are the classes, add --set layout=classes."


@dataclass(frozen=True)
class Level:
    """The subfolders of one folder."""

    path: str
    folders: dict[str, Tree]
    chosen: str | None  # the setting `layout`
    is_in_split: bool

    def named(self, names: Sequence[str]) -> str:
        return listed([f"{self.path}{name}/" for name in names], 4)


def _is_container(name: str) -> bool:
    """Whether a folder's name, such as `images` or `batch_2`, says that it is no class."""
    return bool(_GENERIC.fullmatch(letters(name)) or _BATCH.fullmatch(name.casefold()))


def _wrapper(level: Level) -> Roles | None:
    """One folder around the classes, as archives have it, perhaps with held-out folders beside it."""
    held_out = [name for name in level.folders if split_named(name) in (VAL, TEST) and not level.is_in_split]
    rest = [name for name in level.folders if name not in held_out]
    deep = [n for n in rest if _holds_folders(level.folders[n]) and (level.is_in_split or not split_named(n))]
    if len(level.folders) == len(deep) == 1:
        return {deep[0]: WRAPPER}
    if level.chosen or len(deep) != 1 or len(_inner_names(level.folders[deep[0]])) < 2:
        return None
    if len(rest) == 1:
        return {deep[0]: WRAPPER} | dict.fromkeys(held_out, SPLIT)
    if len(rest) == 2 and not any(map(split_within, rest)):
        raise UserError(
            f"Of {level.named(rest)}, only one holds folders. If those are the classes, add --set "
            f"part={level.path}{deep[0]}. If the two are, add --set layout=classes."
        )
    return None


def _splits(level: Level) -> Roles | None:
    """`train/` may also be a class, beside `bus/` and `car/`; then it holds pictures, not folders."""
    worded = {split_within(name) for name in level.folders}
    split_of = split_within if TRAIN in worded and worded & {VAL, TEST} else split_named
    splits = [name for name in level.folders if split_of(name) and not level.is_in_split]
    others = [name for name in level.folders if name not in splits]
    deep = [name for name in splits if _holds_folders(level.folders[name])]
    if len(splits) > 1 and not others and not deep and not level.chosen:
        raise UserError(
            f"The folders {level.named(splits)} hold pictures but no class folders: "
            "add a folder per class inside each, or a table of labels."
        )
    training = [name for name in deep if split_of(name) == TRAIN]
    if len(splits) == 1 and training and others:
        if level.chosen:
            return None
        raise UserError(
            f"{level.named(training)} may be the training split or a class beside {level.named(others)}. "
            f"To read it alone, add --set part={level.path}{training[0]}. {_AS_CLASSES}"
        )
    if training or (deep and not others):
        return dict.fromkeys(splits, SPLIT) | dict.fromkeys(others, "outside the split folders")
    return None


def _batches(level: Level) -> Roles | None:
    """Several folders with the same classes inside. Only their names tell them from versions, or from classes."""
    inner = {name: _inner_names(tree) for name, tree in level.folders.items() if _holds_folders(tree)}
    inner = {name: names for name, names in inner.items() if names and not split_named(name)}
    counts = Counter(key for names in (*inner.values(), set(map(label_key, level.folders))) for key in names)
    shared = sorted(key for key, count in counts.items() if count > 1)
    holders = [name for name, names in inner.items() if names.intersection(shared) - {label_key(name)}]
    splits = dict.fromkeys(filter(split_named, level.folders), SPLIT)
    is_named_so = inner.keys() == level.folders.keys() - splits and all(_BATCH.fullmatch(n.casefold()) for n in inner)
    if inner and (level.chosen == "batches" or (is_named_so and not level.chosen)):
        flat = {name: CLASS if label_key(name) in shared else NO_CLASS for name in level.folders}
        held_out = {name: SPLIT for name in inner if split_within(name) in (VAL, TEST)}
        return flat | dict.fromkeys(inner, BATCH) | splits | held_out
    if holders and not level.chosen and (len(shared) > 1 or len(holders) == len(level.folders)):
        raise UserError(
            f"The names {listed(shared, 4)} recur inside {level.named(holders)}, so it is unclear which folders are "
            f"the classes. To read one version of the pictures, add --set part={level.path}{holders[0]}; to join "
            "batches, --set layout=batches; to take the outer folders as the classes, --set layout=classes."
        )
    return None


def _classes(level: Level) -> Roles:
    """A held-out split may lie among the classes: with their folders inside, or without labels."""
    roles, siblings = dict.fromkeys(level.folders, CLASS), set(map(label_key, level.folders))
    for name, tree in level.folders.items():
        is_held_out = split_named(name) in (VAL, TEST) and not level.is_in_split
        if is_held_out and _inner_names(tree) & siblings - {label_key(name)}:
            roles[name] = SPLIT
        elif (
            is_held_out
            and not level.chosen
            and len(roles) > 2
            and name.isascii()
            and letters(name) not in ("valid", "dev")
        ):
            roles[name] = NO_LABEL
    classes = [name for name, role in roles.items() if role == CLASS]
    doubtful = [name for name in classes if _is_container(name) or _has_documentation(name, level.folders[name])]
    if doubtful and len(classes) > 1 and not level.chosen:
        raise UserError(
            f"{level.named(doubtful)} may be where pictures are kept, not what they show. Add a table of labels, "
            f"or name the folder that holds the classes with --set part=FOLDER. {_AS_CLASSES}"
        )
    return roles


# The first that applies gives each folder of a level its role.
LAYOUTS: list[Callable[[Level], Roles | None]] = [_wrapper, _splits, _batches, _classes]


def read_folders(names: Sequence[str], chosen: str | None = None, part: str = "") -> tuple[list[SourceFile], str]:
    """A row for each path, all of which start with `part`, and the pattern that they follow."""
    rows = [SourceFile(file=name, status=SYSTEM_FILE if is_system_file(name) else NO_CLASS) for name in names]
    tree = [(row, row.file.removeprefix(part).split("/")) for row in rows if row.status == NO_CLASS]
    patterns = dict.fromkeys(_read_level(tree, part, part, "", chosen))
    _drop_unlabelled_splits(rows)
    return rows, f"folders, as {listed(list(patterns), 3)}"


def read_heap(names: Sequence[str], classes: Collection[str]) -> list[SourceFile]:
    """A picture has the label of the innermost folder whose `label_key` is in `classes`, unless `sort` put it there."""
    sorted_folders = tuple(name.removesuffix(DECISIONS) for name in names if name.rpartition("/")[2] == DECISIONS)
    rows = []
    for name in names:
        folders = [] if name.startswith(sorted_folders) else name.split("/")[:-1]
        label = next((folder for folder in reversed(folders) if label_key(folder) in classes), "")
        if is_system_file(name) or is_document(name):
            rows.append(SourceFile(file=name, status=SYSTEM_FILE if is_system_file(name) else "not a picture"))
        elif label:
            split = next(filter(None, (split_named(each) for each in folders if each != label)), "")
            rows.append(SourceFile(file=name, label=label, split=split))
        else:
            rows.append(SourceFile(file=name, status=NO_LABEL))
    return rows


def _read_level(tree: Tree, path: str, pattern: str, split: str, chosen: str | None) -> Iterator[str]:
    """Fill in the rows. Yields the pattern of each class folder's path."""
    folders = _subfolders(tree)
    for name, inner in list(folders.items()):
        if name == UNSURE_FOLDER or (not chosen and _UNLABELLED.fullmatch(letters(name))):
            for row, _ in folders.pop(name):
                row.status = NO_LABEL
        elif all(is_document(row.file) for row, _ in inner) or (_is_documentation(name, inner) and not chosen):
            del folders[name]
    if not folders:
        return
    roles = next(filter(None, (layout(Level(path, folders, chosen, bool(split))) for layout in LAYOUTS)))
    for name, inner in folders.items():
        if (role := roles[name]) == CLASS:
            for row, parts in inner:
                row.label, row.status = name, OK
                row.split = split or (split_named(parts[0]) if len(parts) > 1 else "")
            yield f"{pattern}CLASS/{'SPLIT/' * (not split and any(row.split for row, _ in inner))}"
        elif role in (WRAPPER, SPLIT, BATCH):
            below = f"{pattern}{name if role == WRAPPER else role.upper()}/"
            within = split_within(name) if role == SPLIT else split
            yield from _read_level(
                inner, f"{path}{name}/", below, within, "classes" if chosen and role == BATCH else chosen
            )
        else:
            for row, _ in inner:
                row.status = role


def _drop_unlabelled_splits(rows: Sequence[SourceFile]) -> None:
    """`test/test/` or `test/unknown/`, which loaders that need a class folder call for."""
    labels = defaultdict(set)
    for row in rows:
        if row.label:
            labels[row.split].add(label_key(row.label))
    training = labels[TRAIN] | labels[""]
    unlabelled = {split for split in (VAL, TEST) if training and len(labels[split]) == 1 and labels[split] - training}
    for row in rows:
        if row.split in unlabelled:
            row.label, row.split, row.status = "", "", NO_LABEL


def _subfolders(tree: Tree) -> dict[str, Tree]:
    folders: dict[str, Tree] = defaultdict(list)
    for row, parts in tree:
        if len(parts) > 1:
            folders[parts[0]].append((row, parts[1:]))
    return folders


def _holds_folders(tree: Tree) -> bool:
    return 2 * sum(len(parts) > 1 for _, parts in tree) > len(tree)


def _inner_names(tree: Tree) -> set[str]:
    """The first folders on the way down that could be classes."""
    paths = {tuple(parts[:-1]) for _, parts in tree}
    firsts = (next((name for name in path if not _is_no_class(name)), "") for path in paths)
    return set(map(label_key, firsts)) - {""}


def _is_no_class(name: str) -> bool:
    return bool(split_named(name) or _is_container(name) or re.fullmatch(r"(19|20)\d\d", name))


def _has_documentation(name: str, tree: Tree) -> bool:
    return letters(name) in DOCUMENTATION and any(is_document(row.file) for row, _ in tree)


def _is_documentation(name: str, tree: Tree) -> bool:
    """A folder with a name such as `docs`, and too few pictures for a class."""
    return letters(name) in DOCUMENTATION and sum(not is_document(row.file) for row, _ in tree) < MIN_PER_CLASS
