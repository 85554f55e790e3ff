"""A task for each stage of dvc.yaml."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from vendimia import progress
from vendimia.errors import describe
from vendimia.files import write_json
from vendimia.layout import Workspace
from vendimia.tasks.policy import step
from vendimia.tasks.runner import runner


@step("ingest@{name}")
def ingest(workspace: Workspace, name: str) -> None:
    runner(workspace).update("ingest", name)


@step("prepare@{name}")
def prepare(workspace: Workspace, name: str) -> None:
    runner(workspace).update("prepare", name)


@step("split@{name}")
def split(workspace: Workspace, name: str) -> None:
    runner(workspace).update("split", name)


@step("oversample@{name}")
def oversample(workspace: Workspace, name: str) -> None:
    runner(workspace).update("oversample", name)


@step("weights@{name}-{key}")
def check_weights(workspace: Workspace, name: str, key: str) -> None:
    runner(workspace).run("fetch", name, key)


@step("plan@{name}")
def plan(workspace: Workspace, name: str) -> None:
    runner(workspace).update("plan", name)


@step("trial@{name}-{key}")
def trial(workspace: Workspace, name: str, key: str) -> None:
    runner(workspace).update("trial", name, key)


@step("refine@{name}-{key}")
def refine(workspace: Workspace, name: str, key: str) -> None:
    runner(workspace).update("refine", name, key)


@step("race@{name}")
def race(workspace: Workspace, name: str) -> None:
    runner(workspace).update("race", name)


@step("train@{name}-{key}")
def train(workspace: Workspace, name: str, key: str) -> None:
    runner(workspace).update("train", name, key)


@step("select@{name}")
def select(workspace: Workspace, name: str) -> None:
    runner(workspace).update("select", name)


def excuse(keys: Iterable[str], failed: dict[str, str], result: Callable[[str], Path]) -> None:
    """Stand-ins for failed trials let the others go on. They are not recorded, so the next run tries again."""
    for key in failed.keys() & keys:
        write_json(result(key), {"reason": "its trial failed"})


def fan_out(task: Any, workspace: Workspace, name: str, keys: Iterable[str], failed: dict[str, str]) -> None:
    """Run a task for each candidate that has not failed, all at once, and add those that fail now."""
    futures = {key: task.submit(workspace, name, key) for key in keys if key not in failed}
    try:
        for key, future in futures.items():
            if isinstance(error := future.result(raise_on_failure=False), BaseException):
                failed[key] = describe(error)
                progress.say(f"{name}-{key} failed: {failed[key]}")
    except BaseException:  # Ctrl-C, or a cancellation from Prefect
        runner(workspace).cancel()
        raise
