"""Keep a workspace's ignore files fit for DVC. The user's own lines stay as they are."""

import re
from collections.abc import Iterable
from pathlib import Path

from vendimia import storage
from vendimia.layout import Workspace
from vendimia.workspace import setup
from vendimia.workspace.git import Git
from vendimia.workspace.guard import writing

# What macOS leaves in folders. DVC would store it with the outputs, and read `._NAME.dvc` as a pointer.
_STRAY = ("._*", ".DS_Store")
# DVC refuses its own files if Git ignores them, as under a rule `*.lock`: a path of each kind, and the rules for it.
_NEEDED = {
    ".dvc": ["!/.dvc/"],
    "dvc.yaml": ["!/dvc.yaml"],
    "dvc.lock": ["!/dvc.lock"],
    "feedback/name/0.dvc": ["!/feedback/", "!/feedback/*/", "!/feedback/*/[0-9]*.dvc"],
}


def update(workspace: Workspace) -> None:
    """Write what is missing, and commit it unless the file has edits of the user's."""
    git, own, for_dvc = Git(workspace.root), workspace.root / ".gitignore", workspace.root / ".dvcignore"
    ignored = (git.ask("check-ignore", "--no-index", *_NEEDED) or "").split()
    exceptions = [rule for path in ignored for rule in _NEEDED[path]]
    for path, wanted in ((own, exceptions), (git.exclude_file(), []), (for_dvc, _STRAY)):
        text = path.read_bytes() if path.exists() else b""
        if (updated := _with_lines(_migrated(text), wanted)) != text:
            _replace(workspace, git, path, updated)


def _migrated(text: bytes) -> bytes:
    """Release 0.1.0's rule hid the batches of feedback from DVC, which neither pushed them nor kept them cached."""
    return re.sub(rb"(?m)^/feedback/\*/\*/(?=\r?$)", setup.IGNORED_BATCHES.encode(), text)


def _with_lines(text: bytes, wanted: Iterable[str]) -> bytes:
    missing = [line.encode() for line in wanted if line.encode() not in text.splitlines()]
    return b"\n".join([*text.splitlines(), *missing, b""]) if missing else text


def _replace(workspace: Workspace, git: Git, path: Path, text: bytes) -> None:
    is_ours_to_commit = path.parent == workspace.root and path.exists() and not git.changed([path.name])
    with writing(workspace):
        storage.write(str(path), text)
        if is_ours_to_commit:
            git.commit([path.name], f"Update {path.name} for DVC")
