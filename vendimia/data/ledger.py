"""The append-only record of which split each picture was given."""

import csv
import io
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from vendimia.errors import UserError
from vendimia.files import write_text

HEADER = "# Vendimia split ledger, format 1"


@dataclass(frozen=True, kw_only=True)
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
    header, *lines = path.read_text(encoding="utf-8").splitlines() or [""]
    if header != HEADER:
        raise UserError(f"{path} does not start with '{HEADER}': restore it from Git, or upgrade Vendimia.")
    entries = []
    for number, row in enumerate(csv.DictReader(lines), 3):
        if None in row or None in row.values() or row.get("split") not in ("train", "val", "test"):
            raise UserError(f"{path}, line {number} is damaged: restore the file from Git.")
        entries.append(Entry(**row))
    return entries


def write_ledger(path: Path, entries: Sequence[Entry]) -> None:
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerows([[field.name for field in fields(Entry)], *map(astuple, entries)])
    write_text(path, f"{HEADER}\n{stream.getvalue()}")


def merge(base: str, ours: str, theirs: str) -> str:
    """Join the texts of two ledgers that grew from one. A picture that both placed stays where `theirs` has it."""

    def picture(line: str) -> tuple[str, ...]:
        return tuple(line.split(",")[0:3:2])  # its hash, and what it was split by

    shared, lines = len(base.splitlines()), theirs.splitlines()
    placed = {picture(line) for line in lines[shared:]}
    added = [line for line in ours.splitlines()[shared:] if picture(line) not in placed]
    return "".join(f"{line}\n" for line in lines + added)
