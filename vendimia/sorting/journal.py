"""The record of a sorted folder's decisions, kept in the folder itself.

A batch of decisions is written before any of its files is copied, and marked when all are. So after a
kill at most one batch is unfinished, and it says exactly what is left to do.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from vendimia import storage
from vendimia.errors import UserError
from vendimia.sorting.folders import TABLE
from vendimia.tables import write_csv

FORMAT = 1


@dataclass(kw_only=True)
class Decision:
    file: str  # below the source
    stamp: str
    hash: str
    label: str
    confidence: float
    status: str
    reason: str
    model: str = ""
    destination: str = ""  # below the sorted folder; empty for an unreadable file, which stays where it is


@dataclass(frozen=True)
class Batch:
    number: int
    source: str
    move: bool
    decisions: list[Decision]


class Journal:
    def __init__(self, destination: str) -> None:
        self.destination = destination
        self._folder = storage.join(destination, f"{storage.STAGING}/journal")
        exists = storage.is_s3(destination) or Path(self._folder).is_dir()
        names = [entry.name for entry in storage.walk(self._folder)] if exists else []
        self.length = sum(name.endswith(".json") for name in names)
        self._is_finished = not self.length or f"{self.length:06}.done" in names

    def batch(self, number: int) -> Batch:
        stored = json.loads(storage.read(f"{self._folder}/{number:06}.json"))
        if stored["format"] != FORMAT:
            raise UserError(f"{self.destination} was sorted in format {stored['format']}: upgrade Vendimia.")
        return Batch(number, stored["source"], stored["move"], [Decision(**row) for row in stored["decisions"]])

    def decisions(self) -> Iterator[Decision]:
        return (decision for number in range(1, self.length + 1) for decision in self.batch(number).decisions)

    def unfinished(self) -> Batch | None:
        return None if self._is_finished else self.batch(self.length)

    def begin(self, batch: Batch) -> None:
        rows = [vars(decision) for decision in batch.decisions]
        stored = {"format": FORMAT, "source": batch.source, "move": batch.move, "decisions": rows}
        storage.write(f"{self._folder}/{batch.number:06}.json", json.dumps(stored).encode())
        self.length, self._is_finished = batch.number, False

    def finish(self) -> None:
        storage.write(f"{self._folder}/{self.length:06}.done", b"")
        self._is_finished = True

    def publish(self) -> None:
        """Write the table of all decisions."""
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="") as table:
            write_table(table, self.decisions())  # type: ignore[arg-type]
            table.flush()
            storage.copy(table.name, storage.join(self.destination, TABLE))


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
