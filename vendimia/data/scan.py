"""List and validate a source before any stage runs."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vendimia import progress, storage
from vendimia.config.schema import Dataset
from vendimia.data import feedback, forgotten, saved_sets
from vendimia.data.forgotten import FORGOTTEN
from vendimia.data.names import label_key, named_classes, tidy, usual_spellings
from vendimia.data.naming import Naming
from vendimia.data.overview import Overview
from vendimia.data.records import (
    MIN_PER_CLASS,
    MODEL,
    NO_LABEL,
    NONE,
    OK,
    SAVED,
    SOURCE,
    SYSTEM_FILE,
    TEST,
    VAL,
    SourceFile,
)
from vendimia.data.sources import Found, Source, list_source
from vendimia.errors import UserError
from vendimia.files import digest, digest_of_rows, file_hash, read_json, write_text
from vendimia.images.decode import MAX_BYTES, TOO_LARGE
from vendimia.layout import Workspace
from vendimia.parallel import chunks, ordered_map

MAX_SHRINK = 0.3


@dataclass(frozen=True)
class Scan:
    found: list[Found]
    is_heap: bool
    forgotten: Collection[str] = ()
    naming: Naming = field(default_factory=Naming)

    @property
    def summary(self) -> dict[str, Any]:
        """The entry of inputs.json. It is the same on every machine that sees the same pictures."""
        rows = [entry.row for entry in self.found]
        pictures = {row.hash or row.etag for row in rows if row.status == OK and row.labelled_by == SOURCE}
        pictures.update(row.file for row in rows if self.is_heap and row.status == NO_LABEL)
        # DVC gives up on a folder that holds a broken link or a file that it may not read.
        hashable = all(entry.listed.size >= 0 and "permission" not in entry.row.status for entry in self.found)
        hashable &= not any(row.file.endswith(".dvcignore") or "\\" in row.file for row in rows)
        # An object store's picture shows its hash only as it is ingested.
        unseen = sorted(self.forgotten) if any(row.etag for row in rows) else []
        content = digest(digest_of_rows(rows), *unseen)
        return {"digest": content, "pictures": len(pictures), "hashable": hashable, **self.naming.record}


def inspect(workspace: Workspace, name: str, dataset: Dataset, scratch: Path) -> Source:
    """The source with its feedback and saved sets, checked as far as the names allow. No picture is opened."""
    source = list_source(dataset, workspace.root, scratch)
    found = source.found
    for entry in found if dataset.is_few_shot else ():
        entry.row.status = OK if entry.row.status == NO_LABEL else entry.row.status  # so that it is ingested
    _check_found(found, dataset)
    paths = workspace.dataset(name)
    in_source = {*usual_spellings(entry.row.label for entry in found).values(), *dataset.classes} - {""}
    naming = replace(Naming.of(workspace, name, dataset), in_source=in_source)
    naming.check_last_change()
    found += feedback.listing(paths.feedback, naming) + saved_sets.listing(paths.saved_sets, naming)
    _name_groups(found, dataset.group_pattern)
    found.sort(key=lambda entry: (entry.row.file, entry.row.label))
    for entry in found:
        if entry.row.status == OK and not 0 < entry.listed.size <= MAX_BYTES:
            size = entry.listed.size
            entry.row.status = f"unreadable: {'no such file' if size < 0 else TOO_LARGE if size else 'empty file'}"
    _name_classes(rows := [entry.row for entry in found], dataset)
    if not dataset.is_few_shot:
        check_classes(rows)
        if dataset.split.by == "group":
            _check_trainable(rows)
    return replace(source, naming=naming)


def scan(
    workspace: Workspace, name: str, dataset: Dataset, *, announce: bool = False, forgetting: Collection[str] = ()
) -> Scan:
    """With `forgetting`, as it would be without those pictures too."""
    scratch = workspace.state / "sources" / name
    source = inspect(workspace, name, dataset, scratch / "unpacked")
    if announce:
        unused = source.naming.unused(entry.row.label for entry in source.found)
        for line in (*Overview.of(source, dataset).lines(name), *unused):
            progress.say(line)
    source.unpack()
    _identify(source.found, scratch)
    gone = forgotten.hashes(workspace) | set(forgetting)
    for entry in source.found:
        if entry.row.status == OK and entry.row.hash in gone:
            entry.row.status = FORGOTTEN
            if not forgetting and Path(entry.location).is_relative_to(scratch):
                forgotten.bury(Path(entry.location), entry.row.hash)
    if not dataset.is_few_shot:
        check_classes([entry.row for entry in source.found])
    return Scan(source.found, bool(dataset.classes), gone, source.naming)


def check_not_shrunk(name: str, before: int, now: int) -> None:
    if now < (1 - MAX_SHRINK) * before:
        raise UserError(
            f"The source of '{name}' has {now:,} pictures where it had {before:,}: check that all of it is there, "
            "or run once with --accept-shrink."
        )


def check_classes(rows: Sequence[SourceFile]) -> None:
    pictures = defaultdict(set)
    for row in rows:
        if row.status == OK and row.labelled_by not in (MODEL, SAVED):
            pictures[row.label].add(row.hash or row.etag or row.file)
    if len(pictures) < 2:
        have = f"only the class '{next(iter(pictures))}'" if pictures else "no usable picture"
        raise UserError(f"The source has {have}; a classifier needs at least two classes to tell apart.")
    # A class that only feedback knows is left out until it has enough pictures: see `split.place`.
    in_source = {row.label for row in rows if row.status == OK and row.labelled_by == SOURCE}
    for label, hashes in sorted(pictures.items()):
        if label in in_source and len(hashes) < MIN_PER_CLASS:
            file = next(row.file for row in rows if row.label == label and row.status == OK)
            raise UserError(
                f"The class '{label}' has only {len(hashes)} usable picture{'s' * (len(hashes) > 1)} and needs at "
                f"least {MIN_PER_CLASS} different ones, for training, validation and test. "
                f"Check the label of {file}, add pictures, remove the class, or start with few labels by --classes."
            )


def _check_trainable(rows: Sequence[SourceFile]) -> None:
    used = [row for row in rows if row.status == OK and row.labelled_by != SAVED]
    trainable = {row.label for row in used if row.split not in (VAL, TEST)}
    if stray := next((row for row in used if row.label not in trainable), None):
        raise UserError(
            f"The class '{stray.label}' has only held-out pictures, such as {stray.file}: add some for training, "
            "or give it another class's name with the setting 'rename'."
        )


def _check_found(found: list[Found], dataset: Dataset) -> None:
    usable, source = (OK, NO_LABEL) if dataset.classes else (OK,), dataset.source
    labelled = [entry for entry in found if entry.row.status in usable]
    if not any(entry.row.status != SYSTEM_FILE for entry in found):
        raise UserError(f"The source {source} is empty; if it is on a drive, check that it is mounted.")
    if not labelled and dataset.classes:
        raise UserError(f"The source {source} has no pictures.")
    if not labelled:
        raise UserError(
            f"The source {source} has no labelled pictures: give each class a folder, add a table, or start from the "
            "classes' names with --classes."
        )
    missing = [entry for entry in labelled if entry.listed.size < 0]
    if len(missing) > MAX_SHRINK * len(labelled):
        raise UserError(
            f"{len(missing):,} of the {len(labelled):,} files that {source} names do not exist, such as "
            f"'{missing[0].row.file}'. Pictures are looked for in and below the table's folder."
        )


def _name_groups(found: list[Found], pattern: str | None) -> None:
    spellings = usual_spellings(entry.row.group for entry in found)
    for entry in found:
        entry.row.group = spellings[label_key(entry.row.group)]
    if pattern is None:
        return
    named = [(entry.row, group_by_pattern(pattern, entry.row)) for entry in found]
    if not any(group for _, group in named):
        raise UserError(f"group_pattern '{pattern}' matches no file, such as {found[0].row.file}.")
    for row, group in named:
        row.group = row.group or group


def group_by_pattern(pattern: str, row: SourceFile) -> str:
    """A correction's path is not the user's, so it is tried as its bare name, and as that in its class's folder."""
    name = Path(row.file).name
    paths = {SOURCE: [row.file], SAVED: row.file.split("/", 2)[2:]}.get(row.labelled_by, [name, f"{row.label}/{name}"])
    match = next(filter(None, (re.search(pattern, path) for path in paths)), None)
    return "/".join(filter(None, match.groups())) or match[0] if match else ""


