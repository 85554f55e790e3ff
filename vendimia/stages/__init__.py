"""The functions that stage_table.py names. Each works on settings and paths, and touches neither Git nor DVC."""

import importlib
import operator
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vendimia.caching import noting_portable
from vendimia.config.params import known_dataset, load_params
from vendimia.config.schema import Dataset, Params
from vendimia.data.spark import Site
from vendimia.errors import UserError
from vendimia.files import write_json
from vendimia.layout import DatasetPaths, Workspace
from vendimia.stage_table import BY_NAME, Stage

if TYPE_CHECKING:
    from vendimia.features.cluster import Cluster

# Runs a step for each of these candidates. Returns the results, and the causes of those that failed.
FanOut = Callable[[Stage, Iterable[str]], tuple[dict[str, Any], dict[str, str]]]


class CandidatesFailed(UserError):
    """A stage did what it could for the other candidates. It is not recorded, so the next run tries again."""

    def __init__(self, name: str, causes: dict[str, str]) -> None:
        super().__init__(name, causes)
        self.name, self.causes = name, causes

    def __str__(self) -> str:
        listed = " ".join(f"{key}: {cause}" for key, cause in self.causes.items())
        return f"Nothing was promoted, as {len(self.causes)} of the candidates for {self.name} failed. {listed}"


@dataclass(frozen=True)
class Context:
    workspace: Workspace
    params: Params
    name: str
    parallel: FanOut | None = None
    in_worker: Callable[[Stage], Future[Any]] | None = None
    in_driver: Callable[[Callable[[], None]], None] = operator.call
    # A job on another machine is handed its starting weights, and keeps its checkpoints on S3.
    weights: Mapping[str, Path] = field(default_factory=dict)  # by role
    checkpoints: str | None = None

    @property
    def dataset(self) -> Dataset:
        return self.params.datasets[self.name]

    @property
    def paths(self) -> DatasetPaths:
        return self.workspace.dataset(self.name)

    @property
    def site(self) -> Site:
        return Site(self.params.compute, self.workspace, self.dataset.source)

    @property
    def cluster(self) -> "Cluster | None":
        from vendimia.features.cluster import Cluster  # too slow to import for a run with nothing to do

        return Cluster(self.site, self.in_driver) if self.params.compute.spark_master else None

    def run(self, stage: Stage, *candidate: str) -> Any:
        """In this process."""
        module, _, name = stage.function.partition(":")
        with noting_portable() as used:
            result = getattr(importlib.import_module(f"{__name__}.{module}"), name)(self, *candidate)
        note = self.workspace.portable(self.name) / ".".join([stage.name, *candidate, "json"])
        write_json(note, sorted(f"{path.parent.name}/{path.name}" for path in used))
        return result

    def start(self, step: Stage) -> Future[Any]:
        """In a worker, beside the caller. Under `dvc repro` it is done at once, in this process."""
        if self.in_worker:
            return self.in_worker(step)
        (done := Future[Any]()).set_result(self.run(step))
        return done

    def fan_out(self, step: Stage, keys: Iterable[str]) -> tuple[dict[str, Any], dict[str, str]]:
        """Side by side in a flow. Under `dvc repro` one after another, and the first failure stops the stage."""
        if self.parallel:
            return self.parallel(step, keys)
        return {key: self.run(step, key) for key in keys}, {}


def run_stage(workspace: Workspace, stage: str, name: str, *candidate: str, **options: Any) -> Any:
    params = load_params(workspace.params)
    context = Context(workspace, params, known_dataset(params.datasets, name), **options)
    if stage not in BY_NAME or BY_NAME[stage].per_candidate != bool(candidate):
        raise UserError(f"'{stage}' is not one of this release's stages: run `vendimia sync` to rewrite dvc.yaml.")
    if candidate and candidate[0] not in params.entrants(name):
        raise UserError("dvc.yaml names other candidates than params.yaml: run `vendimia sync` to rewrite it.")
    return context.run(BY_NAME[stage], *candidate)
