"""The retraining pipeline."""

from prefect import flow
from prefect.task_runners import ThreadPoolTaskRunner

from vendimia.data import spark
from vendimia.errors import UserError
from vendimia.flows.notifications import on_new_champion
from vendimia.flows.supervision import Failures, supervised
from vendimia.layout import Workspace
from vendimia.tasks import effects, stages
from vendimia.tasks.runner import runner, running
from vendimia.workspace import pruning, state


@flow(task_runner=ThreadPoolTaskRunner(max_workers=64), persist_result=False)
def retrain(workspace: str = ".", name: str | None = None, stale: dict[str, list[str]] | None = None) -> None:
    """Bring a workspace, or one data set of it, up to date. `stale` is for a caller that has just looked."""
    place = Workspace.at(workspace)
    with supervised(place) as send:
        stale = stale or effects.refresh(place, name)
        due, failures = state.unfinished(place, stale), Failures()
        with on_new_champion(send, place, stale), running(place):
            for each in due:
                effects.check(place, each, stale[each])
            for each in due:
                with failures.of(each):
                    prepare_data(place, each)
            spark.stop()
            for each in failures.succeeded(due):
                with failures.of(each):
                    train_and_select(place, each)
                    effects.gate_and_register(place, each)
                    effects.show_leaderboard(place, each)
            for each in (registered := failures.succeeded(stale)):
                with failures.of(each):
                    effects.report(place, each)
            if registered:
                effects.push(place, failures.succeeded(registered))
        failures.check()
        if due:
            pruning.prune(place)


def prepare_data(workspace: Workspace, name: str) -> None:
    stages.ingest(workspace, name)
    stages.prepare(workspace, name)
    stages.split(workspace, name)
    stages.oversample(workspace, name)


def train_and_select(workspace: Workspace, name: str) -> None:
    params, paths = runner(workspace).params, workspace.dataset(name)
    failed: dict[str, str] = {}
    stages.fan_out(stages.check_weights, workspace, name, params.entrants(name), failed)
    stages.plan(workspace, name)
    stages.fan_out(stages.trial, workspace, name, params.racers(name), failed)
    stages.excuse(params.racers(name), failed, paths.trial)
    stages.fan_out(stages.refine, workspace, name, params.refinements(name), failed)
    stages.excuse(params.refinements(name), failed, paths.refinement)
    stages.race(workspace, name)
    stages.fan_out(stages.train, workspace, name, params.entrants(name), failed)
    if failed:
        causes = " ".join(f"{key}: {cause}" for key, cause in failed.items())
        raise UserError(f"Nothing was promoted, as {len(failed)} of the candidates for {name} failed. {causes}")
    stages.select(workspace, name)
