"""Bring stages up to date, each where the table says: in this process, in a worker, or on AWS Batch."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property, partial
from typing import Any

from vendimia import progress
from vendimia.config.params import load_params
from vendimia.config.schema import Params
from vendimia.data import spark
from vendimia.errors import UserError, describe
from vendimia.files import file_hash, read_json
from vendimia.layout import Workspace
from vendimia.stage_table import TRIAL, WEIGHTS, Place, Stage
from vendimia.stages import CandidatesFailed, run_stage
from vendimia.tasks import steps
from vendimia.tasks.batch import BatchJobs
from vendimia.tasks.processes import Workers
from vendimia.tasks.steps import Call
from vendimia.workspace import dvc, pipeline


class Runner:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.workers = workspace, Workers(workspace)
        self._background, self._started = ThreadPoolExecutor(1), list[Future[Any]]()
        self._params_hash = file_hash(workspace.params)

    @cached_property
    def params(self) -> Params:
        """Read when first needed, so that `rollback` works while the file has a mistake."""
        return load_params(self.workspace.params)

    @cached_property
    def _batch(self) -> BatchJobs | None:
        settings = self.params.compute.batch
        return BatchJobs(self.workspace, self.params, settings) if settings else None

    def update(self, stages: Sequence[Stage], name: str) -> None:
        """Run those of a data set's stages that are stale. If a candidate fails, the others still finish."""
        inputs = read_json(self.workspace.inputs)
        failed: dict[str, str] = {}
        for stage in stages:
            targets = pipeline.targets(stage, self.params, inputs, name)
            if stage.per_candidate:
                jobs = {item["candidate"]: target for target, item in targets.items()}
                calls = {key: partial(self._update, stage, jobs[key], name, key) for key in jobs if key not in failed}
                failed |= self._call_each(stage, name, calls)[1]
            elif not failed:
                try:
                    steps.call(f"{stage.name}@{name}", self._update, stage, *targets, name)
                except CandidatesFailed as error:
                    failed = error.causes
        if failed:
            raise CandidatesFailed(name, failed)

    def run(self, stage: Stage, name: str, *candidate: str) -> Any:
        """Run a stage whether or not it is stale."""
        if stage.place is Place.DRIVER:
            calls = {"parallel": partial(self._fan_out, name), "in_worker": lambda step: self.start(step, name)}
            return run_stage(self.workspace, stage.name, name, *candidate, **calls)
        if stage.place is Place.WORKER_OR_BATCH and self._batch and not self.params.datasets[name].is_few_shot:
            [key] = candidate
            if stage is TRIAL or read_json(self.workspace.dataset(name).order(key))["train"]:
                return self._batch.run(stage, name, key, self.run(WEIGHTS, name, key))
        return self.workers.run(stage.name, name, *candidate)

    def start(self, step: Stage, name: str) -> Future[Any]:
        """Run a step in a worker, after those that were started before it."""
        self._started.append(future := self._background.submit(self.workers.run, step.name, name))
        return future

    def close(self) -> None:
        self.workers.stop()
        while wait(self._started, 0.1).not_done:  # one may be about to start Spark for its worker
            spark.stop()
        spark.stop()
        self._background.shutdown()

    def _update(self, stage: Stage, target: str, name: str, *candidate: str) -> None:
        if not dvc.stale(self.workspace, [target]):
            return
        # Only training is slow enough to be worth a look in DVC's run cache.
        if not (stage.per_candidate and dvc.recall(self.workspace, target)):
            self.run(stage, name, *candidate)
        if file_hash(self.workspace.params) != self._params_hash:
            raise UserError("params.yaml changed during the run, so nothing more is recorded: run again.")
        dvc.record(self.workspace, target)

    def _fan_out(self, name: str, step: Stage, keys: Iterable[str]) -> tuple[dict[str, Any], dict[str, str]]:
        return self._call_each(step, name, {key: partial(self.run, step, name, key) for key in keys})

    def _call_each(self, stage: Stage, name: str, calls: Mapping[str, Call]) -> tuple[dict[str, Any], dict[str, str]]:
        """Each candidate's result, and the causes of those that failed."""
        results, failed, batch = {}, {}, self._batch
        try:
            outcomes = steps.call_each({f"{stage.name}@{name}-{key}": call for key, call in calls.items()})
            for key, outcome in zip(calls, outcomes, strict=True):
                if isinstance(outcome, BaseException):
                    failed[key] = describe(outcome)
                    progress.say(f"{name}-{key} failed: {failed[key]}")
                else:
                    results[key] = outcome
        except BaseException:  # Ctrl-C, or a cancellation from Prefect
            self.workers.stop()
            if batch:
                batch.cancel()
            raise
        return results, failed
