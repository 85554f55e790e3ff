"""What every run does about forgotten pictures."""

from collections.abc import Set
from contextlib import suppress

from vendimia import progress
from vendimia.data import feedback, forgotten
from vendimia.data.records import SourceFile
from vendimia.files import remove
from vendimia.layout import Workspace
from vendimia.report import freshness
from vendimia.tables import read_rows
from vendimia.watching.answers import AnswerLog
from vendimia.workspace import erasing, labels, ownership


def before_run(workspace: Workspace) -> None:
    """After a pull: erase the pictures that are newly forgotten, so that this need not wait for a run to succeed."""
    gone = forgotten.hashes(workspace)
    remove_from_feedback(workspace, gone)
    if not erasing.last_erasure(workspace).covers(gone):
        erase(workspace)


def after_run(workspace: Workspace) -> None:
    """Erase what has arrived since the last sweep: from this run, from another clone, or left by a crash."""
    if workspace.params.exists() and erasing.ever_forgotten(workspace):
        record = erase(workspace)
        for sentence in record.pending:
            progress.say(f"Forgotten pictures are not all erased yet. {sentence}")


def erase(workspace: Workspace) -> erasing.Erasure:
    """Sweep, after dealing with what a sweep cannot recognise, or may not simply delete."""
    gone = forgotten.hashes(workspace)
    remove_from_feedback(workspace, gone)
    if not erasing.last_erasure(workspace).covers(gone):
        for name in ownership.all_names(workspace):
            if _may_show(workspace, name, gone):
                remove(workspace.dataset(name).report)
    return erasing.erase(workspace, AnswerLog)


def remove_from_feedback(workspace: Workspace, gone: Set[str]) -> None:
    """Delete their copies from the batches, and tell DVC. The indexes keep their names and labels.

    A batch that is checked out only in part keeps its pointer, which is all that names its other files.
    """
    copies = [path for path in workspace.root.glob("feedback/*/[0-9]*/*") if path.name in gone] if gone else []
    for pointer in {copy.parent.with_suffix(".dvc") for copy in copies}:
        if pointer.exists() and feedback.surplus(pointer) >= 0:
            remove(pointer)  # first, so that after a kill `track` adds it again
    for copy in copies:
        copy.unlink()
    for name in {copy.parent.parent.name.removesuffix(".sets") for copy in copies}:
        labels.track(workspace, name)


def _may_show(workspace: Workspace, name: str, gone: Set[str]) -> bool:
    """Whether a data set's report may have a thumbnail of one of these pictures."""
    with suppress(FileNotFoundError):
        if freshness.is_current(workspace, name):
            rows = read_rows(workspace.dataset(name).manifest, SourceFile)
            return any(row.hash in gone and row.status != forgotten.FORGOTTEN for row in rows)
    return True
