"""Train one candidate to the end: network, head, calibration, bundle and scores."""

import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import vendimia
from vendimia import machine
from vendimia.cache_keys import version_of
from vendimia.caching import remembered
from vendimia.config.schema import PARTNER, SCREEN
from vendimia.data.records import TRAIN, VAL, Example
from vendimia.evaluation.calibration import mark_unsure
from vendimia.evaluation.metrics import OUTCOMES, Outcome, cross_entropy, held_out_scores
from vendimia.evaluation.race import Trial
from vendimia.files import atomic, digest, digest_of_rows, remove, write_json
from vendimia.listing import visible
from vendimia.models.bundle import TUNED, add_member, short_hashes, write_bundle
from vendimia.models.centres import Centres
from vendimia.models.head import CENTRES
from vendimia.parallel import cores
from vendimia.tables import write_rows
from vendimia.training.assembly import TrainedModel, TrainedNetwork, assemble
from vendimia.training.cost import measure
from vendimia.training.recipes import Job, Point

PACKAGES = ("torch", "torchvision", "timm", "onnxruntime", "albumentations", "pillow", "numpy", "scikit-learn")


def train(job: Job, checkpoints: str, output: Path) -> None:
    """Write `bundle/`, `result.json` and `outcomes.parquet` into `output`.

    The thresholds are those of the default settings. The select stage sets the workspace's own, without retraining.
    """
    started = time.monotonic()
    job = replace(job, examples=sorted(job.examples, key=lambda example: example.hash))  # as `Centres` are read back
    lineage = lineage_of(job)
    with atomic(output) as draft:
        model = assemble(job, f"{checkpoints}/{_key(lineage)}.pt", draft / "weights", final=True)
        outcomes = mark_unsure(model.outcomes, model.thresholds)
        _write_bundle(draft / "bundle", model, job.examples, lineage)
        result = {
            "seconds": round(time.monotonic() - started, 1),
            "megabytes": round(sum(file.stat().st_size for file in visible(draft / "bundle")) / 1e6, 1),
            "pictures_per_second": round(1 / _per_picture(model, _seconds), 1),
            "gflops": _gflops(model),
            "curves": model.networks[0].trained.curves or _only_points(outcomes),
        }
        remove(draft / "weights")
        write_rows(draft / OUTCOMES, outcomes)
        write_json(draft / "result.json", result)


def trial(job: Job, scratch: Path) -> Trial:
    """Score a candidate for the race; the job holds only a sample.

    A racer is tried as a kernel head on its frozen backbone, with any members, and a refinement with its whole recipe.
    """
    started = time.monotonic()
    model = unsaved(job if job.candidate.refines else replace(job, candidate=job.candidate.frozen()), scratch)
    outcomes = mark_unsure(model.outcomes, model.thresholds)
    judged = [outcome for outcome in outcomes if outcome.calibrates]
    return Trial(judged, _gflops(model), held_out_scores(outcomes), round(time.monotonic() - started, 1))


def unsaved(job: Job, scratch: Path) -> TrainedModel:
    """Train for the scores alone, and keep no bundle."""
    model = assemble(job, f"{scratch}/{_key(lineage_of(job))}.pt", scratch / "weights", final=False)
    remove(scratch / "weights")
    return model


def _key(lineage: dict[str, Any]) -> str:
    return digest([lineage[part] for part in ("data_hash", "settings", "code", "base_weights")])


def _only_points(outcomes: Sequence[Outcome]) -> list[Point]:
    """The whole learning curve of a head that is solved and not trained. It has none if nothing is held out."""
    rows = {split: [each for each in outcomes if each.split == split] for split in (TRAIN, VAL)}
    return [
        {
            "split": split,
            "epoch": 0,
            "step": 0,
            "loss": cross_entropy(some),
            "accuracy": fmean(e.is_right for e in some),
        }
        for split, some in (rows.items() if all(rows.values()) else ())
    ]


