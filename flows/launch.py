"""Entry points for the command line and the Python API. They start a Prefect server only when one is needed."""

import contextlib
from functools import partial
from typing import TYPE_CHECKING

from vendimia import progress
from vendimia.config.params import Changes
from vendimia.flows import driver, server
from vendimia.flows.alerts import sort_and_alert
from vendimia.flows.driver import Work
from vendimia.flows.notifications import Notifier
from vendimia.flows.pipeline import pipeline
from vendimia.layout import Workspace
from vendimia.report.results import RunResult
from vendimia.tasks import forgotten, routine, steps
from vendimia.tasks.runner import Runner
from vendimia.workspace import store, sync
from vendimia.workspace.guard import exclusive
from vendimia.workspace.registry import Registry

if TYPE_CHECKING:
    from vendimia.sorting.job import Sorting


def run(workspace: Workspace, changes: Changes, *, accept_shrink: bool = False) -> dict[str, RunResult]:
    """Bring the workspace up to date."""
    notifier = Notifier(workspace)
    started = partial(_start_pipeline, notifier)
    return driver.run(workspace, changes, pipeline=started, notifier=notifier, accept_shrink=accept_shrink)


def _start_pipeline(notifier: Notifier, runner: Runner, work: Work) -> None:
    """A Prefect server of its own would take longer to start than a brief run takes in all."""
    progress.say(f"Starting on {', '.join(work.due)}.")
    runner.workers.warm()
    if not server.is_known(runner.workspace) and all(
        routine.is_brief(runner, name, work.stale[name]) for name in work.due
    ):
        with steps.retrying():
            pipeline(runner, work)
        return
    with server.connection(runner.workspace) as connect:
        from vendimia.flows.retrain import pipeline_in_flow

        connect()
        pipeline_in_flow(runner, work, notifier)


def sort(job: "Sorting", *, move: bool) -> dict[str, int]:
    """As a flow if there is a Prefect server to show it."""
    if not server.is_known(job.workspace):
        with steps.retrying():
            return sort_and_alert(job, move=move)
    with server.connection(job.workspace) as connect:
        from vendimia.flows.catalog import catalog

        connect()
        return catalog(job.model, job.source, job.destination, str(job.workspace.root), move, job.gpu)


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
        store.bundle(workspace, name, chosen).tensors  # noqa: B018 (a version that cannot be loaded is refused)
        if version is None:
            registry.rollback()
        elif chosen != registry.champion:
            registry.promote(chosen)
        routine.publish(runner, [name] if workspace.dataset(name).report.exists() else [])
        forgotten.after_run(workspace)
        return Registry(workspace, name).find().version
