"""Saved evaluation sets. They are stored as feedback is, in a folder of their own, and ingested with the source."""

from collections.abc import Mapping
from pathlib import Path

from vendimia import storage
from vendimia.data import feedback
from vendimia.data.feedback import Batch, Label
from vendimia.data.naming import Naming
from vendimia.data.records import SAVED, SET, SourceFile
from vendimia.data.sources import Found


def batch_of(folder: Path, name: str, labels: Mapping[str, Label]) -> Batch:
    """Its labels are read as a source's are, so they are in the names from before any renaming."""
    return Batch(name=feedback.next_name(feedback.read_batches(folder), sorted(labels)), labels=labels, origin=name)


def listing(folder: Path, naming: Naming) -> list[Found]:
    """A set that was saved again is replaced."""
    found, batches = [], feedback.renamed(feedback.read_batches(folder), naming)
    for name, batch in {batch.origin: batch for batch in batches}.items():
        for each in (each for each in batch.labels.values() if Path(each.location).exists()):  # or it is erased
            row = SourceFile(file=f"sets/{name}/{each.name}", label=each.label, labelled_by=SAVED, split=SET + name)
            row.group = each.group and f"{name}/{each.group}"
            found.append(Found(row, each.location, storage.describe(each.location, row.file)))
    return found
