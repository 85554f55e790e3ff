"""Send notifications through the Prefect block that params.yaml names.

A message that cannot be sent fails no run: it waits in the outbox, and every later run tries again. Prefect is imported
only if there is something to send.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from vendimia import progress
from vendimia.config.params import peek
from vendimia.errors import UserError, describe
from vendimia.flows import server
from vendimia.layout import Workspace
from vendimia.watching.outbox import Message, Outbox
from vendimia.workspace import erasing, promotion
from vendimia.workspace.git import GitError
from vendimia.workspace.registry import Registry
from vendimia.workspace.standing import held_back, with_table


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
        """Try once. Returns whether it was delivered."""
        with _tolerating_errors(), ExitStack() as stack:
            if not self._block and block_name(self._workspace):  # no flow has started: find or start a server
                stack.enter_context(server.connection(self._workspace))()
                self.load()
            if self._block:
                with self._block.raise_on_failure():  # or a webhook's refusal would pass for a delivery
                    self._block.notify(body, subject=subject)
                return True
        return False

    def post(self, *messages: Message) -> None:
        """Deliver what waits in the outbox and then these, in order, and leave there what cannot be."""
        outbox, unsaved = Outbox(self._workspace), []
        if not self._block and not block_name(self._workspace):
            with suppress(UserError, OSError):  # settings that cannot be read have turned nothing off
                if not peek(self._workspace.params).get("notify"):
                    outbox.clear()
            return
        for message in messages:
            try:
                outbox.add(message)
            except OSError:  # a full disk may be the very news
                unsaved.append(message)
        with suppress(OSError):  # another process is delivering them
            for message in (*outbox.waiting(), *unsaved):
                if self.send(message.subject, message.body):
                    outbox.delivered(message)
                elif not self._block:  # otherwise it may be only this message that is refused
                    return

    def tell_problems(self, names: Iterable[str]) -> None:
        """Tell of each model that was held back and of each erasure that is stuck, as a run leaves them."""
        workspace, messages = self._workspace, []
        for name in names if block_name(workspace) else ():
            with suppress(UserError, GitError, OSError):  # the run has failed on it, and says so
                if held := held_back(Registry(workspace, name), promotion.selected(workspace, name)):
                    subject = "Vendimia needs a person" if held.needs_person else "Vendimia held a model back"
                    messages.append(
                        Message(subject, with_table(f"{name}: {held.text}", held.version), held.version.commit)
                    )
        messages += [Message("Vendimia needs a person", each, each) for each in erasing.problems(workspace)]
        self.post(*messages)

    @contextmanager
    def on_failure(self) -> Iterator[None]:
        try:
            with self.on_cancellation():
                yield
        except Exception as error:
            self.post(Message("A Vendimia run failed", describe(error)))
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
                body = (
                    f"The run was stopped from outside ({type(error).__name__}), as happens when Prefect's server "
                    "restarts or the machine sleeps. The next run resumes it."
                )
                self.post(Message("A Vendimia run was cancelled", body))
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
                    news = (
                        f"{name}@{new.version} is the new champion: {new.gate['reason']}. {new.gate.get('changes', '')}"
                    )
                    self.post(Message("Vendimia has a new champion", with_table(news.strip(), new)))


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
