"""Train one candidate to the end: network, head, calibration, bundle and scores."""

import math
import platform
import time
from dataclasses import asdict, astuple, replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter

import vendimia
from vendimia.cache_keys import key_of, version_of
from vendimia.caching import mark_used
from vendimia.config.schema import Candidate, Unsure
from vendimia.data.records import TRAIN, VAL
from vendimia.evaluation.calibration import mark_unsure, thresholds_for
from vendimia.evaluation.metrics import OUTCOMES, Outcome, held_out_scores
from vendimia.evaluation.race import Trial
from vendimia.features.extraction import Features
from vendimia.files import atomic, digest, file_hash, remove, write_json
from vendimia.models.bundle import CENTRES, TUNED, short_hashes, write_bundle
from vendimia.models.centres import Centres
from vendimia.parallel import cores
from vendimia.tables import write_rows
from vendimia.training import device as devices
from vendimia.training import fitting
from vendimia.training.checkpoints import Checkpoint
from vendimia.training.cost import measure
from vendimia.training.fitting import Fit
from vendimia.training.loop import Point
from vendimia.training.recipes import Job, Trained, train_network

PACKAGES = ("torch", "torchvision", "timm", "onnxruntime", "albumentations", "pillow", "numpy", "scikit-learn")


def train(job: Job, checkpoints: str, output: Path) -> None:
    """Write `bundle/`, `result.json` and `outcomes.parquet` into `output`.

    The thresholds are those of the default settings. The select stage sets the workspace's own, without retraining.
    """
    started = time.monotonic()
    job = replace(job, examples=sorted(job.examples, key=lambda example: example.hash))  # as `Centres` are read back
    lineage = _lineage(job)
    with atomic(output) as draft:
        trained = train_network(job, Checkpoint(f"{checkpoints}/{_key(lineage)}.pt"), draft / "weights")
        features = served = job.features(trained.backbone)
        if isinstance(features.engine, devices.TorchEngine):
            served = job.features(trained.backbone, on_cpu=True)
        fit = fitting.fit_head(job, trained.dense, features, served)
        temperature, outcomes = fitting.calibrate(job, fit)
        thresholds = thresholds_for(outcomes, Unsure())
        outcomes = fitting.audit(job, fit, mark_unsure(outcomes, thresholds))

        card = {"temperature": temperature, "thresholds": thresholds, "lineage": lineage}
        _write_bundle(draft / "bundle", job, trained, fit, card)
        result = {
            "seconds": round(time.monotonic() - started, 1),
            **_serving(job, draft / "bundle", served),
            "curves": trained.curves or [_only_point(outcomes, split) for split in (TRAIN, VAL)],
        }
        remove(draft / "weights")
        write_rows(draft / OUTCOMES, outcomes)
        write_json(draft / "result.json", result)


def trial(job: Job, scratch: Path) -> Trial:
    """Score a candidate for the race; the job holds only a sample. The result is cached.

    A racer is tried as a kernel head on its frozen backbone, and a refinement with its whole recipe.
    """
    started = time.monotonic()
    if not job.candidate.refines:
        backbone = {"architecture", "weights", "size", "fit", "pooling", "precision", "oversample"}
        job = replace(job, candidate=Candidate(**job.candidate.model_dump(include=backbone)))
    lineage = _lineage(job)
    cached = job.cache / "trials" / f"{digest(_key(lineage), lineage['machine'], key_of('models'))}.json"
    if not cached.exists():
        outcomes = outcomes_of(job, scratch)
        result = Trial(
            outcomes=[outcome for outcome in outcomes if outcome.split == VAL],
            loss=round(_only_point(outcomes, VAL)["loss"], 6),
            gflops=measure(job.spec, job.cache).serving_gflops,
            scores=held_out_scores(outcomes),
            seconds=round(time.monotonic() - started, 1),
        )
        write_json(cached, asdict(result))
    mark_used(cached)
    return TypeAdapter(Trial).validate_json(cached.read_bytes())


def outcomes_of(job: Job, scratch: Path) -> list[Outcome]:
    """Train for the scores alone, and keep no bundle."""
    trained = train_network(job, Checkpoint(f"{scratch}/{_key(_lineage(job))}.pt"), scratch / "weights")
    features = job.features(trained.backbone)
    _, outcomes = fitting.calibrate(job, fitting.fit_head(job, trained.dense, features, features))
    return mark_unsure(outcomes, thresholds_for(outcomes, Unsure()))


def _key(lineage: dict[str, Any]) -> str:
    return digest([lineage[part] for part in ("data_hash", "settings", "code", "base_weights")])


def _only_point(outcomes: list[Outcome], split: str) -> Point:
    """The whole learning curve of a head that is solved and not trained."""
    rows = [outcome for outcome in outcomes if outcome.split == split]
    loss, accuracy = fmean(-math.log(each.likelihood + 1e-12) for each in rows), fmean(each.is_right for each in rows)
    return {"split": split, "epoch": 0, "step": 0, "loss": loss, "accuracy": accuracy}


def _write_bundle(folder: Path, job: Job, trained: Trained, fit: Fit, card: dict[str, Any]) -> None:
    tensors = fit.tensors | {TUNED + name: value for name, value in trained.tuned.items()}
    tensors["trained"] = short_hashes(example.hash for example in job.examples if example.split == TRAIN)
    hashes, views = zip(*fit.centres, strict=True)
    centres = Centres(tensors.pop(CENTRES), short_hashes(hashes), np.array(views, np.uint8))
    shards = list(map(job.pictures.shard, hashes))
    write_bundle(folder, trained.backbone, tensors, centres, shards, classes=job.classes, backbone=job.spec, **card)


def _serving(job: Job, bundle: Path, features: Features) -> dict[str, float]:
    """Size and speed at prediction. The speed is timed on this machine's CPU, and decides nothing."""
    engine, sample = features.engine, [example.hash for example in job.examples[: 4 * cores()]]

    def seconds(hashes: list[str]) -> float:
        started = time.perf_counter()
        list(engine.features(engine.activations(lambda content: job.spec.pixels(job.pictures[content]), hashes)))
        return time.perf_counter() - started

    seconds(sample[: cores()])
    return {
        "megabytes": round(sum(file.stat().st_size for file in bundle.iterdir()) / 1e6, 1),
        "pictures_per_second": round(len(sample) / seconds(sample), 1),
        "gflops": measure(job.spec, job.cache).serving_gflops,
    }


def _lineage(job: Job) -> dict[str, Any]:
    candidate = job.candidate
    origin = (candidate.weights or candidate.architecture) if candidate.starts_pretrained else "random"
    return {
        "data_hash": digest([astuple(example) for example in job.examples], job.spec.rendering.model_dump()),
        "settings": {
            "seed": job.seed,
            "filters": [spec.model_dump() for spec in job.filters],
            **candidate.model_dump(exclude={"presets", "race", "refines"}),
        },
        "base_weights": {"name": origin, "sha256": file_hash(job.start)},
        "code": version_of("models"),
        "packages": {"vendimia": vendimia.__version__, **{package: version(package) for package in PACKAGES}},
        "machine": {
            "python": platform.python_version(),
            "device": torch.cuda.get_device_name() if devices.choose().type == "cuda" else "cpu",
            "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "threads": cores(),
        },
    }
