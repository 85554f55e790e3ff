"""The recipes: how a candidate's starting weights become a trained backbone and head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from vendimia import machine
from vendimia.config.schema import Candidate, Filter
from vendimia.data.records import NONE, TRAIN, Example
from vendimia.data.shards import Pictures
from vendimia.features.cluster import Cluster
from vendimia.features.extraction import Features, View
from vendimia.models.engine import engine_for
from vendimia.models.graph_cache import WeightsFile
from vendimia.models.head import Dense
from vendimia.models.spec import BackboneSpec
from vendimia.models.task import SingleLabel, Task
from vendimia.training.weights import frozen_graphs, spec_of

Point = dict[str, Any]  # of a learning curve


@dataclass(frozen=True, kw_only=True)
class Job:
    """One candidate on one data set."""

    title: str
    candidate: Candidate
    seed: int
    filters: Sequence[Filter]
    examples: Sequence[Example]
    pictures: Pictures
    start: WeightsFile
    cache: Path
    cluster: Cluster | None = None
    members: Mapping[str, tuple[Candidate, WeightsFile]] = field(default_factory=dict)  # by role
    names: Mapping[str, str] | None = None  # of a few-shot data set: its listed classes, with their descriptions
    root: Path = Path()  # the workspace's, from which a candidate names its own weights

    def member(self, role: str) -> "Job":
        candidate, start = self.members[role]
        return replace(self, title=f"{self.title} {role}", candidate=candidate, start=start, members={})

    @cached_property
    def task(self) -> Task:
        """A list of names never covers a whole heap, so `none of these` is then a class from the start."""
        listed = () if self.names is None else (*self.names, NONE)
        return SingleLabel(sorted({*listed, *(example.label for example in self.examples)} - {""}))

    @cached_property
    def spec(self) -> BackboneSpec:
        return spec_of(self.candidate, self.filters, self.pictures.rendering, cache=self.cache)

    def repeats(self, example: Example) -> int:
        return max(1, example.repeats) if self.candidate.oversample else 1

    def views(self, numbers: range, split: str | None = None) -> list[View]:
        return [(e.hash, number) for number in numbers for e in self.examples if split in (None, e.split)]

    @property
    def augmented(self) -> list[View]:
        """The views of the training pictures that a solved head learns from too."""
        return self.views(range(1, (self.candidate.views or 0) + 1), TRAIN) if self.candidate.is_solved else []

    def features(self, trained: "Trained", *, exact: bool = False, on_cpu: bool = False) -> Features:
        """`exact` ones are the CPU predictor's. Others come from a GPU in the cluster or, unless `on_cpu`, here."""
        files, gpu = trained.backbone, not (exact or on_cpu) and machine.trains_on_gpu()
        engine = engine_for(self.spec, lambda name: files[name].read_bytes(), trained.tuned, gpu=gpu)
        offload = partial(self.cluster.fill, self.spec, files, self.pictures) if self.cluster else None
        return Features(engine, self.pictures, self.cache, f"{self.title} features", self.seed, offload, exact)

    def untrained(self) -> "Trained":
        return Trained(backbone=frozen_graphs(self.spec, self.start, self.cache))


@dataclass(frozen=True, kw_only=True)
class Trained:
    backbone: dict[str, Path]  # its graphs and weights
    tuned: dict[str, NDArray] = field(default_factory=dict)  # the tail's layers, which override those weights
    dense: Dense | None = None
    curves: list[Point] = field(default_factory=list)


def train_network(job: Job, checkpoint: str, scratch: Path) -> Trained:
    if job.candidate.is_solved:
        return job.untrained()
    from vendimia.training.checkpoints import Checkpoint  # only a loop needs PyTorch
    from vendimia.training.tuning import tune

    return tune(job, Checkpoint(checkpoint), scratch)
