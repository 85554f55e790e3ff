"""Decide which files are used, and in which split. A pure function of the files and the ledger."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from vendimia.config.schema import Split
from vendimia.data.assignment import Group, Member, allowed_splits, assign, most_held_out
from vendimia.data.groups import Components, find_groups
from vendimia.data.ledger import Entry
from vendimia.data.links import EDITED_COPY, NEAR_COPY, RESAVED, Link
from vendimia.data.neighbours import close_hashes
from vendimia.data.records import (
    CONFLICT,
    HEAP,
    LABELLERS,
    MIN_PER_CLASS,
    MODEL,
    NO_LABEL,
    NONE,
    OK,
    PERSON,
    SAVED,
    SOURCE,
    SPLITS,
    TEST,
    TRAIN,
    VAL,
    Fingerprint,
    SourceFile,
)
from vendimia.errors import UserError
from vendimia.files import digest

LEAK = "leak"
LABELLED_ELSEWHERE = "labelled by a person"
_IN_SAVED_SET = f"{LEAK}: copy of a saved set's picture"


def place(
    files: Sequence[SourceFile],
    prints: Mapping[str, Fingerprint],
    links: Sequence[Link],
    ledger: Sequence[Entry],
    settings: Split,
    seed: int,
    names: Collection[str] | None = None,
) -> tuple[list[SourceFile], list[Entry]]:
    """The files with their group, split and status, and the entries to add to the ledger.

    A few-shot data set has its classes' `names`. Nothing is drawn for it, so it needs no ledger: every person's label
    trains unless the user held it out, and the pictures without a label are its heap.
    """
    is_heap = names is not None
    by_group, rows = is_heap or settings.by == "group", _with_problems(files, prints)
    for row in rows:
        if not by_group and row.labelled_by not in (MODEL, SAVED):
            row.split = row.group = ""
    saved = [row for row in rows if row.status == OK and row.labelled_by == SAVED]
    own = [row for row in rows if row.labelled_by != SAVED]
    declared, all_declared, hashes = _declared_pairs(own), _declared_pairs(rows), {row.hash for row in own}
    for row in own if is_heap else ():
        if row.status == OK and row.labelled_by == MODEL:
            row.status = "model-labelled, which a few-shot model does not learn from"
    members = _one_per_picture([row for row in own if row.label], links)
    members = members if is_heap else _without_small_classes(members)

    known = {entry.hash: entry for entry in ledger if entry.by == settings.by and not is_heap}
    for content, member in members.items():
        if is_heap:
            member.split = member.declared or TRAIN
        # The user moves a picture by declaring another split than before.
        if (entry := known.get(content)) and (member.declared in ("", entry.declared) or member.is_guess):
            member.split = entry.split
    users = {content for content, member in members.items() if member.declared in (VAL, TEST)}
    # A saved set's picture joins no groups together, or saving it would change what is learnt.
    inner = [link for link in links if link.first in hashes and link.second in hashes]
    roots = find_groups(inner, declared, allowed_splits(list(members.values())), users)
    outer = [(link.first, link.second) for link in links if link.first not in hashes or link.second not in hashes]
    kin = Components([*((content, roots[content]) for content in hashes), *outer, *all_declared] if saved else ())
    training = {kin[content] for content, member in members.items() if member.split == TRAIN and not is_heap}
    reserved = {kin[row.hash]: row for row in saved if kin[row.hash] not in training}
    groups: dict[str, Group] = defaultdict(list)
    for content, member in members.items():
        if kin[content] in reserved and content not in known:  # whichever of the two came first stays
            member.row.status, member.row.twin = _IN_SAVED_SET, reserved[kin[content]].file
        else:
            groups[roots[content]].append(member)
    placed = [member for group in groups.values() for member in group]
    departed = [entry for content, entry in known.items() if content not in members] if by_group else []
    predecessors = _predecessors([each for each in placed if not each.split], departed, prints, settings.near_copies)
    if is_heap:
        _write_heap(own, members, roots, lambda content: reserved.get(kin[content]))
    else:
        assign(list(groups.values()), predecessors, settings, seed)

    _write_groups(rows, groups, roots, members, links)
    classes = {
        *(() if names is None else (*names, NONE)),
        *(member.row.label for member in members.values() if member.row.status == OK),
    }
    _write_saved(saved, placed, kin, members, classes)
    entries = [
        Entry(
            hash=member.row.hash,
            split=member.split,
            by=settings.by,
            declared=member.declared,
            group=" ".join(sorted(map(digest, member.declared_groups))),
            dhash=prints[member.row.hash].dhash.hex(),
        )
        for member in (() if is_heap else placed)
        if member.row.status == OK or not member.is_guess  # or a person's later label would find it "in training"
        if not (entry := known.get(member.row.hash))
        or member.split != entry.split
        or (member.declared not in ("", entry.declared) and not member.is_guess)
    ]
    return rows, entries


def describe_moves(ledger: Sequence[Entry], entries: Sequence[Entry]) -> list[str]:
    """A sentence for each way in which Vendimia moved pictures that had a split."""
    before = {(entry.hash, entry.by): entry for entry in ledger}
    moved = Counter(
        entry.split == TRAIN
        for entry in entries
        if (old := before.get((entry.hash, entry.by))) and entry.declared in ("", old.declared)
    )
    sentences = {
        True: "held-out pictures now train, as they are corrections or their groups turned out to straddle splits.",
        False: "pictures changed split in whole groups, drawn anew because too little stayed held out.",
    }
    return [f"{moved[key]:,} {sentence}" for key, sentence in sentences.items() if moved[key]]


def check_splits(rows: Sequence[SourceFile]) -> None:
    used = Counter((row.label, row.split) for row in rows if row.status == OK and row.split in SPLITS)
    advice = "add more different pictures; if they all look alike by nature, set split.near_copies to false"
    for label in sorted({label for label, _ in used}):
        if not used[label, TRAIN]:
            raise UserError(f"The class '{label}' has no pictures left for training: put some there, or {advice}.")
    for split in SPLITS:
        if len({label for label, where in used if where == split}) < (2 if split == VAL else 1):
            raise UserError(f"Too few independent groups of pictures are left to fill the {split} split: {advice}.")


def _with_problems(files: Sequence[SourceFile], prints: Mapping[str, Fingerprint]) -> list[SourceFile]:
    rows = [replace(row) for row in files]
    for row in rows:
        if row.status == OK and prints[row.hash].problem:
            row.status = f"unreadable: {prints[row.hash].problem}"
    return rows


def _declared_pairs(rows: Sequence[SourceFile]) -> list[tuple[str, str]]:
    first: dict[str, str] = {}
    return [(row.hash, first.setdefault(row.group, row.hash)) for row in rows if row.group and row.status == OK]


def _one_per_picture(rows: list[SourceFile], links: Sequence[Link]) -> dict[str, Member]:
    """The file that stands for each picture, by its hash. The others get the status that says why they do not.

    A re-saved copy under another label counts as the same picture, so the two labels meet as those of exact copies do.
    """
    copies, pictures_of = defaultdict(list), Components((e.first, e.second) for e in links if e.kind == RESAVED)
    for row in rows:
        if row.status == OK:
            copies[pictures_of[row.hash]].append(row)
    pictures = {}
    for _, same in sorted(copies.items()):
        authority = min((row.labelled_by for row in same), key=LABELLERS.index)
        deciding = [row for row in same if row.labelled_by == authority]
        if len({row.label for row in deciding}) > 1:
            for row in same:
                row.twin = next(other.file for other in deciding if other.label != row.label)
                row.status = CONFLICT
            continue
        declared = most_held_out([row.split for row in same if row.labelled_by in (SOURCE, authority)])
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
        is_correction = authority == PERSON and not kept.drawn and all(row.labelled_by != SOURCE for row in same)
        pictures[kept.hash] = Member(kept, declared, tuple({row.group for row in same} - {""}), is_correction)
    return pictures


def _without_small_classes(pictures: dict[str, Member]) -> dict[str, Member]:
    """A class that only feedback knows is left out until it has enough pictures. Its labels stay stored."""
    rows = [picture.row for picture in pictures.values()]
    sizes = Counter(row.label for row in rows if row.labelled_by != MODEL)
    in_source = {row.label for row in rows if row.labelled_by == SOURCE}
    for row in rows:
        if row.label not in in_source and sizes[row.label] < MIN_PER_CLASS:
            row.status = f"its class has fewer than {MIN_PER_CLASS} pictures"
    return {content: picture for content, picture in pictures.items() if picture.row.status == OK}


def _predecessors(
    new: list[Member], departed: list[Entry], prints: Mapping[str, Fingerprint], near_copies: bool
) -> dict[str, str]:
    """The split of a removed picture that a new one resembles: a champion may have trained on it."""
    by_group = {name: entry.split for entry in departed for name in entry.group.split()}
    splits = {p.row.hash: by_group[key] for p in new for key in map(digest, p.declared_groups) if key in by_group}
    if departed and near_copies:
        dhashes = [prints[picture.row.hash].dhash for picture in new] + [bytes.fromhex(e.dhash) for e in departed]
        for i, j in sorted({(min(pair), max(pair)) for pairs in close_hashes(dhashes) for pair in pairs.tolist()}):
            if i < len(new) <= j:
                splits.setdefault(new[i].row.hash, departed[j - len(new)].split)
    return splits


def _write_heap(
    rows: Sequence[SourceFile],
    members: Mapping[str, Member],
    roots: Components,
    saved_twin: Callable[[str], SourceFile | None],
) -> None:
    """Each picture that has no label joins the heap once, unless it is a copy of a saved set's."""
    first: dict[str, SourceFile] = {}
    for row in (row for row in rows if row.hash and not row.status.startswith("unreadable")):
        row.group = roots[row.hash][:12]
        if row.status != OK or row.label:
            continue
        twin = members[row.hash].row if row.hash in members else first.setdefault(row.hash, row)
        if twin is not row:
            row.status, row.twin = LABELLED_ELSEWHERE if twin.labelled_by == PERSON else "duplicate", twin.file
        elif saved := saved_twin(row.hash):
            row.status, row.twin = _IN_SAVED_SET, saved.file
        else:
            row.status, row.split = NO_LABEL, HEAP


