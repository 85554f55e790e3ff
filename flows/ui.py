"""What a flow shows in Prefect's UI."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context

from vendimia import progress
from vendimia.files import read_json
from vendimia.layout import Workspace
from vendimia.report.leaderboard import leaderboard
from vendimia.tasks import steps


@contextmanager
def logged() -> Iterator[None]:
    """Copy progress messages into the flow run's log.

    They also come from threads, which lack the flow's settings. There Prefect would start a temporary server of its
    own for them, which may outlive the run and hold its output open.
    """
    from prefect import get_run_logger

    logger, context = get_run_logger(), copy_context()

    def log(event: progress.Event) -> None:
        if event.done == event.total:
            context.copy().run(logger.info, "%s%s", event.text, ": done" if event.total else "")

    with progress.listening(log):
        yield


def show_leaderboard(workspace: Workspace, name: str) -> None:
    if not steps.in_flow():
        return
    from prefect.artifacts import create_table_artifact

    rows = leaderboard(read_json(workspace.dataset(name).metrics))
    key = f"{name.lower().replace('_', '-')}-leaderboard"
    create_table_artifact(rows, key=key, description=f"Candidates for `{name}`")
