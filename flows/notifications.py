"""Send notifications of failures and new champions, through the Prefect block that params.yaml names.

A failure to send never fails a run. Prefect is imported only if there is a block.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from vendimia import progress
from vendimia.config.params import peek
from vendimia.errors import UserError, describe
from vendimia.flows import server
from vendimia.layout import Workspace
from vendimia.workspace import promotion
from vendimia.workspace.registry import Registry


class Notifier:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._was_cancelled = workspace, False
        self._block: Any = None

    def load(self) -> None:
        """Fetch the block as a flow starts, since losing Prefect's server is one of the failures to report."""
        if name := block_name(self._workspace):
            from prefect.blocks.core import Block

            with _tolerating_errors():
                self._block = Block.load(name)

    def send(self, subject: str, body: str) -> bool:
        """Returns whether it was sent."""
        with _tolerating_errors(), ExitStack() as stack:
            if not self._block and block_name(self._workspace):  # no flow has started: find or start a server
                stack.enter_context(server.connection(self._workspace))()
                self.load()
            if self._block:
                self._block.notify(body, subject=subject)
                return True
        return False

    @contextmanager
    def on_failure(self) -> Iterator[None]:
        try:
            with self.on_cancellation():
                yield
        except Exception as error:
            self.send("A Vendimia run failed", describe(error))
            raise

    @contextmanager
    def on_cancellation(self) -> Iterator[None]:
        """Notify once. Only inside a flow does SIGTERM raise something other than Ctrl-C's KeyboardInterrupt."""
        try:
            yield
        except (Exception, KeyboardInterrupt):
            raise
        except BaseException as error:
            if not self._was_cancelled:
                self._was_cancelled = True
                self.send(
                    "A Vendimia run was cancelled",
                    f"The run was stopped from outside ({type(error).__name__}), as happens when Prefect's server "
                    "restarts or the machine sleeps. The next run resumes it.",
                )
            raise

    @contextmanager
    def on_new_champion(self, names: Iterable[str]) -> Iterator[None]:
        """Reads the registry on exit, even after an error: a push may renumber a version and gate it again."""
        workspace = self._workspace
        before = {name: Registry(workspace, name).champion for name in names}
        try:
            yield
        finally:
            for name, old in before.items():
                new = Registry(workspace, name).champion
                if new is None or new == old or not workspace.dataset(name).model.exists():
                    continue
                if new == promotion.registered(workspace, name):  # otherwise another clone trained it, and notifies
                    reason = new.record["gate"]["reason"]
                    self.send("Vendimia has a new champion", f"{name}@{new.version} is the new champion: {reason}.")


def block_name(workspace: Workspace) -> str | None:
    """Read without validation: the failure to report may be a mistake elsewhere in the file."""
    try:
        name = peek(workspace.params).get("notify")
    except (UserError, OSError):
        return None
    return str(name) if name else None


@contextmanager
def _tolerating_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        progress.say(f"Notifications cannot be sent ({type(error).__name__}): check 'notify' in params.yaml.")
