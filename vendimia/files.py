"""Files that appear whole or not at all, and the digests that name them."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import Any

PARTIAL = ".partial"


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a name to write a file or folder under; it becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.{os.getpid()}{PARTIAL}")
    try:
        yield draft
        if draft.is_dir():
            remove(path)
        draft.replace(path)
    finally:
        remove(draft)


def draft_owner(name: str) -> int | None:
    """The process that made the draft of this name; None for a file that is not one of `atomic`'s."""
    match = re.fullmatch(rf"\..+\.(\d+)\{PARTIAL}", name)
    return int(match[1]) if match else None


def write_text(path: Path, text: str) -> None:
    """Write atomically, and leave a file that already says this untouched."""
    data = text.encode()
    if not path.exists() or path.read_bytes() != data:
        with atomic(path) as draft:
            draft.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def digest(*values: Any) -> str:
    """A short, stable name for plain data."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:20]


def digest_of_rows(rows: Sequence[Any]) -> str:
    """`digest` for many dataclasses of one kind, with only a few as text at a time."""
    values = attrgetter(*(field.name for field in fields(rows[0]))) if rows else tuple
    return digest([digest(list(map(values, rows[start : start + 4096]))) for start in range(0, len(rows), 4096)])


def file_hash(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
