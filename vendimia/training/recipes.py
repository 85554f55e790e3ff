"""The recipes: how a candidate's starting weights become a trained backbone and head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from vendimia import storage
from vendimia.config.schema import Candidate, Filter
from vendimia.data.balance import group_weights
from vendimia.data.records import TRAIN, VAL, Example
from vendimia.data.shards import Pictures
from vendimia.features.extraction import Features, View
from vendimia.models import networks
from vendimia.models.engine import Engine
from vendimia.models.graph_cache import graph_files
from vendimia.models.spec import BackboneSpec
from vendimia.training import device as devices
from vendimia.training.batches import Batches, CachedBatches, PixelBatches, Row
from vendimia.training.checkpoints import Checkpoint
from vendimia.training.loop import Learner, Loop, Point
from vendimia.training.weights import spec_of


@dataclass(frozen=True, kw_only=True)
class Job:
    """One candidate on one data set."""

    title: str
    candidate: Candidate
    seed: int
    filters: Sequence[Filter]
    examples: Sequence[Example]
    pictures: Pictures
    start: Path  # the starting weights
    cache: Path
    members: Mapping[str, tuple[Candidate, Path]] = field(default_factory=dict)  # by role, with their starting weights

    def member(self, role: str) -> "Job":
        candidate, start = self.members[role]
        return replace(self, title=f"{self.title} {role}", candidate=candidate, start=start, members={})

    @cached_property
    def classes(self) -> list[str]:
        return sorted({example.label for example in self.examples})

    @cached_property
    def spec(self) -> BackboneSpec:
        return spec_of(self.candidate, self.filters, self.pictures.rendering)

    def repeats(self, example: Example) -> int:
        return example.repeats if self.candidate.oversample else 1

    def views(self, numbers: range, split: str | None = None) -> list[View]:
        return [(e.hash, number) for number in numbers for e in self.examples if split in (None, e.split)]

    def features(self, trained: "Trained", *, on_cpu: bool = False) -> Features:
        def read(name: str) -> bytes:
            return trained.backbone[name].read_bytes()

        on_gpu = devices.runs_backbones() and not on_cpu
        engine = devices.TorchEngine(self.spec, read, trained.tuned) if on_gpu else Engine(self.spec, read)
        return Features(engine, self.pictures, self.cache, f"{self.title} features", self.seed)

    def backbone(self, weights: Path, tuned: Mapping[str, NDArray] | None = None) -> dict[str, Path]:
        return graph_files(self.spec, weights, tuned or {}, self.cache)


@dataclass(frozen=True, kw_only=True)
class Trained:
    backbone: dict[str, Path]  # its graphs and weights
    tuned: dict[str, NDArray] = field(default_factory=dict)  # the tail's layers, which override those weights
    dense: dict[str, NDArray] = field(default_factory=dict)
    curves: list[Point] = field(default_factory=list)


def train_network(job: Job, checkpoint: Checkpoint, scratch: Path) -> Trained:
    candidate = job.candidate
    if candidate.is_solved:
        return Trained(backbone=job.backbone(job.start))
    backbone = networks.restore(job.spec, job.start)
    layers = {} if candidate.recipe == "head" else networks.last_layers(backbone, candidate.unfreeze)
    body, batches = _body_and_batches(job, backbone)
    with torch.no_grad():
        width = backbone(torch.zeros(1, 3, job.spec.size, job.spec.size)).shape[1]
    torch.manual_seed(job.seed)
    head = _head(candidate, width, len(job.classes))
    whole = bool(layers) and candidate.unfreeze is None
    learner = Learner(body=body, head=head, layers=list(layers.values()), whole=whole)
    curves = Loop(learner, batches, candidate, job.seed, job.title).run(_rows(job, TRAIN), _rows(job, VAL), checkpoint)

    linear = [layer for layer in head if isinstance(layer, nn.Linear)]
    dense = {
        f"dense.{i}.{key}": value.numpy()
        for i, layer in enumerate(linear)
        for key, value in layer.state_dict().items()
        if candidate.head_kind != "kernel"  # a kernel head replaces the one that guided the tuning
    }
    if candidate.caches_activations:
        state = backbone.state_dict().items()
        tuned = {key: value.numpy() for key, value in state if key.rpartition(".")[0] in layers}
        return Trained(backbone=job.backbone(job.start, tuned), tuned=tuned, dense=dense, curves=curves)
    storage.write(str(scratch), networks.serialise(backbone.state_dict()))
    return Trained(backbone=job.backbone(scratch), dense=dense, curves=curves)


def _body_and_batches(job: Job, backbone: nn.Module) -> tuple[nn.Module, Batches]:
    if not job.candidate.caches_activations:
        batches = PixelBatches(job.pictures, job.spec, job.cache, job.seed, augment=job.candidate.augment)
        batches.cache([example.hash for example in job.examples if example.split in (TRAIN, VAL)], job.title)
        return nn.Sequential(networks.Normalise(job.spec), backbone), batches
    views, features = job.candidate.views or 0, job.features(Trained(backbone=job.backbone(job.start)))
    features.fill(job.views(range(1)) + job.views(range(1, views + 1), TRAIN))
    return networks.trunk_and_tail(job.spec, backbone)[1], CachedBatches(features.cached, views)


def _head(candidate: Candidate, width: int, classes: int) -> nn.Sequential:
    if candidate.head_kind != "hidden":
        return nn.Sequential(nn.Linear(width, classes))
    hidden = candidate.hidden_width
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(candidate.dropout), nn.Linear(hidden, classes))


def _rows(job: Job, split: str) -> list[Row]:
    examples = [example for example in job.examples if example.split == split]
    targets = np.searchsorted(job.classes, [example.label for example in examples]).tolist()
    rows = zip(examples, targets, group_weights([example.group for example in examples]).tolist(), strict=True)
    return [Row(each.hash, target, n, share) for each, target, share in rows for n in range(job.repeats(each))]
