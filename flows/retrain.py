"""The Prefect flow around pipeline.py, which is apart because importing Prefect takes seconds."""

from prefect import flow
from prefect.task_runners import ThreadPoolTaskRunner

from vendimia.config.params import Changes
from vendimia.flows import driver
from vendimia.flows.driver import Work
from vendimia.flows.notifications import Notifier
from vendimia.flows.pipeline import pipeline
from vendimia.flows.ui import logged
from vendimia.layout import Workspace
from vendimia.tasks.runner import Runner

_as_flow = flow(name="retrain", task_runner=ThreadPoolTaskRunner(max_workers=64), persist_result=False)


@_as_flow
def retrain(workspace: str = ".", name: str | None = None) -> None:
    """Bring a workspace, or one data set of it, up to date. This is what schedules and work pools run."""
    notifier = Notifier(place := Workspace.at(workspace))
    with logged():
        notifier.load()
        driver.run(place, Changes(name=name), pipeline=pipeline, notifier=notifier)


def pipeline_in_flow(runner: Runner, work: Work, notifier: Notifier) -> None:
    """Run only the pipeline as a flow, for a driver that is already running outside one."""

    @_as_flow
    def run(workspace: str) -> None:
        with logged(), notifier.on_cancellation():
            notifier.load()
            pipeline(runner, work)

    run(str(runner.workspace.root))
