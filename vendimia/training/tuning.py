"""The recipes that take a training loop: a hidden head, fine-tuning, and training from scratch."""

from pathlib import Path

import torch
from torch import nn

from vendimia import storage
from vendimia.config.schema import Candidate
from vendimia.data.balance import group_weights
from vendimia.data.records import TRAIN, VAL
from vendimia.models import networks
from vendimia.models.graph_cache import WeightsFile, graph_files
from vendimia.models.head import Dense
from vendimia.training.batches import Batches, CachedBatches, PixelBatches, Row
from vendimia.training.checkpoints import Checkpoint
from vendimia.training.loop import Learner, Loop
from vendimia.training.recipes import Job, Trained


def tune(job: Job, checkpoint: Checkpoint, scratch: Path) -> Trained:
    candidate = job.candidate
    backbone = networks.restore(job.spec, job.start.path())
    layers = {} if candidate.recipe == "head" else networks.last_layers(backbone, candidate.unfreeze)
    body, batches = _body_and_batches(job, backbone)
    with torch.no_grad():
        width = backbone(torch.zeros(1, 3, job.spec.size, job.spec.size)).shape[1]
    torch.manual_seed(job.seed)
    head = _head(candidate, width, len(job.task.classes))
    whole = bool(layers) and candidate.unfreeze is None
    learner = Learner(body=body, head=head, layers=list(layers.values()), whole=whole, task=job.task)
    curves = Loop(learner, batches, candidate, job.seed, job.title).run(_rows(job, TRAIN), _rows(job, VAL), checkpoint)

    dense = None  # a kernel head replaces the one that guided the tuning
    if candidate.head_kind != "kernel":
        linear = [layer for layer in head if isinstance(layer, nn.Linear)]
        dense = Dense([(layer.weight.detach().numpy(), layer.bias.detach().numpy()) for layer in linear])
    if candidate.caches_activations:
        state = backbone.state_dict().items()
        tuned = {key: value.numpy() for key, value in state if key.rpartition(".")[0] in layers}
        return Trained(
            backbone=graph_files(job.spec, job.start, tuned, job.cache), tuned=tuned, dense=dense, curves=curves
        )
    storage.write(str(scratch), networks.serialise(backbone.state_dict()))
    return Trained(backbone=graph_files(job.spec, WeightsFile.at(scratch), {}, job.cache), dense=dense, curves=curves)


def _body_and_batches(job: Job, backbone: nn.Module) -> tuple[nn.Module, Batches]:
    if not job.candidate.caches_activations:
        batches = PixelBatches(job.pictures, job.spec, job.cache, job.seed, augment=job.candidate.augment)
        batches.cache([example.hash for example in job.examples if example.split in (TRAIN, VAL)], job.title)
        return nn.Sequential(networks.Normalise(job.spec), backbone), batches
    views, features = job.candidate.views or 0, job.features(job.untrained())
    features.fill(job.views(range(1)) + job.views(range(1, views + 1), TRAIN))
    return networks.trunk_and_tail(job.spec, backbone)[1], CachedBatches(features.cached, views)


def _head(candidate: Candidate, width: int, classes: int) -> nn.Sequential:
    if candidate.head_kind != "hidden":
        return nn.Sequential(nn.Linear(width, classes))
    hidden = candidate.hidden_width
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(candidate.dropout), nn.Linear(hidden, classes))


def _rows(job: Job, split: str) -> list[Row]:
    """Oversampling evens out the classes by their groups, so without it an epoch shows every picture once."""
    examples = [example for example in job.examples if example.split == split]
    codes, shares = job.task.codes([each.label for each in examples]).tolist(), [1.0] * len(examples)
    if job.candidate.oversample:
        shares = group_weights([example.group for example in examples]).tolist()
    rows = zip(examples, codes, shares, strict=True)
    return [Row(each.hash, code, n, share) for each, code, share in rows for n in range(job.repeats(each))]
