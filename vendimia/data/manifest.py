"""The manifest for people: as CSV, and in a few sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TextIO

from vendimia.data.records import HEAP, NO_LABEL, NONE, OK, SAVED, SPLITS, TEST, TRAIN, VAL, SourceFile
from vendimia.data.shards import Pictures
from vendimia.data.split import LABELLED_ELSEWHERE, LEAK
from vendimia.tables import write_csv

COLUMNS = ("file", "hash", "label", "group", "split", "repeats", "status")


def write_manifest(stream: TextIO, rows: Sequence[SourceFile]) -> None:
    write_csv(stream, COLUMNS, ([getattr(row, column) for column in COLUMNS] for row in rows))


def describe_levels(rows: Sequence[SourceFile], pictures: Pictures) -> Iterator[str]:
    """How pictures of over 8 bits are scaled, and whether some seem to come from a camera of another depth."""
    for kind, (black, white) in pictures.rendering.levels.items():
        extents = ((row.file, pictures.extents.get(row.hash)) for row in rows if row.status == OK or row.split == HEAP)
        highs = sorted((each[1][1], file) for file, each in extents if each and each[0] == kind)
        sentence = (
            f"Pictures with {kind} values of over 8 bits are read with {black:,g} as black and {white:,g} as white."
        )
        if dark := [file for high, file in highs if high - black <= (white - black) / 16]:
            sentence += f" {len(dark):,} are then nearly black, such as {dark[0]}; the brightest is {highs[-1][1]}."
        if bright := [file for high, file in highs if high - black > 2 * (white - black)]:
            sentence += f" {len(bright):,} are far brighter, such as {bright[-1]}."
        yield sentence + " If their depths differ, convert them to one." * bool(dark or bright)


def summarise_heap(rows: Sequence[SourceFile]) -> list[str]:
    used = [row for row in rows if row.labelled_by != SAVED and (row.status == OK or row.split == HEAP)]
    labelled, groups = sum(row.status == OK for row in used), len({row.group for row in used})
    others = Counter(row.status.split(":")[0] for row in rows if row.status not in (OK, NO_LABEL, LABELLED_ELSEWHERE))
    return [
        f"{len(used):,} pictures in {groups:,} groups of copies or of one subject. {labelled:,} have a label.",
        *[f"Left out: {', '.join(f'{count:,} {why}' for why, count in others.most_common())}."] * bool(others),
    ]


def summarise(rows: Sequence[SourceFile]) -> list[str]:
    unscored = Counter(row.status for row in rows if row.labelled_by == SAVED and row.status != OK)
    rows = [row for row in rows if row.labelled_by != SAVED]
    used = [row for row in rows if row.status == OK]
    sizes = Counter(row.split for row in used)
    labels = {row.label for row in used}
    shares = ", ".join(f"{sizes[split]:,} {split}" for split in SPLITS)
    sentences = [f"{len(used):,} of {len(rows):,} files are used, in {len(labels)} classes: {shares}."]

    if shared := [size for size in Counter(row.group for row in used).values() if size > 1]:
        sentences.append(
            f"{sum(shared):,} of them are in {len(shared):,} groups of copies or of one subject, each within one "
            f"split. The largest has {max(shared):,}."
        )

    split_of = {row.file: row.split for row in used}
    for split in (TEST, VAL):
        leaks = [row for row in rows if row.status.startswith(LEAK) and row.status.endswith(f" {split} picture")]
        if leaks:
            groups = {row.group for row in leaks}
            exposed = sum(row.group in groups for row in used if split_of[row.file] == split)
            sentences.append(
                f"{exposed:,} of the {sizes[split]:,} {split} pictures have a near-copy or a group mate on the "
                f"training side. Those copies are left out: {len(leaks):,} in all."
            )
    told = tuple(f" {split} picture" for split in (TEST, VAL))
    others = Counter(row.status.split(":")[0] for row in rows if row.status != OK and not row.status.endswith(told))
    if others:
        sentences.append(f"Left out: {', '.join(f'{count:,} {why}' for why, count in others.most_common())}.")

    sentences += [f"Not scored: {count:,} {why}." for why, count in unscored.items()]

    for split in (VAL, TEST):
        if absent := sorted(labels - {NONE} - {row.label for row in used if row.split == split}):
            sentences.append(f"The {split} split has no pictures of {', '.join(absent)}, so it cannot score them.")
    before = Counter(row.label for row in used if row.split == TRAIN)
    after = Counter(row.label for row in used if row.split == TRAIN for _ in range(row.repeats))
    if raised := [
        f"{label} {count:,} → {after[label]:,}" for label, count in sorted(before.items()) if after[label] > count
    ]:
        more = f" and {len(raised) - 6} more" if len(raised) > 6 else ""
        sentences.append(f"Oversampled for training: {', '.join(raised[:6])}{more}.")
    return sentences
