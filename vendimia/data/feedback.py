"""The store of labels from `vendimia feedback`. They are kept in the workspace and ingested along with the source.

Each change adds one batch folder, which never changes again, so that clones cannot conflict. A later
batch overrides an earlier one, and an undo is a batch that names the one it cancels.

The review page saves many small batches, also while a run is reading the others. They gather in one folder, the inbox,
which `seal` turns into a batch folder with several indexes.
"""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from vendimia import storage
from vendimia.data.naming import Naming, Renames
from vendimia.data.records import DRAWN, MODEL, PERSON, SUSPECTED, TRAIN, SourceFile
from vendimia.data.sources import Found
from vendimia.errors import TransientError, UserError
from vendimia.files import PARTIAL, atomic, digest, read_json, write_json
from vendimia.listing import is_system_file, visible

FORMAT = 3
INDEX = "labels.json"
INBOX = "0-inbox"  # the digit makes Git ignore it, as it does the batches
Contents = Callable[[str], bytes]  # a picture's file, by its hash
_DETAILS = ("origin", "undoes", "renames")  # the fields of a batch that its index stores as they are
_TIME = "%Y%m%dT%H%M%S%f"


@dataclass(frozen=True, kw_only=True)
class Label:
    label: str  # empty when an earlier label is withdrawn
    by: str
    name: str  # the picture's file name
    location: str  # where the picture is now
    batch: str = ""  # empty until it is stored
    group: str = ""  # in a saved set, the one that its source declared
    picked: str = ""  # DRAWN, CHOSEN or SUSPECTED, if the queue asked for it


@dataclass(frozen=True, kw_only=True)
class Batch:
    name: str
    labels: Mapping[str, Label] = field(default_factory=dict)  # by content hash
    origin: str = ""  # where the labels were read; format 1 does not say
    undoes: str = ""
    renames: Renames = ()  # the labels are in the names of this time. Formats 1 and 2 have the source's names

    @property
    def time(self) -> datetime:
        return datetime.strptime(self.name.partition("-")[0], _TIME).replace(tzinfo=UTC)


@dataclass(frozen=True)
class Change:
    """One picture's label before and after a batch. None stands for no label."""

    hash: str
    before: Label | None
    after: Label | None

    @property
    def picture(self) -> Label:
        label = self.after or self.before
        assert label
        return label


def batch_folders(folder: Path) -> list[Path]:
    return sorted({index.parent for index in _indexes(folder)} - {folder / INBOX})


def _indexes(folder: Path) -> list[Path]:
    return visible(folder, "[0-9]*/*.json")


def surplus(pointer: Path) -> int:
    """How many more files a batch's folder holds than its DVC pointer records. Negative if some are missing.

    System files do not count, except that an earlier release's pointer may have counted them.
    """
    recorded, folder = re.search(rb"nfiles: (\d+)", pointer.read_bytes()), pointer.with_suffix("")
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 (thousands of Paths are slow)
    count, own = int(recorded[1]) if recorded else 0, sum(not is_system_file(name) for name in names)
    return own - count if recorded and not 0 < own <= count <= len(names) else 0


def read_batches(folder: Path, *, inbox: bool = False) -> list[Batch]:
    """Oldest first."""
    for pointer in visible(folder, "*.dvc"):
        if surplus(pointer) < 0:
            raise UserError(
                f"The feedback in {pointer.with_suffix('')} is missing: get it with `dvc pull`, after a `dvc push` in "
                "the clone where it was given."
            )
    indexes = (index for index in _indexes(folder) if inbox or index.parent.name != INBOX)
    return sorted((_read(index, index.stat().st_mtime_ns) for index in indexes), key=lambda batch: batch.name)


@functools.cache
def _read(index: Path, changed: int) -> Batch:
    stored, folder = read_json(index), index.parent
    if stored["format"] > FORMAT:
        raise UserError(f"The feedback in {folder} has format {stored['format']}: upgrade Vendimia to read it.")
    name = folder.name if index.name == INDEX else index.stem
    labels = {
        key: Label(**fields, location=f"{folder}/{key}", batch=name) for key, fields in stored["pictures"].items()
    }
    return Batch(name=name, labels=labels, **{key: stored[key] for key in _DETAILS if key in stored})


def renamed(batches: Sequence[Batch], naming: Naming) -> list[Batch]:
    """The batches with their labels in today's names."""
    translators: dict[str, Callable[[str], str]] = {}

    def translated(batch: Batch) -> Batch:
        if (time := digest(batch.renames)) not in translators:
            translators[time] = naming.since(batch.renames)
        today = translators[time]
        labels = {key: replace(each, label=today(each.label)) for key, each in batch.labels.items()}
        return replace(batch, labels=labels, renames=naming.renames)

    return [translated(batch) if batch.renames or naming.renames else batch for batch in batches]


