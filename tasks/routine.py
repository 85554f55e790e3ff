"""What every run does before and after its stages. A run with nothing stale does only this, without Prefect."""

from collections.abc import Iterable

from vendimia import progress
from vendimia.config.params import Changes
from vendimia.errors import TransientError, UserError
from vendimia.files import remove
from vendimia.layout import Workspace
from vendimia.report import freshness
from vendimia.tasks.runner import running
from vendimia.workspace import labels, promotion, setup, state, sync


def refresh(workspace: Workspace, changes: Changes, *, accept_shrink: bool = False) -> dict[str, list[str]]:
    """Catch up with other clones, save the changes and look at the sources. Returns each data set's stale stages."""
    sync.pull(workspace)
    labels.restore(workspace)
    names = setup.configure(workspace, setup.with_source(workspace, changes), accept_shrink=accept_shrink)
    for name in names:
        labels.track(workspace, name)
    return state.restore_outputs(workspace, names)


def conclude(workspace: Workspace, name: str) -> None:
    """For a data set whose model is registered: finish whatever a kill may have cut short, and the report."""
    setup.commit(workspace, f"Update {name}")
    promotion.apply_verdict(workspace, name)
    update_report(workspace, name)


def publish(workspace: Workspace, names: Iterable[str]) -> None:
    """Push, which may change the registry if another clone was first, and keep the reports true."""
    sync.push(workspace)
    for name in names:
        try:
            update_report(workspace, name)
        except (UserError, TransientError, OSError):
            # Another clone's data is not here yet. A report that names the wrong champion is worse than none.
            remove(workspace.dataset(name).report)
            progress.say("The next `vendimia run` writes the report again.")


def update_report(workspace: Workspace, name: str) -> None:
    if not freshness.is_current(workspace, name):
        with running(workspace) as runner:
            runner.run("report", name)
