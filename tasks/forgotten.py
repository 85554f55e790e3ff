"""What every run does about forgotten pictures."""

from vendimia.config.params import load_params
from vendimia.data import forgotten
from vendimia.files import remove
from vendimia.layout import Workspace
from vendimia.watching.answers import AnswerLog
from vendimia.watching.collected import Collected
from vendimia.workspace import erasing, labels, promotion
from vendimia.workspace.registry import AFTER_FORGETTING, Registry


def before_run(workspace: Workspace) -> None:
    """Delete their copies from the batches, and tell DVC. The indexes keep their names and labels."""
    gone = forgotten.hashes(workspace)
    copies = [path for path in workspace.root.glob("feedback/*/[0-9]*/*") if path.name in gone] if gone else []
    for folder in {copy.parent for copy in copies}:
        remove(folder.with_suffix(".dvc"))  # first, so that after a kill `track` adds it again
    for copy in copies:
        copy.unlink()
    for name in {copy.parent.parent.name.removesuffix(".sets") for copy in copies}:
        labels.track(workspace, name)


def after_gate(workspace: Workspace, name: str) -> None:
    """A champion that holds a forgotten picture's features is about to be erased, so the selected model follows it."""
    registry, gone = Registry(workspace, name), forgotten.hashes(workspace)
    if not registry.champion or erasing.last_erasure(workspace).covers(gone):
        return
    selected = promotion.registered(workspace, name)
    if selected and selected != registry.champion and erasing.in_model(workspace, name, registry.champion, gone):
        registry.promote(selected, AFTER_FORGETTING)


def after_run(workspace: Workspace) -> None:
    """After the push, so that no clone is left without a champion. Every clone does it once for each new picture."""
    if not erasing.last_erasure(workspace).covers(gone := forgotten.hashes(workspace)):
        for name in load_params(workspace.params).datasets:
            Collected(workspace, name).sweep(gone)
            AnswerLog(workspace, name).drop(gone)
        erasing.erase(workspace, gone)
