"""What a flow shows in Prefect's UI."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect import get_run_logger
from prefect.artifacts import create_table_artifact

from vendimia import progress
from vendimia.files import read_json
from vendimia.layout import Workspace
from vendimia.report.leaderboard import leaderboard


@contextmanager
def logged() -> Iterator[None]:
    """Copy progress messages into the flow run's log."""
    logger = get_run_logger()

    def log(event: progress.Event) -> None:
        if event.done == event.total:
            logger.info("%s%s", event.text, ": done" if event.total else "")

    with progress.listening(log):
        yield


def show_leaderboard(workspace: Workspace, name: str) -> None:
    rows = leaderboard(read_json(workspace.dataset(name).metrics))
    key = f"{name.lower().replace('_', '-')}-leaderboard"
    create_table_artifact(rows, key=key, description=f"Candidates for `{name}`")