def _write_groups(
    rows: Sequence[SourceFile],
    groups: Mapping[str, Group],
    roots: Components,
    members: Mapping[str, Member],
    links: Sequence[Link],
) -> None:
    copies = Components((link.first, link.second) for link in links if link.kind in (NEAR_COPY, RESAVED, EDITED_COPY))
    for group in groups.values():
        _write_group(group, copies)
    for row in rows:
        if row.status != OK and row.hash in members and row.labelled_by != SAVED:
            row.split = row.split if row.status.startswith(LEAK) else members[row.hash].split
        if row.labelled_by != SAVED and (mates := groups.get(roots[row.hash])):
            row.group = mates[0].row.group


def _write_group(group: Group, copies: Components) -> None:
    """Write a group into its rows. It straddles only a user's own split, and then the training side is left out."""
    split = most_held_out([member.split for member in group if not member.is_guess]) or TRAIN
    name = min((name for member in group for name in member.declared_groups), default=group[0].row.hash[:12])
    kept = {copies[each.row.hash]: each for each in reversed(group) if each.split == split}
    for member in group:
        row = member.row
        row.group, row.split = name, member.split
        if member.is_guess and member.split != TRAIN:
            row.status = "model-labelled, but held out before"
        elif member.split != split:
            twin = kept.get(copies[row.hash])
            row.status = f"{LEAK}: {'near-copy of' if twin else 'same group as'} a {split} picture"
            row.twin = (twin or next(iter(kept.values()))).row.file


def _write_saved(
    saved: Sequence[SourceFile],
    placed: Sequence[Member],
    kin: Components,
    members: Mapping[str, Member],
    classes: Collection[str],
) -> None:
    """A saved set's picture is scored unless its group trains, or its class is not one of today's."""
    families = defaultdict(list)
    for member in placed if saved else ():
        families[kin[member.row.hash]].append(member.row)
    for row in saved:
        mates = families[kin[row.hash]]
        if row.hash in members and members[row.hash].row.labelled_by == PERSON:
            row.label = members[row.hash].row.label
        row.group = mates[0].group if mates else row.group or kin[row.hash][:12]
        if twin := next((mate for mate in mates if mate.split == TRAIN and mate.status == OK), None):
            row.status, row.twin = "in a saved set, but has a copy in training", twin.file
        elif row.label not in classes:
            row.status = "in a saved set, but of no known class"
