"""Start flows from the command line, with no more machinery than the work needs."""

import contextlib
import threading
from functools import partial
from typing import Any

from vendimia import progress
from vendimia.config.params import Changes, load_params
from vendimia.data import spark
from vendimia.flows import notifications, server
from vendimia.layout import Workspace
from vendimia.tasks import routine
from vendimia.tasks.runner import running
from vendimia.workspace import state, store, sync
from vendimia.workspace.guard import exclusive
from vendimia.workspace.registry import Registry


def run(workspace: Workspace, changes: Changes, *, accept_shrink: bool = False) -> dict[str, bool]:
    """Bring the workspace up to date. Returns, for each data set, whether there was work to do."""
    send = partial(notifications.send_outside_flow, workspace)
    with contextlib.ExitStack() as stack:
        with notifications.on_failure(send):  # the flow tells of its own
            stack.enter_context(exclusive(workspace))
            stale = routine.refresh(workspace, changes, accept_shrink=accept_shrink)
            due = state.unfinished(workspace, stale)
            if not due:
                with notifications.on_new_champion(send, workspace, stale):
                    for name in stale:
                        routine.conclude(workspace, name)
                    routine.publish(workspace, stale)
        if due:
            _retrain(workspace, stale, due)
    return {name: name in due for name in stale}


def _retrain(workspace: Workspace, stale: dict[str, list[str]], due: list[str]) -> None:
    """Prefect, Spark and PyTorch each take seconds to start, so they start together."""
    progress.say(f"Starting on {', '.join(due)}.")
    with running(workspace) as runner:
        runner.workers.warm()
        with server.connection(workspace) as connect:
            if any(f"prepare@{name}" in stale[name] for name in due):
                threading.Thread(target=_warm_spark, args=(workspace,), daemon=True).start()
            from vendimia.flows.retrain import retrain

            connect()
            retrain(str(workspace.root), stale=stale)


def _warm_spark(workspace: Workspace) -> None:
    with contextlib.suppress(Exception):  # the stage that needs it will try again, and say what is wrong
        spark.session(load_params(workspace.params).compute, workspace.state)


def sort(workspace: Workspace, model: str, source: str, destination: str, **options: bool) -> Any:
    with server.connection(workspace) as connect:
        from vendimia.flows.catalog import catalog

        connect()
        return catalog(model, source, destination, str(workspace.root), **options)


def move_champion(workspace: Workspace, name: str, version: str | None) -> str:
    """Promote a version by hand or, for None, roll back, in step with other clones. Returns the champion's version."""
    with exclusive(workspace):
        sync.pull(workspace)
        registry = store.open_registry(workspace, name)
        chosen = registry.previous() if version is None else registry.find(version)
        sync.check_not_deleted(workspace, registry.tag_of(chosen))
        store.model_folder(workspace, name, chosen)
        if version is None:
            registry.rollback()
        elif chosen != registry.champion:
            registry.promote(chosen)
        routine.publish(workspace, [name] if workspace.dataset(name).report.exists() else [])
        return Registry(workspace, name).find().version
