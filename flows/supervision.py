"""What surrounds a flow's steps: the workspace's lock, Prefect's log, and failures."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from prefect import get_run_logger

from vendimia import progress
from vendimia.errors import UserError, describe
from vendimia.flows import notifications
from vendimia.layout import Workspace
from vendimia.workspace.guard import exclusive


@contextmanager
def logged() -> Iterator[None]:
    """Copy what the library says into the flow run's log."""
    logger = get_run_logger()

    def log(event: progress.Event) -> None:
        if event.done == event.total:
            logger.info("%s%s", event.text, ": done" if event.total else "")

    with progress.listening(log):
        yield


@contextmanager
def supervised(workspace: Workspace) -> Iterator[notifications.Send]:
    with logged():
        send = notifications.load_sender(workspace)
        with notifications.on_failure(send), exclusive(workspace):
            yield send


class Failures:
    """One data set's failure does not stop the others."""

    def __init__(self) -> None:
        self._errors: dict[str, Exception] = {}

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._errors[name] = error

    def succeeded(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self._errors]

    def check(self) -> None:
        if len(self._errors) > 1:
            raise UserError(" ".join(f"{name}: {describe(error)}" for name, error in self._errors.items()))
        for error in self._errors.values():
            raise error
