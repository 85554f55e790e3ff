"""Train one candidate to the end: network, head, calibration, bundle and scores."""

import itertools
import platform
import time
from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

import vendimia
from vendimia.config.schema import Candidate, Unsure
from vendimia.data.records import TEST, TRAIN, VAL
from vendimia.errors import UserError
from vendimia.evaluation.calibration import fit_temperature, fit_thresholds
from vendimia.evaluation.metrics import Outcome, scores
from vendimia.features.extraction import Features
from vendimia.files import atomic, code_digest, digest, file_hash, remove, write_json
from vendimia.models.bundle import CENTRES, TUNED, Bundle, short_hashes, write_bundle
from vendimia.models.centres import Centres
from vendimia.models.head import Head, dense_logits, embedding, softmax
from vendimia.parallel import chunks, cores
from vendimia.tables import write_rows
from vendimia.training import TRAINING_CODE, solvers
from vendimia.training import device as devices
from vendimia.training.checkpoints import Checkpoint
from vendimia.training.cost import measure
from vendimia.training.loop import Point
from vendimia.training.recipes import Job, Trained, train_network
from vendimia.training.solvers import Points

PACKAGES = ("torch", "torchvision", "timm", "onnxruntime", "albumentations", "pillow", "numpy", "scikit-learn")


def train(job: Job, unsure: Unsure, checkpoints: str, output: Path) -> None:
    """Write `bundle/`, `result.json` and `outcomes.parquet` into `output`."""
    started = time.monotonic()
    job = replace(job, examples=sorted(job.examples, key=lambda example: example.hash))  # as `Centres` are read back
    lineage = _lineage(job)
    with atomic(output) as draft:
        draft.mkdir()
        trained = train_network(job, _checkpoint(checkpoints, lineage), draft / "weights")
        features = served = job.features(trained.weights, trained.tuned)
        if isinstance(features.engine, devices.TorchEngine):
            served = job.features(trained.weights, trained.tuned, on_cpu=True)
        tensors, outcomes, calibration, ending = _finish(job, trained, features, served, unsure)
        tensors |= {TUNED + name: value for name, value in trained.tuned.items()}
        tensors["trained"] = short_hashes(example.hash for example in job.examples if example.split == TRAIN)
        card = {"classes": job.classes, "backbone": job.spec, "lineage": lineage, **calibration}
        centres, shards = _filed(job, tensors.pop(CENTRES))
        bundle = write_bundle(draft / "bundle", trained.weights, tensors, centres, shards, **card)
        result = {
            **_scores(outcomes),
            "seconds": round(time.monotonic() - started, 1),
            **_serving(job, bundle, served),
            "curves": trained.curves or ending,
        }
        remove(draft / "weights")
        write_rows(draft / "outcomes.parquet", outcomes)
        write_json(draft / "result.json", result)


def trial(job: Job, unsure: Unsure, scratch: Path) -> dict[str, Any]:
    """Score a candidate for the race; the job holds only a sample.

    A racer stands for its frozen backbone under a kernel head. A refinement is tried with its whole recipe.
    """
    started = time.monotonic()
    if not job.candidate.refines:
        backbone = {"architecture", "weights", "size", "fit", "pooling", "precision", "oversample"}
        job = replace(job, candidate=Candidate(**job.candidate.model_dump(include=backbone)))
    trained = train_network(job, _checkpoint(str(scratch), _lineage(job)), scratch / "weights")
    features = job.features(trained.weights, trained.tuned)
    _, outcomes, _, ending = _finish(job, trained, features, features, unsure)
    return {
        **_scores(outcomes),
        "seconds": round(time.monotonic() - started, 1),
        "gflops": measure(job.spec, job.cache).serving_gflops,
        "loss": round(float(ending[-1]["loss"]), 6),
        "outcomes": [
            {"hash": each.hash[:12], "group": each.group, "label": each.label, "predicted": each.predicted}
            for each in outcomes
            if each.split == VAL
        ],
    }


def _checkpoint(folder: str, lineage: dict[str, Any]) -> Checkpoint:
    key = digest([lineage[part] for part in ("data_hash", "settings", "code", "base_weights")])
    return Checkpoint(f"{folder}/{key}.pt")


