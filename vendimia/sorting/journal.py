"""The record of where `sort` put each file, kept in the sorted folder itself.

A batch of decisions is written before any of its files is placed, and marked when all are. So after a
kill at most one batch is unfinished, and it says exactly what is left to do. A later decision on a
file replaces an earlier one.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from filelock import FileLock, Timeout

from vendimia import storage
from vendimia.data.names import DECISIONS
from vendimia.data.naming import Renames
from vendimia.data.records import MODEL
from vendimia.errors import UserError
from vendimia.files import digest
from vendimia.layout import Workspace
from vendimia.listing import is_system_file
from vendimia.tables import write_csv

FORMAT = 3


@dataclass(kw_only=True)
class Decision:
    file: str  # below the source
    stamp: str
    hash: str
    label: str
    confidence: float
    status: str
    reason: str
    by: str = MODEL  # who gave the label
    guess: str = ""  # the model's answer under its own name for the class, which may have been renamed since
    model: str = ""
    identity: str = ""  # the model's, because a version's number can be used again
    destination: str = ""  # below the sorted folder; empty for an unreadable file, which stays where it is
    previous: str = ""  # where an earlier decision had put the file
    round: int = 0  # the same for all decisions of one sort, and higher for a later one

    @property
    def dataset(self) -> str:
        return self.model.partition("@")[0]

    @property
    def folder(self) -> str:
        return self.destination.partition("/")[0]


@dataclass(frozen=True)
class Batch:
    number: int
    source: str
    move: bool
    decisions: list[Decision]
    renames: Renames | None = None  # labels and folders are in the names of this time; before format 3, the model's


# By file and content, as two sources may hold the same name. A file that was not filed has only its last decision.
_Latest = dict[tuple[str, str], Decision]


class Journal:
    def __init__(self, destination: str) -> None:
        self.destination = destination
        self._folder = storage.join(destination, f"{storage.STAGING}/journal")
        names = [entry.name for entry in storage.listing(self._folder) if not is_system_file(entry.name)]
        self.length = sum(name.endswith(".json") for name in names)
        self.unfinished: Batch | None = None
        self._finished: _Latest = {}
        self.renames: dict[int, Renames] = {}  # of each round that recorded them
        self.vacated: set[tuple[str, str]] = set()  # the place and hash of each file that a later sort moved
        for number in range(1, self.length + 1):
            self.unfinished = self._read(number)
            if number < self.length or f"{number:06}.done" in names:
                self._record_finished()

    def decisions(self) -> list[Decision]:
        """The latest decision on each file, an unfinished batch's included."""
        return list(_updated(dict(self._finished), self.unfinished).values())

    def filed(self) -> list[Decision]:
        return [decision for decision in self.decisions() if decision.destination]

    def finished(self) -> list[Decision]:
        return list(self._finished.values())

    def begin(self, batch: Batch) -> None:
        rows = [vars(decision) for decision in batch.decisions]
        details = {"source": batch.source, "move": batch.move, "renames": batch.renames}
        stored = {"format": FORMAT, **details, "decisions": rows}
        storage.write(f"{self._folder}/{batch.number:06}.json", json.dumps(stored).encode())
        self.length, self.unfinished = batch.number, batch

    def finish(self) -> None:
        storage.write(f"{self._folder}/{self.length:06}.done", b"")
        self._record_finished()

    def publish(self) -> None:
        """Write the table of all decisions."""
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="") as table:
            write_table(table, self.decisions())  # type: ignore[arg-type]
            table.flush()
            storage.copy(table.name, storage.join(self.destination, DECISIONS))

    def _read(self, number: int) -> Batch:
        stored = json.loads(storage.read(f"{self._folder}/{number:06}.json"))
        if stored["format"] > FORMAT:
            raise UserError(f"{self.destination} was sorted in format {stored['format']}: upgrade Vendimia.")
        decisions, renames = [Decision(**row) for row in stored["decisions"]], stored.get("renames")
        if renames is not None:
            self.renames |= {each.round: renames for each in decisions}
        return Batch(number, stored["source"], stored["move"], decisions, renames)

    def _record_finished(self) -> None:
        _updated(self._finished, self.unfinished)
        decisions = self.unfinished.decisions if self.unfinished else []
        self.vacated.update((each.previous, each.hash) for each in decisions if each.previous)
        self.unfinished = None


def _updated(latest: _Latest, batch: Batch | None) -> _Latest:
    for decision in batch.decisions if batch else ():
        latest.pop((decision.file, ""), None)
        latest[decision.file, decision.hash if decision.destination else ""] = decision
    return latest


@contextmanager
def locked(workspace: Workspace, destination: str) -> Iterator[None]:
    """A folder holds its own lock. For an object store it is in the workspace, so it guards this machine only."""
    local = Path(destination) / storage.STAGING / "lock"
    path = workspace.state / f"sort-{digest(destination)}" if storage.is_url(destination) else local
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(path, timeout=0):
            yield
    except Timeout:
        raise UserError(f"Another sort or feedback is using {destination}: wait for it to end.") from None


def write_table(stream: TextIO, decisions: Iterable[Decision]) -> None:
    header = ("file", "label", "confidence", "status", "destination", "reason", "model", "hash")
    rows = (
        (
            storage.printable(each.file),
            each.label,
            f"{each.confidence:.4f}" if each.label else "",
            each.status,
            storage.printable(each.destination),
            each.reason,
            each.model,
            each.hash,
        )
        for each in decisions
    )
    write_csv(stream, header, rows)
