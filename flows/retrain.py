"""The retraining pipeline. stage_table.py lists its stages."""

from functools import partial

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
from vendimia.tasks import routine
from vendimia.tasks.policy import PrefectTasks
from vendimia.tasks.runner import Runner

_as_flow = flow(name="retrain", task_runner=ThreadPoolTaskRunner(max_workers=64), persist_result=False)


def pipeline(runner: Runner, work: Work) -> None:
    for name in work.due:
        runner.tasks.call(f"check@{name}", partial(routine.check, runner, name, work.stale[name]))
    for name in work.due:
        with work.on(name):
            runner.update(DATA, name)  # ingest, prepare, split, oversample
    spark.stop()
    for name in work.going(work.due):
        with work.on(name):
            runner.update(MODELS, name)  # race, train each candidate, select
            runner.tasks.call(f"register@{name}", partial(routine.register, runner, name))  # with the gate's verdict
            runner.tasks.call(f"leaderboard@{name}", partial(show_leaderboard, runner.workspace, name))
    driver.finish(runner, work)  # report, push


@_as_flow
def retrain(workspace: str = ".", name: str | None = None) -> None:
    """Bring a workspace, or one data set of it, up to date. This is what schedules and work pools run."""
    notifier = Notifier(place := Workspace.at(workspace))
    with logged():
        notifier.load()
        driver.run(place, Changes(name=name), pipeline=pipeline, notifier=notifier, tasks=PrefectTasks())


def pipeline_in_flow(runner: Runner, work: Work, notifier: Notifier) -> None:
    """For a caller that found work to do before it started Prefect."""

    @_as_flow
    def run(workspace: str) -> None:
        with logged(), notifier.on_cancellation():
            notifier.load()
            runner.tasks = PrefectTasks()
            pipeline(runner, work)

    run(str(runner.workspace.root))
