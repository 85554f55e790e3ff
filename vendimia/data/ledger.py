"""The append-only record of which split each picture was given."""

import csv
import sys
from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import chain
from operator import attrgetter
from pathlib import Path

from vendimia.errors import UserError
from vendimia.files import atomic

HEADER = "# Vendimia split ledger, format 1"


@dataclass(frozen=True, kw_only=True, slots=True)
class Entry:
    """The last entry for a hash holds."""

    hash: str
    split: str
    by: str = "group"  # the split by photo keeps its own entries
    declared: str = ""  # the split that the source gave the picture at the time
    # These two let a picture's successors follow it after it has left the source.
    group: str = ""
    dhash: str = ""


def read_ledger(path: Path) -> list[Entry]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8") as lines:
        if lines.readline().rstrip("\n") != HEADER:
            raise UserError(f"{path} does not start with '{HEADER}': restore it from Git, or upgrade Vendimia.")
        entries = []
        for number, row in enumerate(csv.DictReader(lines), 3):
            if None in row or None in row.values() or row.get("split") not in ("train", "val", "test"):
                raise UserError(f"{path}, line {number} is damaged: restore the file from Git.")
            entries.append(Entry(**{key: sys.intern(value) for key, value in row.items()}))
    return entries


def write_ledger(path: Path, entries: Iterable[Entry]) -> None:
    names = [field.name for field in fields(Entry)]
    with atomic(path) as draft, draft.open("w", encoding="utf-8", newline="") as stream:
        stream.write(f"{HEADER}\n")
        csv.writer(stream, lineterminator="\n").writerows(chain([names], map(attrgetter(*names), entries)))


def merge(base: str, ours: str, theirs: str) -> str:
    """Join the texts of two ledgers that grew from one. A picture that both placed stays where `theirs` has it."""

    def picture(line: str) -> tuple[str, ...]:
        return tuple(line.split(",")[0:3:2])  # its hash, and what it was split by

    shared, lines = len(base.splitlines()), theirs.splitlines()
    placed = {picture(line) for line in lines[shared:]}
    added = [line for line in ours.splitlines()[shared:] if picture(line) not in placed]
    return "".join(f"{line}\n" for line in lines + added)