def _finish(
    job: Job, trained: Trained, features: Features, held_out: Features, unsure: Unsure
) -> tuple[dict[str, NDArray], list[Outcome], dict[str, Any], list[Point]]:
    """Fit what the network still lacks, calibrate on validation, and predict every example.

    Validation and test go through `held_out`: a bundle's scores and thresholds must be the CPU predictor's, which
    a GPU only approximates. Returns the head's tensors, the outcomes, the calibration, and the curves' one point
    for a solved head.
    """
    candidate, classes = job.candidate, len(job.classes)
    splits = np.array([example.split for example in job.examples])
    targets = np.searchsorted(job.classes, [example.label for example in job.examples])
    embeddings, logits = _read_examples(job, features, held_out, trained.dense)
    points = Points(embeddings, targets, np.array([job.repeats(example) for example in job.examples], float))
    training, validation = points[splits == TRAIN], points[splits == VAL]
    if candidate.is_solved and candidate.views:
        training = _with_views(training, _read(features.of(job.views(range(1, candidate.views + 1), TRAIN)), {})[0])

    ridge = candidate.regularisation if candidate.head_kind == "kernel" else None
    tensors = solvers.fit_kernel(training, validation, classes, ridge) | trained.dense
    if candidate.is_solved and candidate.head_kind == "linear":
        tensors |= solvers.fit_linear(training, validation, classes, candidate.regularisation)
    head = Head({key: value for key, value in tensors.items() if key not in trained.dense})
    results = [head(part.embeddings.astype(np.float64)) for part in points.chunks()]
    solved, support, similarity = map(np.concatenate, zip(*results, strict=True))
    logits = logits if trained.dense else solved

    val = splits == VAL
    temperature = fit_temperature(logits[val], targets[val])
    probabilities = softmax(logits / temperature)
    confidence, guesses = probabilities.max(1), probabilities.argmax(1)
    thresholds = fit_thresholds((guesses == targets)[val], confidence[val], support[val], similarity[val], unsure)
    doubts = thresholds.doubts(confidence, support, similarity)
    audit = solvers.out_of_fold(
        replace(points, weights=np.ones(len(targets))), [e.group for e in job.examples], classes
    )
    outcomes = [
        Outcome(
            hash=example.hash,
            group=example.group,
            split=example.split,
            label=example.label,
            predicted=job.classes[guesses[i]],
            confidence=round(float(confidence[i]), 5),
            unsure=bool(doubts[i]),
            audit_label=job.classes[audit[i].argmax()],
            suspicion=round(float(audit[i].max() - audit[i, targets[i]]), 3),
        )
        for i, example in enumerate(job.examples)
    ]
    losses, right = -np.log(probabilities[np.arange(len(targets)), targets] + 1e-12), guesses == targets
    ending = [
        {
            "split": split,
            "epoch": 0,
            "step": 0,
            "loss": losses[splits == split].mean(),
            "accuracy": right[splits == split].mean(),
        }
        for split in (TRAIN, VAL)
    ]
    return tensors, outcomes, {"temperature": temperature, "thresholds": thresholds}, ending


def _filed(job: Job, values: NDArray) -> tuple[Centres, list[str]]:
    """The kernel's centres with the views that they are of, and each one's shard."""
    views = job.views(range(1 + (job.candidate.views or 0) * job.candidate.is_solved), TRAIN)
    labels = {example.hash: example.label for example in job.examples}
    rows = solvers.centre_rows(np.array([labels[content] for content, _ in views]))
    hashes, numbers = zip(*(views[row] for row in rows), strict=True)
    return Centres(values, short_hashes(hashes), np.array(numbers, np.uint8)), list(map(job.pictures.shard, hashes))


def _read_examples(
    job: Job, training: Features, held_out: Features, dense: dict[str, NDArray]
) -> tuple[NDArray, NDArray]:
    """`_read` for each example as it is, in the job's order."""
    keep, is_held_out = job.candidate.caches_activations, [example.split != TRAIN for example in job.examples]
    features = itertools.chain(
        training.of(job.views(range(1), TRAIN), keep=keep),
        held_out.of(list(itertools.compress(job.views(range(1)), is_held_out)), keep=keep),
    )
    embeddings, logits = _read(features, dense)
    places = np.argsort(np.argsort(is_held_out, kind="stable"))
    return embeddings[places], logits[places]


def _read(features: Iterable[NDArray], dense: dict[str, NDArray]) -> tuple[NDArray, NDArray]:
    """Embeddings, and the dense layers' logits, without ever holding all the features."""
    dense = {key: value.astype(np.float64) for key, value in dense.items()}
    embeddings, logits = [], []
    with threadpool_limits(1, "blas"):  # idle BLAS threads spin, on the cores that the backbone needs
        for chunk in chunks(features, 64):
            values = np.array(chunk, np.float64)
            if not np.isfinite(values).all():
                raise UserError("The backbone gives numbers that are not finite: check its weights.")
            embeddings.append(embedding(values).astype(np.float32))
            logits.append(dense_logits(dense, values) if dense else np.empty((len(chunk), 0)))
    return np.concatenate(embeddings), np.concatenate(logits)


def _with_views(plain: Points, augmented: NDArray) -> Points:
    copies = 1 + len(augmented) // len(plain.targets)
    embeddings = np.concatenate([plain.embeddings, augmented])
    return Points(embeddings, np.tile(plain.targets, copies), np.tile(plain.weights, copies) / copies)


def _scores(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    return {split: scores([outcome for outcome in outcomes if outcome.split == split]) for split in (VAL, TEST)}


def _serving(job: Job, bundle: Bundle, features: Features) -> dict[str, float]:
    """Size and speed at prediction. The speed is timed on this machine's CPU, and decides nothing."""
    engine, sample = features.engine, [example.hash for example in job.examples[: 4 * cores()]]

    def seconds(hashes: list[str]) -> float:
        started = time.perf_counter()
        list(engine.features(engine.activations(lambda content: job.spec.pixels(job.pictures[content]), hashes)))
        return time.perf_counter() - started

    seconds(sample[: cores()])
    return {
        "megabytes": round(sum(file.stat().st_size for file in bundle.folder.iterdir()) / 1e6, 1),
        "pictures_per_second": round(len(sample) / seconds(sample), 1),
        "gflops": measure(job.spec, job.cache).serving_gflops,
    }


def _lineage(job: Job) -> dict[str, Any]:
    candidate = job.candidate
    origin = (candidate.weights or candidate.architecture) if candidate.starts_pretrained else "random"
    return {
        "data_hash": digest([astuple(example) for example in job.examples]),
        "settings": {
            "seed": job.seed,
            "filters": [spec.model_dump() for spec in job.filters],
            **candidate.model_dump(exclude={"presets", "race", "refines"}),
        },
        "base_weights": {"name": origin, "sha256": file_hash(job.start)},
        "code": code_digest(*TRAINING_CODE),
        "packages": {"vendimia": vendimia.__version__, **{package: version(package) for package in PACKAGES}},
        "machine": {
            "python": platform.python_version(),
            "device": torch.cuda.get_device_name() if devices.choose().type == "cuda" else "cpu",
            "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "threads": cores(),
        },
    }
