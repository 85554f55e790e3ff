"""The retraining pipeline. stage_table.py lists its stages."""

from prefect import flow
from prefect.task_runners import ThreadPoolTaskRunner

from vendimia.config.params import Changes
from vendimia.data import spark
from vendimia.flows import driver
from vendimia.flows.driver import Work
from vendimia.flows.notifications import Notifier
from vendimia.flows.ui import logged, show_leaderboard
from vendimia.layout import Workspace
from vendimia.stage_table import DATA, MODELS
from vendimia.tasks import routine, steps
from vendimia.tasks.runner import Runner

_as_flow = flow(name="retrain", task_runner=ThreadPoolTaskRunner(max_workers=64), persist_result=False)


def pipeline(runner: Runner, work: Work) -> None:
    for name in work.due:
        steps.call(f"check@{name}", routine.check, runner, name, work.stale[name])
    for name in work.due:
        with work.recording_failure(name):
            runner.update(DATA, name)  # ingest, prepare, group, split, oversample
    spark.stop()
    for name in work.succeeded(work.due):
        with work.recording_failure(name):
            runner.update(MODELS, name)  # race, train each candidate, select
            steps.call(f"register@{name}", routine.register, runner, name)  # with the gate's verdict
            steps.call(f"leaderboard@{name}", show_leaderboard, runner.workspace, name)
    driver.finish(runner, work)  # report, push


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
