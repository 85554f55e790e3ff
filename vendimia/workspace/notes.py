"""What the labelling queue remembers on this machine: sorted folders, what it offered, and what was skipped."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from vendimia.files import read_json, write_json
from vendimia.layout import Workspace


@dataclass
class Notes:
    sorted_folders: list[str] = field(default_factory=list)
    picked: dict[str, str] = field(default_factory=dict)  # how `queue` came to offer each picture, by hash
    offered: dict[str, str] = field(default_factory=dict)  # the hash of each file, which a sort may move
    printed: list[str] = field(default_factory=list)  # digests of the tables that it printed
    skipped: list[str] = field(default_factory=list)  # hashes


def _path(workspace: Workspace, name: str) -> Path:
    return workspace.state / "queue" / f"{name}.json"


def read_notes(workspace: Workspace, name: str) -> Notes:
    return Notes(**read_json(path)) if (path := _path(workspace, name)).exists() else Notes()


@contextmanager
def editing_notes(workspace: Workspace, name: str) -> Iterator[Notes]:
    (path := _path(workspace, name)).parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        yield (notes := read_notes(workspace, name))
        write_json(path, vars(notes))


def note_sorted_folder(workspace: Workspace, name: str, folder: str) -> None:
    with suppress(OSError), editing_notes(workspace, name) as notes:  # a read-only workspace can sort too
        notes.sorted_folders = [*(each for each in notes.sorted_folders if each != folder), folder]