def _write_bundle(folder: Path, model: TrainedModel, examples: Sequence[Example], lineage: dict[str, Any]) -> None:
    """A member is written first, as a bundle of its own, and then moved in."""
    if model.screen:
        _write_bundle(folder / SCREEN, model.screen, [], {})
        add_member(folder, SCREEN, folder / SCREEN)
    job = model.networks[0].job
    views = job.views(range(1)) + job.augmented
    hashes, numbers = zip(*(views[row] for row in model.fit.centres.tolist()), strict=True)
    shards = [job.pictures.shard(content).name for content in hashes]
    card = {"classes": job.task.classes, "temperature": model.fit.temperature, "thresholds": model.thresholds}

    def write(place: Path, number: int, examples: Sequence[Example], lineage: dict[str, Any]) -> None:
        network, tensors = model.networks[number], model.fit.heads[number].tensors()
        tensors |= {TUNED + name: value for name, value in network.trained.tuned.items()}
        tensors["trained"] = short_hashes(example.hash for example in examples if example.split == TRAIN)
        centres = Centres(tensors.pop(CENTRES), short_hashes(hashes), np.array(numbers, np.uint8))
        own = {"backbone": network.job.spec, "lineage": lineage or {"settings": network.job.candidate.recipe_settings}}
        write_bundle(place, network.trained.backbone, tensors, centres, shards, **card, **own)

    if len(model.networks) > 1:
        write(folder / PARTNER, 1, [], {})
        add_member(folder, PARTNER, folder / PARTNER)
    write(folder, 0, examples, lineage)


def _per_picture(model: TrainedModel, cost: Callable[[TrainedNetwork], float]) -> float:
    """The mean cost of a prediction, from each network's. The validation pictures show how many are passed on."""
    whole = sum(map(cost, model.networks))
    if not model.screen:
        return whole
    return _per_picture(model.screen, cost) + whole * fmean(not e.screened for e in model.outcomes if e.split == VAL)


def _gflops(model: TrainedModel) -> float:
    return round(_per_picture(model, lambda each: measure(each.job.spec, each.job.cache).serving_gflops), 4)


def _seconds(network: TrainedNetwork) -> float:
    """Seconds for one picture to pass through this network. It is timed once on this CPU, and decides nothing."""
    job, engine = network.job, network.features.engine

    def timed(count: int) -> float:
        started, hashes = time.perf_counter(), [example.hash for example in job.examples[:count]]
        list(engine.features(engine.activations(lambda content: job.spec.pixels(job.pictures[content]), hashes)))
        return (time.perf_counter() - started) / len(hashes)

    def warmed_up() -> float:
        timed(cores())
        return timed(4 * cores())

    path = job.cache / "graphs" / f"{digest(engine.key, platform.node(), cores())}.json"
    return float(remembered(path, warmed_up, portable=False))


def _device() -> str:
    if not machine.trains_on_gpu():
        return "cpu"
    import torch

    return str(torch.cuda.get_device_name())


def lineage_of(job: Job) -> dict[str, Any]:
    candidate = job.candidate
    origin = (candidate.weights or candidate.architecture) if candidate.starts_pretrained else "random"
    return {
        "data_hash": digest(digest_of_rows(job.examples), job.spec.rendering.model_dump()),
        "settings": {
            "seed": job.seed,
            "filters": [spec.model_dump() for spec in job.filters],
            **candidate.recipe_settings,
            "members": {role: member.model_dump(exclude_defaults=True) for role, (member, _) in job.members.items()},
        },
        "base_weights": {
            "name": origin,
            "sha256": job.start.sha256,
            **{role: start.sha256 for role, (_, start) in job.members.items()},
        },
        **({} if job.names is None else {"names": dict(job.names)}),
        "code": version_of("models"),
        "packages": {"vendimia": vendimia.__version__, **{package: version(package) for package in PACKAGES}},
        "machine": {
            "python": platform.python_version(),
            "device": _device(),
            "cpu": machine.processor(),
            "threads": cores(),
        },
    }
