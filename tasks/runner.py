"""The one seam between a stage and where it runs: this process, a worker on a GPU, or AWS Batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vendimia.config.params import load_params
from vendimia.data import spark
from vendimia.errors import UserError
from vendimia.files import file_hash, read_json
from vendimia.layout import Workspace
from vendimia.stages import MODULES, run_stage
from vendimia.tasks.batch import BatchJobs
from vendimia.tasks.processes import Workers
from vendimia.workspace import dvc
from vendimia.workspace.state import stages_of

_open: dict[Path, "Runner"] = {}


class Runner:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.params = workspace, load_params(workspace.params)
        self._settings = file_hash(workspace.params)
        self.workers = Workers(workspace)
        batch = self.params.compute.batch
        self._batch = batch and BatchJobs(workspace, self.params, batch)

    def update(self, stage: str, *args: str) -> None:
        """Bring one stage of dvc.yaml up to date: ask DVC, run it if it is stale, and record it."""
        target = f"{stage}@{'-'.join(args)}"
        if stage == "ingest" and f"ingest@{args[0]}" not in stages_of(self.workspace, self.params, args[0]):
            target = f"download@{args[0]}"
        if not dvc.stale(self.workspace, [target]):
            return
        if not (stage in ("trial", "refine", "train") and dvc.recall(self.workspace, target)):
            self.run(stage, *args)
        if file_hash(self.workspace.params) != self._settings:
            raise UserError("params.yaml changed during the run, so nothing more is recorded: run again.")
        dvc.record(self.workspace, target)

    def run(self, stage: str, *args: str) -> Any:
        if stage == "train" and self._batch and read_json(self.workspace.dataset(args[0]).order(args[1]))["train"]:
            return self._batch.train(args[0], args[1], Path(self.workers.run("fetch", *args)))
        if MODULES[stage] == "data":  # these share this process's Spark session
            return run_stage(self.workspace, stage, *args)
        return self.workers.run(stage, *args)

    def close(self) -> None:
        self.workers.stop()
        spark.stop()

    def cancel(self) -> None:
        self.workers.stop()
        if self._batch:
            self._batch.cancel()


def runner(workspace: Workspace) -> Runner:
    return _open[workspace.root]


@contextmanager
def running(workspace: Workspace) -> Iterator[Runner]:
    """Open the workspace's runner for the tasks to find, unless it is open already."""
    if workspace.root in _open:
        yield _open[workspace.root]
        return
    opened = _open[workspace.root] = Runner(workspace)
    try:
        yield opened
    finally:
        del _open[workspace.root]
        opened.close()
