"""Train a few-shot data set's candidate: frozen networks, the classes' names, and whatever labels there are."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vendimia.config.schema import PARTNER, Unsure
from vendimia.data.records import HEAP, NONE, SET, TRAIN, Example
from vendimia.evaluation.calibration import few_shot_thresholds
from vendimia.evaluation.metrics import OUTCOMES, Outcome
from vendimia.features.extraction import Features
from vendimia.files import atomic, write_json
from vendimia.models import head
from vendimia.models.bundle import add_member, short_hashes, write_bundle
from vendimia.models.centres import Centres
from vendimia.tables import write_rows
from vendimia.training import few_shot
from vendimia.training.cost import measure
from vendimia.training.few_shot import Embedded, Regression
from vendimia.training.fitting import read_features
from vendimia.training.job import lineage_of, megabytes_of, seconds_of
from vendimia.training.names import zero_shot
from vendimia.training.recipes import Job
from vendimia.training.solvers import Points, Tensors, moments_of

SAMPLE = 4096  # of the pictures, for the features' moments and the thresholds
LANDMARKS = 256  # of those, beside the labelled ones, so that a picture unlike the whole heap shows


def train(job: Job, names: Mapping[str, str], root: Path, output: Path) -> None:
    """Write the files that `job.train` writes. `names` has the listed classes' descriptions."""
    started, lineage = time.monotonic(), lineage_of(job) | {"names": dict(names)}
    jobs = [job, job.member(PARTNER)] if PARTNER in job.members else [job]
    # On the CPU, whose features the queue and `sort` read from the cache.
    features = [each.features(each.untrained(), exact=True) for each in jobs]
    for each in features:
        each.fill(job.views(range(1)))

    sample = set([each.hash for each in job.examples if each.split in (HEAP, TRAIN)][:SAMPLE])
    examples = [each for each in job.examples if each.split != HEAP or each.hash in sample]
    labels = {each.label for each in examples if not each.split.startswith(SET)}
    classes = sorted({*names, *labels} - {"", NONE})
    in_sample = np.flatnonzero([each.hash in sample for each in examples])
    embeddings = [
        np.asarray(read_features(each.of([(e.hash, 0) for e in examples]), {}, job.cache)[0]) for each in features
    ]
    heads = [_standardising(each[in_sample]) for each in embeddings]
    heads[0] |= zero_shot(job, root, {label: names.get(label, "") for label in classes}, embeddings[0][in_sample])
    vectors = tuple(head.standardised(*pair) for pair in zip(embeddings, heads, strict=True))
    pictures = Embedded(vectors, head.name_scores(embeddings[0], heads[0]))

    columns = {label: column for column, label in enumerate([*classes, NONE])}
    targets = np.array([columns.get(each.label, -1) for each in examples])
    groups, drawn = np.array([each.group for each in examples]), np.array([each.drawn for each in examples])
    rows = np.flatnonzero([each.split == TRAIN for each in examples])
    rows = rows[few_shot.most_telling(pictures[rows], targets[rows], groups[rows], drawn[rows])]
    fit = Regression(pictures[rows], targets[rows], groups[rows])

    centres = np.union1d(rows, in_sample[:LANDMARKS])
    weights = np.zeros((len(centres), len(columns)), np.float32)
    weights[np.searchsorted(centres, rows)] = fit.weights
    for tensors in heads:
        tensors["kernel.weights"] = weights
    # Blending takes the mean of the networks' scores, and only the first has the names.
    heads[0] |= {head.NAME_WEIGHT: np.array(fit.prior_weight * len(jobs)), head.REACH: np.array(-1.0)}
    heads[0] |= {head.PARTNER_WEIGHT: np.array(0.5)} if len(jobs) > 1 else {}
    outcomes = _outcomes(
        examples, list(columns), targets, pictures, fit, rows, _similarity(embeddings[0], groups, centres)
    )

    with atomic(output) as draft:
        card = {"classes": classes, "temperature": fit.temperature}
        card["thresholds"] = few_shot_thresholds(outcomes, Unsure())
        hashes, trained = [examples[row].hash for row in centres], [e.hash for e in examples if e.split == TRAIN]
        for each, tensors, values in reversed(list(zip(jobs, heads, embeddings, strict=True))):
            folder = draft / "bundle" / ("" if each is job else PARTNER)
            landmarks = Centres(
                values[centres].clip(-65000, 65000).astype(np.float16),
                short_hashes(hashes),
                np.zeros(len(hashes), np.uint8),
            )
            card["lineage"] = lineage if each is job else {"settings": each.candidate.recipe_settings}
            tensors["trained"], shards = short_hashes(trained), [job.pictures.shard(key).name for key in hashes]
            write_bundle(folder, each.untrained().backbone, tensors, landmarks, shards, backbone=each.spec, **card)
            if each is not job:
                add_member(draft / "bundle", PARTNER, folder)
        write_rows(draft / OUTCOMES, outcomes)
        write_json(draft / "result.json", _result(jobs, features, draft / "bundle", started) | {"labels": len(trained)})


def _standardising(embeddings: NDArray) -> Tensors:
    ones = np.ones(len(embeddings))
    mean, scale = moments_of(Points(embeddings, ones, ones, ones, ones))
    return {"kernel.mean": mean, "kernel.scale": scale, "kernel.width": np.array(few_shot.WIDTH)}


def _similarity(embeddings: NDArray, groups: NDArray, centres: NDArray) -> NDArray:
    """To the nearest centre of another group, (N,)."""
    directions = head.unit(embeddings)
    parts = np.array_split(np.arange(len(groups)), len(groups) // 2048 + 1)
    cosines = (np.where(groups[p, None] == groups[centres], -1, directions[p] @ directions[centres].T) for p in parts)
    return np.concatenate([each.max(1) for each in cosines])


def _outcomes(
    examples: Sequence[Example],
    labels: Sequence[str],
    targets: NDArray,
    pictures: Embedded,
    fit: Regression,
    rows: NDArray,
    similarity: NDArray,
) -> list[Outcome]:
    """`rows` are the examples in the fit, which answer with their group left out."""
    scores = np.concatenate([fit.scores(pictures[start : start + 2048]) for start in range(0, len(pictures), 2048)])
    scores[rows] = fit.left_out
    logits, support = head.against_none(scores)
    confidence, answers = head.softmax(logits / fit.temperature).max(1), few_shot.answers(scores, targets)
    outcomes = [
        Outcome(
            **{key: getattr(each, key) for key in ("hash", "group", "split", "label", "labelled_by", "drawn")},
            predicted=labels[answers[row]],
            confidence=float(confidence[row]),
            support=float(support[row]),
            similarity=float(similarity[row]),
        )
        for row, each in enumerate(examples)
    ]
    for row in rows:
        outcomes[row] = replace(outcomes[row], cross_validated=True)
    return outcomes


def _result(jobs: Sequence[Job], features: Sequence[Features], bundle: Path, started: float) -> dict[str, object]:
    each_picture = sum(seconds_of(job, each.engine) for job, each in zip(jobs, features, strict=True))
    return {
        "seconds": round(time.monotonic() - started, 1),
        "megabytes": megabytes_of(bundle),
        "pictures_per_second": round(1 / each_picture, 1),
        "gflops": round(sum(measure(job.spec, job.cache).serving_gflops for job in jobs), 4),
        "curves": [],
    }
