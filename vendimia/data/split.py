"""Decide which files are used, and in which split. A pure function of the files and the ledger."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from vendimia.config.schema import Split
from vendimia.data.duplicates import Groups, close_pairs
from vendimia.data.ledger import Entry
from vendimia.data.records import (
    LABELLERS,
    MIN_PER_CLASS,
    MODEL,
    OK,
    SOURCE,
    SPLITS,
    TRAIN,
    VAL,
    Fingerprint,
    SourceFile,
)
from vendimia.errors import UserError
from vendimia.files import digest
from vendimia.images.fingerprint import look_alike

LEAK = "leak"


@dataclass
class _Picture:
    """One content hash, with the file that stands for it."""

    row: SourceFile
    declared: str
    declared_groups: set[str]
    split: str = ""
    near_copies: list["_Picture"] = field(default_factory=list)


def place(
    files: Sequence[SourceFile], prints: Mapping[str, Fingerprint], ledger: Sequence[Entry], settings: Split, seed: int
) -> tuple[list[SourceFile], list[Entry]]:
    """The files with their group, split and status, and the entries to add to the ledger."""
    by_group = settings.by == "group"
    rows = [replace(row) for row in files]
    for row in rows:
        if row.status == OK and prints[row.hash].problem:
            row.status = f"unreadable: {prints[row.hash].problem}"
        if not by_group and row.labelled_by != MODEL:
            row.split = row.group = ""
    pictures = _without_small_classes(_one_per_hash(rows))
    groups = _grouped(pictures, prints, near_copies=by_group and settings.near_copies)

    known = {entry.hash: entry for entry in ledger if entry.by == settings.by}
    for content, picture in pictures.items():
        entry = known.get(content)
        # Only the user moves a picture, by declaring another split than before.
        if entry and (picture.declared in ("", entry.declared) or picture.row.labelled_by == MODEL):
            picture.split = entry.split
    new = [picture for picture in pictures.values() if not picture.split]
    departed = [entry for content, entry in known.items() if content not in pictures] if by_group else []
    _assign(groups, _predecessors(new, departed, prints, settings.near_copies), settings, seed)

    for members in groups:
        _write_group(members)
    for row in rows:
        if row.status != OK and row.hash in pictures:
            row.group = pictures[row.hash].row.group
            row.split = row.split if row.status.startswith(LEAK) else pictures[row.hash].split
    entries = [
        Entry(
            hash=picture.row.hash,
            split=picture.split,
            by=settings.by,
            declared=picture.declared,
            group=" ".join(sorted(map(digest, picture.declared_groups))),
            dhash=prints[picture.row.hash].dhash.hex(),
        )
        for picture in new
    ]
    return rows, entries


def check_splits(rows: Sequence[SourceFile]) -> None:
    used = Counter((row.label, row.split) for row in rows if row.status == OK)
    advice = "add more different pictures; if they all look alike by nature, set split.near_copies to false"
    for label in sorted({label for label, _ in used}):
        if not used[label, TRAIN]:
            raise UserError(f"The class '{label}' has no pictures left for training: put some there, or {advice}.")
    for split in SPLITS:
        if len({label for label, where in used if where == split}) < (2 if split == VAL else 1):
            raise UserError(f"Too few independent groups of pictures are left to fill the {split} split: {advice}.")


def _held_out(splits: Sequence[str]) -> str:
    """Where splits meet, test wins over validation, and validation over training."""
    return max(filter(None, splits), key=SPLITS.index, default="")


def _one_per_hash(rows: list[SourceFile]) -> dict[str, _Picture]:
    copies = defaultdict(list)
    for row in rows:
        if row.status == OK:
            copies[row.hash].append(row)
    pictures = {}
    for content, same in sorted(copies.items()):
        authority = min((row.labelled_by for row in same), key=LABELLERS.index)
        deciding = [row for row in same if row.labelled_by == authority]
        if len({row.label for row in deciding}) > 1:
            for row in same:
                row.twin = next(other.file for other in deciding if other.label != row.label)
                row.status = "conflicting labels"
            continue
        declared = _held_out([row.split for row in same if row.labelled_by in (SOURCE, authority)])
        kept = next((row for row in deciding if row.split == declared), deciding[0])
        for row in same:
            if row is not kept:
                row.twin = kept.file
                if row.label != kept.label:
                    row.status = f"relabelled by the {authority}" if authority == SOURCE else "relabelled by a person"
                elif row.split not in ("", declared) and row.labelled_by == SOURCE:
                    row.status = f"{LEAK}: copy of a {declared} picture"
                else:
                    row.status = "duplicate"
        pictures[content] = _Picture(kept, declared, {row.group for row in same} - {""})
    return pictures


def _without_small_classes(pictures: dict[str, _Picture]) -> dict[str, _Picture]:
    """A class that only feedback knows is left out until it has enough pictures. Its labels stay stored."""
    rows = [picture.row for picture in pictures.values()]
    sizes = Counter(row.label for row in rows if row.labelled_by != MODEL)
    in_source = {row.label for row in rows if row.labelled_by == SOURCE}
    for row in rows:
        if row.label not in in_source and sizes[row.label] < MIN_PER_CLASS:
            row.status = f"its class has fewer than {MIN_PER_CLASS} pictures"
    return {content: picture for content, picture in pictures.items() if picture.row.status == OK}


def _grouped(
    pictures: dict[str, _Picture], prints: Mapping[str, Fingerprint], *, near_copies: bool
) -> list[list[_Picture]]:
    groups = Groups()
    first_of: dict[str, str] = {}
    for content, picture in pictures.items():
        for name in picture.declared_groups:
            groups.join(content, first_of.setdefault(name, content))
    hashes = list(pictures) if near_copies else []
    for i, j in close_pairs([prints[content].dhash for content in hashes]):
        a, b = pictures[hashes[i]], pictures[hashes[j]]
        # In a burst of a thousand alike frames, most pairs add nothing.
        settled = a.declared == b.declared and groups.of(hashes[i]) == groups.of(hashes[j])
        thumbnails = prints[hashes[i]].thumbnail, prints[hashes[j]].thumbnail
        # Where the labels differ, a small difference is likely to be the very subject.
        if not settled and look_alike(*thumbnails, closely=a.row.label != b.row.label):
            groups.join(hashes[i], hashes[j])
            a.near_copies.append(b)
            b.near_copies.append(a)
    members = defaultdict(list)
    for content, picture in pictures.items():
        members[groups.of(content)].append(picture)
    return list(members.values())


def _predecessors(
    new: list[_Picture], departed: list[Entry], prints: Mapping[str, Fingerprint], near_copies: bool
) -> dict[str, str]:
    """The split of a removed picture that a new one resembles: a champion may have trained on it."""
    by_group = {name: entry.split for entry in departed for name in entry.group.split()}
    splits = {p.row.hash: by_group[key] for p in new for key in map(digest, p.declared_groups) if key in by_group}
    if departed and near_copies:
        dhashes = [prints[picture.row.hash].dhash for picture in new] + [bytes.fromhex(e.dhash) for e in departed]
        for i, j in close_pairs(dhashes):
            if i < len(new) <= j:
                splits.setdefault(new[i].row.hash, departed[j - len(new)].split)
    return splits


def _assign(groups: list[list[_Picture]], predecessors: dict[str, str], settings: Split, seed: int) -> None:
    """Give new pictures a split: the user's, else their group's, else the one that their class lacks most."""
    everyone = [picture for members in groups for picture in members]
    # Training pictures are carved into a split only if the user has not supplied that split.
    carvable = [split for split in SPLITS if split == TRAIN or all(p.declared != split for p in everyone)]

    def choices(picture: _Picture) -> Sequence[str]:
        if picture.row.labelled_by == MODEL:
            return [TRAIN]
        return carvable if picture.declared == TRAIN else [picture.declared] if picture.declared else SPLITS

    def put(members: list[_Picture], split: str) -> None:
        for picture in members:
            picture.split = picture.split or (split if split in choices(picture) else choices(picture)[0])

    free = []
    for members in groups:
        fixed = [p.split or (choices(p)[0] if len(choices(p)) == 1 else "") for p in members]
        inherited = [predecessors[p.row.hash] for p in members if p.row.hash in predecessors]
        if split := _held_out(fixed) or min(inherited, key=SPLITS.index, default=""):
            put(members, split)
        else:
            free.append(members)

    counted = [picture for picture in everyone if picture.row.labelled_by != MODEL]
    totals = Counter(picture.row.label for picture in counted)
    filled = Counter((picture.row.label, picture.split) for picture in counted)
    for members in sorted(free, key=lambda members: (-len(members), digest(seed, members[0].row.hash))):
        labels = [picture.row.label for picture in members]
        fullness = {
            split: sum(filled[label, split] / totals[label] for label in labels) / getattr(settings, split)
            for split in min(map(choices, members), key=len)
        }
        split = min(fullness, key=fullness.__getitem__)
        put(members, split)
        filled.update((label, split) for label in labels)


def _write_group(members: list[_Picture]) -> None:
    """Write a group into its rows, and leave out those on the training side of a leak."""
    people = [picture for picture in members if picture.row.labelled_by != MODEL]
    split = _held_out([picture.split for picture in people]) or TRAIN
    name = min((name for p in members for name in p.declared_groups), default=members[0].row.hash[:12])
    for picture in members:
        row = picture.row
        row.group, row.split = name, picture.split
        if row.labelled_by == MODEL and picture.split != TRAIN:
            row.status = "model-labelled, but held out before"
        elif picture.split != split:
            twin = next((other for other in picture.near_copies if other.split == split), None)
            row.status = f"{LEAK}: {'near-copy of' if twin else 'same group as'} a {split} picture"
            row.twin = (twin or next(other for other in members if other.split == split)).row.file
