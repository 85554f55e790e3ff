"""The pictures that no data set may ingest again. One file for each, so that clones cannot conflict."""

from collections.abc import Iterable
from pathlib import Path

from vendimia.files import write_text
from vendimia.layout import Workspace

FORGOTTEN = "forgotten"  # such a picture's status
REDACTED = b"Vendimia: without forgotten pictures, format 1"  # marks a pack or a table that was rewritten in place
_NOTE = "Vendimia forgets the picture with this SHA-256, format 1\n"
_TOMBSTONE = b"Forgotten: "


def hashes(workspace: Workspace) -> set[str]:
    return {path.name for path in workspace.forgotten.glob("[0-9a-f]" * 64)}


def add(workspace: Workspace, contents: Iterable[str]) -> None:
    for content in contents:
        write_text(workspace.forgotten / content, _NOTE)


def tombstone(content: str) -> bytes:
    """What is left of a copy of the picture where a file must remain."""
    return _TOMBSTONE + content.encode()


def is_tombstone(start: bytes) -> bool:
    """Whether a file that starts with these bytes is a `tombstone`."""
    return start.startswith(_TOMBSTONE)


def bury(copy: Path, content: str) -> None:
    """Replace an unpacked copy with its hash, so that its archive is still read as before."""
    write_text(copy, tombstone(content).decode())


def buried(copy: Path, size: int) -> str:
    """The hash that `bury` left, if this is its file."""
    data = copy.read_bytes() if size == len(_TOMBSTONE) + 64 else b""
    return data.removeprefix(_TOMBSTONE).decode() if is_tombstone(data) else ""
