"""A run that the review page starts. It is a child process, which writes its state to a file for the page to show."""

import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import vendimia
from vendimia import processes, progress
from vendimia.errors import describe
from vendimia.files import read_json, write_json
from vendimia.layout import Workspace

IDLE, RUNNING, DONE, FAILED = "idle", "running", "done", "failed"


@dataclass(frozen=True)
class RunState:
    status: str
    text: str = ""  # the last progress, or the verdict, or the error
    done: int = 0
    total: int = 0
    is_champion: bool = False
    headline: list[str] = field(default_factory=list)


class Run:
    def __init__(self, workspace: Workspace, name: str, scratch: Path) -> None:
        self._workspace, self._name, self._file = workspace, name, scratch / "run.json"
        self._child: processes.Child | None = None

    def start(self) -> None:
        if self.state().status != RUNNING:
            write_json(self._file, asdict(RunState(RUNNING, "Starting")))
            arguments = str(self._workspace.root), self._name, str(self._file)
            self._child = processes.start(__name__, *arguments, log=self._workspace.log("review-run"), env={})

    def state(self) -> RunState:
        if not self._child:
            return RunState(IDLE)
        has_ended, state = self._child.poll() is not None, RunState(**read_json(self._file))
        if has_ended and state.status == RUNNING:
            return RunState(FAILED, f"The run was cut short: see {self._workspace.log('review-run')}.")
        return state


def _main(root: str, name: str, file: str) -> None:
    processes.die_with_parent()
    written = 0.0

    def show(event: progress.Event) -> None:
        nonlocal written
        if event.done == event.total or time.monotonic() - written > 0.3:
            written = time.monotonic()
            write_json(Path(file), asdict(RunState(RUNNING, event.text, event.done, event.total)))

    try:
        with progress.listening(show):
            result = vendimia.run(workspace=root, name=name)[name]
        verdict = "Nothing changed. " * (not result.changed) + result.verdict
        state = RunState(DONE, verdict, is_champion=result.version == result.champion, headline=result.headline)
    except Exception as error:
        state = RunState(FAILED, describe(error))
    write_json(Path(file), asdict(state))


if __name__ == "__main__":
    _main(*sys.argv[1:])
