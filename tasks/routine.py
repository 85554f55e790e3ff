"""What a run does before and after its stages. A run with nothing stale does only this, without Prefect."""

from collections.abc import Iterable

from vendimia import progress
from vendimia.config.params import Changes
from vendimia.data import spark
from vendimia.errors import TransientError, UserError
from vendimia.files import remove
from vendimia.layout import Workspace
from vendimia.report import freshness
from vendimia.stage_table import CHECK, PREPARE, REPORT
from vendimia.tasks.runner import Runner
from vendimia.workspace import labels, promotion, setup, state, sync


def refresh(workspace: Workspace, changes: Changes, *, accept_shrink: bool = False) -> dict[str, list[str]]:
    """Pull, save the changes to params.yaml and scan the sources. Returns each data set's stale stages."""
    sync.pull(workspace)
    labels.restore(workspace)
    names = setup.configure(workspace, setup.with_source(workspace, changes), accept_shrink=accept_shrink)
    for name in names:
        labels.track(workspace, name)
    return state.restore_outputs(workspace, names)


def needs_spark(stale: Iterable[str]) -> bool:
    return any(target.startswith(f"{PREPARE.name}@") for target in stale)


def check(runner: Runner, name: str, stale: Iterable[str]) -> None:
    """Find a missing Java or an unknown architecture before any stage runs."""
    if needs_spark(stale):
        spark.check_java()
    runner.run(CHECK, name)


def register(runner: Runner, name: str) -> None:
    if not promotion.registered(runner.workspace, name):
        promotion.register(runner.workspace, name, promotion.gate(runner.workspace, runner.params, name))


def conclude(runner: Runner, name: str) -> None:
    """Commit, apply the gate's verdict and write the report. Idempotent, so it also completes a killed run."""
    setup.commit(runner.workspace, f"Update {name}")
    promotion.apply_verdict(runner.workspace, name)
    update_report(runner, name)


def publish(runner: Runner, names: Iterable[str]) -> None:
    """Push, then update the reports: the push changes the registry if another clone pushed first."""
    sync.push(runner.workspace)
    for name in names:
        try:
            update_report(runner, name)
        except (UserError, TransientError, OSError):
            # Another clone's data is not here yet. A report that names the wrong champion is worse than none.
            remove(runner.workspace.dataset(name).report)
            progress.say("The next `vendimia run` writes the report again.")


def update_report(runner: Runner, name: str) -> None:
    if not freshness.is_current(runner.workspace, name):
        runner.run(REPORT, name)
