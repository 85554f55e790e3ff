"""After the network has trained: fit the head, calibrate it, and audit the labels."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from vendimia.data.records import TRAIN, VAL
from vendimia.errors import UserError
from vendimia.evaluation.calibration import fit_temperature
from vendimia.evaluation.metrics import Outcome
from vendimia.features.extraction import Features, View
from vendimia.models.head import Head, dense_logits, embedding, softmax
from vendimia.parallel import chunks
from vendimia.training import solvers
from vendimia.training.recipes import Job
from vendimia.training.solvers import Points, Tensors

MAX_EMBEDDING = 4096


@dataclass(frozen=True, kw_only=True)
class Fit:
    """A head, and its outputs for the job's N examples in K classes."""

    tensors: Tensors
    centres: list[View]  # the picture and view of each Nyström landmark
    points: Points
    logits: NDArray  # (N, K)
    support: NDArray  # (N,)
    similarity: NDArray  # (N,)


@dataclass(frozen=True)
class Calibrated:
    temperature: float
    outcomes: list[Outcome]
    losses: NDArray  # cross-entropy, shape (N,)


def fit_head(job: Job, dense: Tensors, features: Features, held_out: Features) -> Fit:
    """Solve the kernel model, and the linear head if there is one. `dense` holds the layers that were trained.

    Validation and test go through `held_out`: a bundle's scores and thresholds must be the CPU predictor's, which
    a GPU only approximates.
    """
    candidate, classes = job.candidate, len(job.classes)
    splits = np.array([example.split for example in job.examples])
    targets = np.searchsorted(job.classes, [example.label for example in job.examples])
    embeddings, logits = _read_examples(job, features, held_out, dense)
    points = Points(embeddings, targets, np.array([job.repeats(example) for example in job.examples], float))
    training, validation, views = points[splits == TRAIN], points[splits == VAL], job.views(range(1), TRAIN)
    if candidate.is_solved and candidate.views:
        augmented = job.views(range(1, candidate.views + 1), TRAIN)
        training, views = _with_views(training, _read(features.of(augmented), {})[0]), views + augmented

    ridge = candidate.regularisation if candidate.head_kind == "kernel" else None
    solved = solvers.fit_kernel(training, validation, classes, ridge)
    if candidate.is_solved and candidate.head_kind == "linear":
        solved |= solvers.fit_linear(training, validation, classes, candidate.regularisation)
    head = Head(solved)
    results = [head(part.embeddings.astype(np.float64)) for part in points.chunks()]
    scores, support, similarity = map(np.concatenate, zip(*results, strict=True))
    return Fit(
        tensors=solved | dense,
        centres=[views[row] for row in solvers.centre_rows(training.targets)],
        points=points,
        logits=logits if dense else scores,
        support=support,
        similarity=similarity,
    )


def calibrate(job: Job, fit: Fit) -> Calibrated:
    """Temperature scaling on validation (Guo et al., 2017). The outcomes are not yet marked unsure."""
    targets, val = fit.points.targets, np.array([example.split == VAL for example in job.examples])
    temperature = fit_temperature(fit.logits[val], targets[val])
    probabilities = softmax(fit.logits / temperature)
    outcomes = [
        Outcome(
            hash=example.hash,
            group=example.group,
            split=example.split,
            label=example.label,
            predicted=job.classes[row.argmax()],
            confidence=float(row.max()),
            support=float(support),
            similarity=float(similarity),
        )
        for example, row, support, similarity in zip(
            job.examples, probabilities, fit.support, fit.similarity, strict=True
        )
    ]
    return Calibrated(temperature, outcomes, -np.log(probabilities[np.arange(len(targets)), targets] + 1e-12))


def audit(job: Job, fit: Fit, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Add each picture's out-of-fold guess, and how strongly that contradicts its label."""
    points = replace(fit.points, weights=np.ones(len(outcomes)))
    scores = solvers.out_of_fold(points, [outcome.group for outcome in outcomes], len(job.classes))
    return [
        replace(outcome, audit_label=job.classes[row.argmax()], suspicion=round(float(row.max() - row[target]), 3))
        for outcome, row, target in zip(outcomes, scores, points.targets, strict=True)
    ]


def _read_examples(
    job: Job, training: Features, held_out: Features, dense: dict[str, NDArray]
) -> tuple[NDArray, NDArray]:
    """`_read` for each example without augmentation, in the job's order."""
    keep, is_held_out = job.candidate.caches_activations, [example.split != TRAIN for example in job.examples]
    features = itertools.chain(
        training.of(job.views(range(1), TRAIN), keep=keep),
        held_out.of(list(itertools.compress(job.views(range(1)), is_held_out)), keep=keep),
    )
    embeddings, logits = _read(features, dense)
    places = np.argsort(np.argsort(is_held_out, kind="stable"))
    return embeddings[places], logits[places]


def _read(features: Iterable[NDArray], dense: dict[str, NDArray]) -> tuple[NDArray, NDArray]:
    """Embeddings (N, D) and the dense layers' logits (N, K), without ever holding all the features."""
    dense = {key: value.astype(np.float64) for key, value in dense.items()}
    embeddings, logits = [], []
    with threadpool_limits(1, "blas"):  # idle BLAS threads spin, on the cores that the backbone needs
        for chunk in chunks(features, 64):
            values = np.array(chunk, np.float64)
            if not np.isfinite(values).all():
                raise UserError("The backbone gives numbers that are not finite: check its weights.")
            embeddings.append(embedding(values, MAX_EMBEDDING).astype(np.float32))
            logits.append(dense_logits(dense, values) if dense else np.empty((len(chunk), 0)))
    return np.concatenate(embeddings), np.concatenate(logits)


def _with_views(plain: Points, augmented: NDArray) -> Points:
    copies = 1 + len(augmented) // len(plain.targets)
    embeddings = np.concatenate([plain.embeddings, augmented])
    return Points(embeddings, np.tile(plain.targets, copies), np.tile(plain.weights, copies) / copies)
