"""Complete a clone that was made without all of the registry, as CI jobs and container builds make them.

A change of champion is a tag on that version's commit. So a shallow clone misses a rollback, and what it has looks
like a registry in which the rolled-back model still reigns.
"""

import time
from contextlib import suppress
from pathlib import Path

from vendimia.workspace.git import Git, GitError

_FETCHED = "vendimia-has-tags"  # a file in Git's folder, as old as the last completion
# A remote that failed is left alone for a while, or each reading of the registry would wait for it again.
_RETRY_SECONDS = 300
_failures: dict[Path, tuple[float, str]] = {}


def may_lack_tags(git: Git) -> bool:
    """Whether the clone is shallow, or fetches one branch or no tags, and has not been completed since it fetched."""
    if (git.folder / "shallow").exists():
        return True
    settings = (git.ask("config", "--get-regexp", r"^remote\..*\.(tagopt|fetch)$") or "").splitlines()
    return any("*" not in line and not line.endswith(" --tags") for line in settings) and not is_completed(git)


def is_completed(git: Git) -> bool:
    """Whether all tags were fetched after the user's last `git fetch`, which may have left new tags out."""
    ours, theirs = git.folder / _FETCHED, git.folder / "FETCH_HEAD"
    return ours.exists() and (not theirs.exists() or theirs.stat().st_mtime <= ours.stat().st_mtime)


def complete(git: Git, patience: float = 0) -> str:
    """Fetch the history and tags that a plain clone has. Returns why that failed, or nothing.

    `patience` is how many seconds the remote may be silent, if not the usual. No branch and no existing tag changes.
    """
    retry_at, cause = _failures.get(git.root, (0, ""))
    if time.monotonic() < retry_at:
        return cause
    if not (remote := git.usual_remote()):
        return "it has no Git remote"
    options = ["--atomic", "--no-prune", "--no-write-fetch-head", *["--unshallow"] * (git.folder / "shallow").exists()]
    try:
        git.reach("fetch", *options, remote, "refs/tags/*:refs/tags/*", patience=patience)
    except GitError as error:
        _failures[git.root] = time.monotonic() + _RETRY_SECONDS, str(error)
        return str(error)
    mark_completed(git)
    return ""


def mark_completed(git: Git) -> None:
    with suppress(OSError):  # a read-only clone that lacked nothing
        (git.folder / _FETCHED).touch()
