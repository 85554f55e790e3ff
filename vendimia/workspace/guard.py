"""One writer at a time, and recovery from a writer that was killed."""

import contextlib
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from vendimia import caching
from vendimia.errors import UserError
from vendimia.files import PARTIAL, atomic, draft_owner, remove
from vendimia.layout import OWN_FOLDERS, Workspace
from vendimia.listing import visible

one_writer = threading.RLock()


class Busy(UserError):
    pass


@contextlib.contextmanager
def exclusive(workspace: Workspace) -> Iterator[None]:
    """Lock the workspace. The kernel drops the lock with its process, so none is ever left behind."""
    made = next((path for path in (workspace.root, workspace.state) if not path.exists()), None)
    workspace.state.mkdir(parents=True, exist_ok=True)
    lock = FileLock(workspace.state / "run.lock", timeout=0, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise Busy(f"Another run is using {workspace.root}: wait for it to end.") from None
    try:
        if lock.lock_counter == 1 and workspace.params.exists():
            _recover(workspace)
        caching.join(workspace)
        yield
    finally:
        lock.release()
        if made and not workspace.params.exists():  # a mistake stopped it from becoming a workspace
            remove(made)


@contextlib.contextmanager
def writing(workspace: Workspace, *, lock_file: bool = False) -> Iterator[None]:
    """Mark a write to Git or DVC, so that the next run can tell that leftover locks are Vendimia's.

    DVC rewrites dvc.lock in place; with `lock_file` the old one is put back unless the block succeeds.
    """
    marker, current, backup = workspace.state / "writing", workspace.root / "dvc.lock", _backup(workspace)
    with one_writer:
        outermost = not marker.exists()
        workspace.state.mkdir(exist_ok=True)
        marker.touch()
        try:
            if lock_file:
                with atomic(backup) as draft:
                    shutil.copyfile(current, draft) if current.exists() else draft.touch()
            yield
            remove(backup)
        finally:
            _undo_dvc(workspace)
            if outermost:
                remove(marker)


def _backup(workspace: Workspace) -> Path:
    return workspace.state / "dvc.lock.before"


def _undo_dvc(workspace: Workspace) -> None:
    backup, current = _backup(workspace), workspace.root / "dvc.lock"
    if backup.exists():
        backup.replace(current)
        if not current.stat().st_size:
            current.unlink()
    holders = workspace.root / ".dvc/tmp/rwlock"
    if holders.exists() and not holders.read_bytes().endswith(b"}"):  # cut short, which DVC cannot get past
        holders.unlink()


def _recover(workspace: Workspace) -> None:
    marker, git = workspace.state / "writing", workspace.root / ".git"
    if marker.exists():
        _undo_dvc(workspace)
        # A lock made long after the mark is some other Git command's.
        since = marker.stat().st_mtime
        for tries_left in reversed(range(10)):  # the killed run's last Git command may still be finishing
            locks = [*visible(git, "*.lock"), *visible(git, "refs/**/*.lock")]
            time.sleep(0.3 if locks and tries_left else 0)
        for lock in locks:
            with contextlib.suppress(FileNotFoundError):
                if since - 2 <= lock.stat().st_mtime <= since + 600:
                    lock.unlink()
        remove(marker)
    drafts = [*workspace.root.glob(f".*{PARTIAL}"), *(workspace.root / ".dvc").glob(f".*{PARTIAL}")]
    for folder in OWN_FOLDERS:
        for depth in range(4):
            drafts += (workspace.root / folder).glob(f"{'*/' * depth}.*{PARTIAL}")
    for draft in drafts:
        if _is_abandoned(draft, workspace):
            remove(draft)


def _is_abandoned(draft: Path, workspace: Workspace) -> bool:
    """`predict` and `sort` take no lock, and may be writing to the cache; so may the review page, to the feedback."""
    import psutil

    owner = draft_owner(draft.name)
    is_shared = draft.is_relative_to(workspace.state) or draft.is_relative_to(workspace.root / "feedback")
    return owner is not None and not (is_shared and psutil.pid_exists(owner))
