"""Notify that a champion's pictures have drifted: once, from whichever process sees it first."""

import importlib.util
import sys
import time
from typing import TYPE_CHECKING

from vendimia import processes
from vendimia.flows.notifications import Notifier, block_name
from vendimia.layout import Workspace
from vendimia.tasks import steps
from vendimia.watching.answers import AnswerLog
from vendimia.workspace.registry import newest_registry

if TYPE_CHECKING:
    from vendimia.sorting.job import Sorting

LOOK_SECONDS, RETRY_SECONDS = 2, 300


def announce_drift(notifier: Notifier, workspace: Workspace, name: str) -> None:
    if block_name(workspace) and (found := _news(workspace, name)) and not notifier.send(*found):
        _release(workspace, name)


def sort_and_alert(job: "Sorting", *, move: bool) -> dict[str, int]:
    counts: dict[str, int] = steps.call("sort", job.run, move=move)  # a retry resumes from the journal
    announce_drift(Notifier(job.workspace), job.workspace, job.name)
    return counts


def _news(workspace: Workspace, name: str) -> tuple[str, str] | None:
    champion, log = newest_registry(workspace, name).champion, AnswerLog(workspace, name)
    if champion and (evidence := log.drift(champion)) and log.claim_alert(champion):
        body = f"{name}@{champion.version}: {' '.join(evidence)} Label some with `vendimia review {name}`."
        return "Vendimia's pictures have drifted", body
    return None


def _release(workspace: Workspace, name: str) -> None:
    if champion := newest_registry(workspace, name).champion:
        AnswerLog(workspace, name).release_alert(champion)


class BackgroundAlert:
    """For a server, which sends from a child process, so that it never holds Prefect. Without Prefect, a run sends."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name, self._next = workspace, name, 0.0
        self._child: processes.Child | None = None

    def __call__(self) -> None:
        if time.monotonic() < self._next or (self._child and self._child.poll() is None):
            return
        has_failed, self._child = self._child and self._child.returncode, None
        self._next = time.monotonic() + (RETRY_SECONDS if has_failed else LOOK_SECONDS)
        can_send = not has_failed and block_name(self._workspace) and importlib.util.find_spec("prefect")
        if can_send and (found := _news(self._workspace, self._name)):
            arguments = str(self._workspace.root), self._name, *found
            self._child = processes.start(__name__, *arguments, log=self._workspace.log("alerts"), env={})


def _main(root: str, name: str, subject: str, body: str) -> None:
    processes.die_with_parent()
    if not Notifier(workspace := Workspace.at(root)).send(subject, body):
        _release(workspace, name)
        sys.exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