def _name_classes(rows: list[SourceFile], dataset: Dataset) -> None:
    new_names = {label_key(old): tidy(new) for old, new in dataset.rename.items()}
    for row in rows:
        if row.labelled_by == SOURCE:  # stored labels are in today's names already
            row.label = new_names.get(label_key(row.label), row.label)
    spellings = usual_spellings(row.label for row in rows)
    spellings |= usual_spellings(row.label for row in rows if row.labelled_by == SOURCE)
    spellings |= usual_spellings([NONE, *named_classes(dataset)]) if dataset.classes else {}
    spellings |= usual_spellings(new_names.values())
    for row in rows:
        row.label = spellings[label_key(row.label)]


def _identify(found: list[Found], scratch: Path) -> None:
    """Hash local files, but only those that changed since the last scan."""
    cache = scratch / "hashes.json"
    known: dict[str, str] = read_json(cache) if cache.exists() else {}

    keys = [hashlib.sha256(os.fsencode(f"{e.location} {e.listed.stamp}")).hexdigest()[:20] for e in found]
    unknown = []
    for key, entry in zip(keys, found, strict=True):
        if entry.row.status == OK and storage.is_url(entry.location):
            entry.row.etag = entry.listed.stamp
        elif entry.row.status == OK:
            entry.row.hash = known.get(key, "")
            if not entry.row.hash:
                unknown.append(entry)

    def identify(entries: list[Found]) -> None:
        for entry in entries:
            try:
                entry.row.hash = forgotten.buried(path := Path(entry.location), entry.listed.size) or file_hash(path)
            except PermissionError:
                entry.row.status = "unreadable: permission denied"

    list(ordered_map(identify, chunks(unknown, 64)))
    hashes = {key: entry.row.hash for key, entry in zip(keys, found, strict=True) if entry.row.hash}
    if hashes != known:
        write_text(cache, json.dumps(hashes))
