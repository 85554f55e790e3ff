"""Entry points for the command line and the Python API. They start a Prefect server only when one is needed."""

import contextlib
import threading
from functools import partial

from vendimia import progress
from vendimia.config.params import Changes, load_params
from vendimia.data import forgotten, spark
from vendimia.errors import UserError
from vendimia.flows import driver, server
from vendimia.flows.driver import Work
from vendimia.flows.notifications import Notifier
from vendimia.layout import Workspace
from vendimia.report.results import RunResult
from vendimia.tasks import routine
from vendimia.tasks.runner import Runner
from vendimia.workspace import erasing, store, sync
from vendimia.workspace.guard import exclusive
from vendimia.workspace.registry import Registry


def run(workspace: Workspace, changes: Changes, *, accept_shrink: bool = False) -> dict[str, RunResult]:
    """Bring the workspace up to date."""
    notifier = Notifier(workspace)
    pipeline = partial(_start_pipeline, notifier)
    return driver.run(workspace, changes, pipeline=pipeline, notifier=notifier, accept_shrink=accept_shrink)


def _start_pipeline(notifier: Notifier, runner: Runner, work: Work) -> None:
    """Prefect, Spark and PyTorch each take seconds to start, so they start together."""
    progress.say(f"Starting on {', '.join(work.due)}.")
    runner.workers.warm()
    with server.connection(runner.workspace) as connect:
        if any(routine.needs_spark(work.stale[name]) for name in work.due):
            threading.Thread(target=_warm_spark, args=(runner.workspace,), daemon=True).start()
        from vendimia.flows.retrain import pipeline_in_flow

        connect()
        pipeline_in_flow(runner, work, notifier)


def _warm_spark(workspace: Workspace) -> None:
    with contextlib.suppress(Exception):  # the stage that needs it will try again, and say what is wrong
        spark.session(load_params(workspace.params).compute, workspace.state)


def sort(workspace: Workspace, model: str, source: str, destination: str, *, move: bool) -> dict[str, int]:
    with server.connection(workspace) as connect:
        from vendimia.flows.catalog import catalog

        connect()
        return catalog(model, source, destination, str(workspace.root), move)


def move_champion(workspace: Workspace, name: str, version: str | None) -> str:
    """Promote a version or a candidate, or roll back for None, between a pull and a push. Returns the champion."""
    with exclusive(workspace), contextlib.closing(Runner(workspace)) as runner:
        sync.pull(workspace)
        registry = store.open_registry(workspace, name)
        if version and not registry.is_reference(version):
            version = routine.register_candidate(workspace, name, version)
            registry = Registry(workspace, name)
        chosen = registry.previous() if version is None else registry.find(version)
        sync.check_not_deleted(workspace, registry.tag_of(chosen))
        if erasing.in_model(workspace, name, chosen, forgotten.hashes(workspace)):
            raise UserError(f"{registry.tag_of(chosen)} holds a forgotten picture, so it can no longer be served.")
        store.bundle(workspace, name, chosen)
        if version is None:
            registry.rollback()
        elif chosen != registry.champion:
            registry.promote(chosen)
        routine.publish(runner, [name] if workspace.dataset(name).report.exists() else [])
        return Registry(workspace, name).find().version
