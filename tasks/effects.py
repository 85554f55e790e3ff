"""Tasks for what the flow alone does: the checks, the gate, the registry, the report and remotes."""

from prefect.artifacts import create_table_artifact

from vendimia.config.params import Changes
from vendimia.data import spark
from vendimia.files import read_json
from vendimia.layout import Workspace
from vendimia.report.leaderboard import leaderboard
from vendimia.tasks import routine
from vendimia.tasks.policy import step
from vendimia.tasks.runner import runner
from vendimia.workspace import promotion


@step("refresh")
def refresh(workspace: Workspace, name: str | None) -> dict[str, list[str]]:
    return routine.refresh(workspace, Changes(name=name))


@step("check@{name}")
def check(workspace: Workspace, name: str, stale: list[str]) -> None:
    """Find a missing Java or an unknown architecture before any stage runs."""
    if f"prepare@{name}" in stale:
        spark.check_java()
    runner(workspace).run("check", name)


@step("register@{name}")
def gate_and_register(workspace: Workspace, name: str) -> None:
    if not promotion.registered(workspace, name):
        promotion.register(workspace, name, promotion.gate(workspace, runner(workspace).params, name))


@step("report@{name}")
def report(workspace: Workspace, name: str) -> None:
    routine.conclude(workspace, name)


@step("leaderboard@{name}")
def show_leaderboard(workspace: Workspace, name: str) -> None:
    rows = leaderboard(read_json(workspace.dataset(name).metrics))
    create_table_artifact(
        rows, key=f"{name.lower().replace('_', '-')}-leaderboard", description=f"Candidates for `{name}`"
    )


@step("push")
def push(workspace: Workspace, names: list[str]) -> None:
    routine.publish(workspace, names)
