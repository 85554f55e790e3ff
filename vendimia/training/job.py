"""Train one candidate to the end: network, head, calibration, bundle and scores."""

import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import TypeAdapter

import vendimia
from vendimia import machine
from vendimia.cache_keys import key_of, version_of
from vendimia.caching import remembered
from vendimia.config.schema import PARTNER, SCREEN
from vendimia.data.records import TRAIN, VAL, Example
from vendimia.evaluation.calibration import mark_unsure
from vendimia.evaluation.metrics import OUTCOMES, Outcome, cross_entropy, held_out_scores
from vendimia.evaluation.race import Trial
from vendimia.files import atomic, digest, digest_of_rows, remove, write_json
from vendimia.listing import visible
from vendimia.models.bundle import CENTRES, TUNED, add_member, short_hashes, write_bundle
from vendimia.models.centres import Centres
from vendimia.models.engine import Engine
from vendimia.parallel import cores
from vendimia.tables import write_rows
from vendimia.training.assembly import Model, assemble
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
            "megabytes": megabytes_of(draft / "bundle"),
            "pictures_per_second": round(
                1 / _per_picture(model, lambda each: seconds_of(each.job, each.features.engine)), 1
            ),
            "gflops": _gflops(model),
            "curves": model.trained.curves or [_only_point(outcomes, split) for split in (TRAIN, VAL)],
        }
        remove(draft / "weights")
        write_rows(draft / OUTCOMES, outcomes)
        write_json(draft / "result.json", result)


def trial(job: Job, scratch: Path) -> Trial:
    """Score a candidate for the race; the job holds only a sample. The result is cached.

    A racer is tried as a kernel head on its frozen backbone, with any members, and a refinement with its whole recipe.
    """
    started = time.monotonic()
    if not job.candidate.refines:
        job = replace(job, candidate=job.candidate.frozen())
    lineage = lineage_of(job)
    cached = job.cache / "trials" / f"{digest(_key(lineage), lineage['machine'], key_of('models'))}.json"

    def tried() -> dict[str, Any]:
        model = unsaved(job, scratch)
        outcomes = mark_unsure(model.outcomes, model.thresholds)
        judged = [outcome for outcome in outcomes if outcome.calibrates]
        seconds = round(time.monotonic() - started, 1)
        return asdict(Trial(judged, cross_entropy(judged), _gflops(model), held_out_scores(outcomes), seconds))

    return TypeAdapter(Trial).validate_python(remembered(cached, tried, portable=False))


def unsaved(job: Job, scratch: Path) -> Model:
    """Train for the scores alone, and keep no bundle."""
    model = assemble(job, f"{scratch}/{_key(lineage_of(job))}.pt", scratch / "weights", final=False)
    remove(scratch / "weights")
    return model


def _key(lineage: dict[str, Any]) -> str:
    return digest([lineage[part] for part in ("data_hash", "settings", "code", "base_weights")])


def _only_point(outcomes: list[Outcome], split: str) -> Point:
    """The whole learning curve of a head that is solved and not trained."""
    rows = [outcome for outcome in outcomes if outcome.split == split]
    loss, accuracy = cross_entropy(rows), fmean(each.is_right for each in rows)
    return {"split": split, "epoch": 0, "step": 0, "loss": loss, "accuracy": accuracy}


def _write_bundle(folder: Path, model: Model, examples: Sequence[Example], lineage: dict[str, Any]) -> None:
    job, fit, trained = model.job, model.fit, model.trained
    for role, member in model.members.items():
        _write_bundle(folder / role, member, [], {"settings": member.job.candidate.recipe_settings})
        add_member(folder, role, folder / role)
    tensors = fit.tensors | {TUNED + name: value for name, value in trained.tuned.items()}
    tensors["trained"] = short_hashes(example.hash for example in examples if example.split == TRAIN)
    hashes, views = zip(*fit.centres, strict=True)
    centres = Centres(tensors.pop(CENTRES), short_hashes(hashes), np.array(views, np.uint8))
    shards = [job.pictures.shard(content).name for content in hashes]
    card = {"temperature": model.temperature, "thresholds": model.thresholds, "lineage": lineage}
    write_bundle(folder, trained.backbone, tensors, centres, shards, classes=job.classes, backbone=job.spec, **card)


def _per_picture(model: Model, cost: Callable[[Model], float]) -> float:
    """The mean cost of a prediction, from each network's. The validation pictures show how many are passed on."""
    costs = {role: cost(member) for role, member in model.members.items()}
    passed = fmean(not each.screened for each in model.outcomes if each.split == VAL)
    return costs.get(SCREEN, 0) + passed * (cost(model) + costs.get(PARTNER, 0))


def _gflops(model: Model) -> float:
    return round(_per_picture(model, lambda each: measure(each.job.spec, each.job.cache).serving_gflops), 4)


def megabytes_of(bundle: Path) -> float:
    return round(sum(file.stat().st_size for file in visible(bundle)) / 1e6, 1)


def seconds_of(job: Job, engine: Engine) -> float:
    """One network's, for a picture. It is timed once on this machine's CPU, and decides nothing."""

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
        "code": version_of("models"),
        "packages": {"vendimia": vendimia.__version__, **{package: version(package) for package in PACKAGES}},
        "machine": {
            "python": platform.python_version(),
            "device": _device(),
            "cpu": machine.processor(),
            "threads": cores(),
        },
    }
