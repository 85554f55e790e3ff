"""Tasks for what the flow alone does: the gate, the registry, the report, remotes and notifications."""

from prefect.artifacts import create_table_artifact
from prefect.blocks.core import Block

from vendimia import progress
from vendimia.config.params import Changes, read_document
from vendimia.files import read_json
from vendimia.layout import Workspace
from vendimia.report.leaderboard import leaderboard
from vendimia.tasks import routine
from vendimia.tasks.policy import step
from vendimia.tasks.runner import runner
from vendimia.workspace import promotion, sync


@step("refresh")
def refresh(workspace: Workspace, name: str | None) -> dict[str, list[str]]:
    return routine.refresh(workspace, Changes(name=name))


@step("register@{name}")
def gate_and_register(workspace: Workspace, name: str) -> str | None:
    """Returns the news, if there is a new champion."""
    if promotion.registered(workspace, name):
        return None
    verdict = promotion.gate(workspace, runner(workspace).params, name)
    version = promotion.register(workspace, name, verdict)
    return f"{name}@{version.version} is the new champion: {verdict.reason}." if verdict.promote else None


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
def push(workspace: Workspace) -> None:
    sync.push(workspace)


def notify(workspace: Workspace, subject: str, body: str) -> None:
    """Send through the block that params.yaml names, if any. A message that is lost does not fail a run."""
    try:
        # Read without validation: the failure to report may be a mistake elsewhere in the file.
        if block := read_document(workspace.params).get("notify"):
            Block.load(block).notify(body, subject=subject)
    except Exception as error:
        progress.say(f"The notification was not sent ({type(error).__name__}): check 'notify' in params.yaml.")
