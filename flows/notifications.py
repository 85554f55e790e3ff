"""Tell of failures and new champions, through the Prefect block that params.yaml names.

A message that is lost never fails a run. Prefect is imported only if there is a block.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from vendimia import progress
from vendimia.config.params import read_document
from vendimia.errors import UserError, describe
from vendimia.flows import server
from vendimia.layout import Workspace
from vendimia.workspace import promotion
from vendimia.workspace.registry import Registry

# Takes a subject and a body.
Send = Callable[[str, str], None]


def load_sender(workspace: Workspace) -> Send:
    """For a flow. The block is loaded now, since losing Prefect's server is one of the failures to report."""
    block = None
    if name := _block_name(workspace):
        from prefect.blocks.core import Block

        with _tolerating_errors():
            block = Block.load(name)

    def send(subject: str, body: str) -> None:
        if block:
            with _tolerating_errors():
                block.notify(body, subject=subject)

    return send


def send_outside_flow(workspace: Workspace, subject: str, body: str) -> None:
    """Find or start a server for this one message."""
    if _block_name(workspace):
        with _tolerating_errors(), server.connection(workspace) as connect:
            connect()
            load_sender(workspace)(subject, body)


@contextmanager
def on_failure(send: Send) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise
    except Exception as error:
        send("A Vendimia run failed", describe(error))
        raise
    except BaseException as error:
        send(
            "A Vendimia run was cancelled",
            f"The run was stopped from outside ({type(error).__name__}), as happens when Prefect's server restarts or "
            "the machine sleeps. The next run resumes it.",
        )
        raise


@contextmanager
def on_new_champion(send: Send, workspace: Workspace, names: Iterable[str]) -> Iterator[None]:
    """Reads the registry only when the block ends, well or not: a push may renumber a version and gate it again."""
    before = {name: Registry(workspace, name).champion for name in names}
    try:
        yield
    finally:
        for name, old in before.items():
            new = Registry(workspace, name).champion
            if new is None or new == old or not workspace.dataset(name).model.exists():
                continue
            if new == promotion.registered(workspace, name):  # or else it is another clone's news
                reason = new.record["gate"]["reason"]
                send("Vendimia has a new champion", f"{name}@{new.version} is the new champion: {reason}.")


def _block_name(workspace: Workspace) -> str | None:
    """Read without validation: the failure to report may be a mistake elsewhere in the file."""
    try:
        name = read_document(workspace.params).get("notify")
    except (UserError, OSError):
        return None
    return str(name) if name else None


@contextmanager
def _tolerating_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        progress.say(f"Notifications cannot be sent ({type(error).__name__}): check 'notify' in params.yaml.")
