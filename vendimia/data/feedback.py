"""Pictures labelled after the fact, kept in the workspace and ingested along with the source.

Each `vendimia feedback` adds one batch folder, which never changes again, so that clones cannot
conflict. A later batch overrides an earlier one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from vendimia import storage
from vendimia.data.records import MODEL, TRAIN, SourceFile
from vendimia.data.sources import Found
from vendimia.errors import UserError
from vendimia.files import atomic, digest, read_json, write_json

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Label:
    label: str  # empty when an earlier label is withdrawn
    by: str
    name: str
    location: str  # where the picture is now


def batches(folder: Path) -> list[Path]:
    return sorted(index.parent for index in folder.glob("[0-9]*/labels.json"))


def current_labels(folder: Path) -> dict[str, Label]:
    """By content hash."""
    for pointer in folder.glob("*.dvc"):
        if not pointer.with_suffix("").exists():
            raise UserError(f"The feedback in {pointer.with_suffix('')} is missing: get it with `dvc pull`.")
    labels: dict[str, Label] = {}
    for batch in batches(folder):
        stored = read_json(batch / "labels.json")
        if stored["format"] != FORMAT:
            raise UserError(f"The feedback in {batch} has format {stored['format']}: upgrade Vendimia to read it.")
        labels |= {key: Label(**fields, location=str(batch / key)) for key, fields in stored["pictures"].items()}
    return {key: label for key, label in labels.items() if label.label}


def add_batch(folder: Path, labels: Mapping[str, Label]) -> None:
    pictures = {key: {"label": each.label, "by": each.by, "name": each.name} for key, each in sorted(labels.items())}
    with atomic(folder / f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{digest(pictures)[:6]}") as draft:
        write_json(draft / "labels.json", {"format": FORMAT, "pictures": pictures})
        for key, each in labels.items():
            if each.label:
                storage.copy(each.location, str(draft / key))


def listing(folder: Path) -> list[Found]:
    found = []
    for key, each in current_labels(folder).items():
        row = SourceFile(
            file=f"feedback/{each.by}-labelled/{key[:12]}/{each.name}",
            label=each.label,
            labelled_by=each.by,
            split=TRAIN if each.by == MODEL else "",
        )
        found.append(Found(row, each.location, storage.describe(each.location, row.file)))
    return found
