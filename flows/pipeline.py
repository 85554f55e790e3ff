"""The retraining pipeline. stage_table.py lists its stages. In a flow, each step is one of Prefect's tasks."""

from contextlib import nullcontext

from vendimia.data import spark
from vendimia.flows import driver
from vendimia.flows.driver import Work
from vendimia.flows.ui import show_leaderboard
from vendimia.stage_table import DATA, MODELS
from vendimia.tasks import routine, steps
from vendimia.tasks.runner import Runner
from vendimia.workspace import shared_cache


def pipeline(runner: Runner, work: Work) -> None:
    steps.call("pull-features", shared_cache.pull, runner.workspace, work.due)
    for name in work.due:
        with nullcontext() if work.has_options else work.recording_failure(name):
            steps.call(f"check@{name}", routine.check, runner, name, work.stale[name])

    for name in work.succeeded(work.due):
        with work.recording_failure(name):
            routine.start_early(runner, name)
            runner.update(DATA, name)  # ingest, prepare, group, split, oversample
    if not routine.trains_on_spark(runner.params, work.due):
        spark.stop()

    for name in work.succeeded(work.due):
        with work.recording_failure(name):
            runner.update(MODELS, name)  # race, train each candidate, select
            steps.call(f"register@{name}", routine.register, runner, name, work.accept_shrink)  # and gate
            steps.call(f"leaderboard@{name}", show_leaderboard, runner.workspace, name)

    driver.finish(runner, work)  # report, push