def in_force(batches: Sequence[Batch]) -> list[Batch]:
    """The batches of labels that have not been undone."""
    undone = {batch.undoes for batch in batches}
    return [batch for batch in batches if not batch.undoes and batch.name not in undone]


def latest(batches: Sequence[Batch]) -> dict[str, Label]:
    """The latest label of each picture, by content hash. That may be a withdrawal."""
    labels: dict[str, Label] = {}
    for batch in in_force(batches):
        labels |= _overriding(labels, batch)
    return labels


def confirmed(batches: Sequence[Batch]) -> set[str]:
    """The pictures whose label a person has looked at again, because the queue suspected it."""
    return {key for batch in in_force(batches) for key, each in batch.labels.items() if each.picked == SUSPECTED}


def _overriding(labels: Mapping[str, Label], batch: Batch) -> dict[str, Label]:
    """A guess never replaces a person's label, even if it was stored later, by a clone that lacked the label."""
    return {
        # A second look at a picture leaves it part of the random sample.
        key: replace(label, picked=DRAWN) if key in labels and labels[key].picked == DRAWN else label
        for key, label in batch.labels.items()
        if label.by == PERSON or key not in labels or labels[key].by == MODEL or not labels[key].label
    }


def history(batches: Sequence[Batch]) -> Iterator[tuple[Batch, list[Change]]]:
    """What each batch changed."""
    labels: dict[str, Label] = {}
    for count, batch in enumerate(batches, 1):
        now = latest(batches[:count]) if batch.undoes else _overriding(labels, batch)
        keys = sorted(labels.keys() | now.keys()) if batch.undoes else now
        changes = (Change(key, _given(labels.get(key)), _given(now.get(key))) for key in keys)
        yield batch, [change for change in changes if change.before != change.after]
        if batch.undoes:
            labels.clear()
        labels |= now


def _given(label: Label | None) -> Label | None:
    return label if label and label.label else None


def next_name(batches: Sequence[Batch], content: object) -> str:
    """A name that sorts after these batches, even if the machine that stored one had its clock ahead."""
    time = max([datetime.now(UTC), *(batch.time + timedelta(microseconds=1) for batch in batches[-1:])])
    return f"{time:{_TIME}}-{digest(content)[:6]}"


def write_batch(folder: Path, batch: Batch, contents: Contents | None = None) -> None:
    """Without `contents`, each picture is read from its location."""
    with atomic(folder / batch.name) as draft:
        _write(draft / INDEX, batch, contents)


def write_to_inbox(folder: Path, batch: Batch, contents: Contents) -> None:
    _write(folder / INBOX / f"{batch.name}.json", batch, contents)


def _write(index: Path, batch: Batch, contents: Contents | None) -> None:
    """The index comes last, so a kill leaves no label without its picture."""
    for key, each in batch.labels.items():
        if each.label and not (copy := index.with_name(key)).exists():
            content = contents(key) if contents else storage.read(each.location)
            if hashlib.sha256(content).hexdigest() != key:
                raise TransientError(f"{each.location} changed while it was being read: run the command again.")
            with atomic(copy) as draft:
                draft.write_bytes(content)
    fields = ("label", "by", "name", "group", "picked")
    pictures = {key: {f: getattr(each, f) for f in fields} for key, each in sorted(batch.labels.items())}
    write_json(index, {"format": FORMAT, **{key: getattr(batch, key) for key in _DETAILS}, "pictures": pictures})


def seal(folder: Path) -> None:
    """Make the inbox a batch folder, named after its first batch."""
    for draft in (inbox := folder / INBOX).glob(f".*{PARTIAL}"):
        draft.unlink()
    if first := min(visible(inbox, "*.json"), default=None):
        inbox.rename(folder / first.stem)


def listing(folder: Path, naming: Naming) -> list[Found]:
    found = []
    for key, each in latest(renamed(read_batches(folder), naming)).items():
        if each.label and Path(each.location).exists():  # or the user has erased it, and told DVC so
            row = SourceFile(
                file=f"feedback/{each.by}-labelled/{key[:12]}/{each.name}",
                label=each.label,
                labelled_by=each.by,
                drawn=each.picked == DRAWN,
                split=TRAIN if each.by == MODEL else "",
            )
            found.append(Found(row, each.location, storage.describe(each.location, row.file)))
    return found
