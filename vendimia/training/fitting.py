"""After the network has trained: fit the head, calibrate it, and audit the labels."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from vendimia.config.schema import Unsure
from vendimia.data.balance import group_weights
from vendimia.data.records import MODEL, PERSON, TRAIN, VAL
from vendimia.errors import UserError
from vendimia.evaluation.calibration import calibrated_loss, fit_temperature
from vendimia.evaluation.metrics import Outcome
from vendimia.features.extraction import Features, View
from vendimia.models.head import PARTNER_WEIGHT, REACH, STRETCH, Head, Kernel, blend, dense_logits, embedding, softmax
from vendimia.parallel import chunks
from vendimia.training import solvers
from vendimia.training.recipes import Job
from vendimia.training.solvers import Points, Tensors

MAX_EMBEDDING = 4096
REACH_FACTOR = 1.5  # times the distance at which a picture is, by default, unfamiliar
PARTNER_WEIGHTS = (0, 0.25, 0.5, 0.75)


@dataclass(frozen=True, kw_only=True)
class Fit:
    """A head, and its outputs for the job's N examples in K classes."""

    tensors: Tensors
    centres: list[View]  # the picture and view of each Nyström landmark
    points: Points
    logits: NDArray  # (N, K)
    support: NDArray  # (N,)
    similarity: NDArray  # (N,)
    distance: NDArray  # (N,)
    cross_validated: NDArray  # the training pictures whose outputs leave their group out, (N,)


def fit_head(job: Job, dense: Tensors, features: Features, held_out: Features, *, stretch: bool) -> Fit:
    """Solve the kernel model, and the linear head if there is one. `dense` holds the layers that were trained.

    Validation and test go through `held_out`: a bundle's scores and thresholds must be the CPU predictor's, which
    a GPU only approximates.
    """
    candidate, classes = job.candidate, len(job.classes)
    splits = np.array([example.split for example in job.examples])
    targets = np.searchsorted(job.classes, [example.label for example in job.examples])
    embeddings, logits = _read_examples(job, features, held_out, dense)
    groups = np.unique([example.group for example in job.examples], return_inverse=True)[1]
    repeats, shares = np.array([job.repeats(example) for example in job.examples], float), np.ones(len(splits))
    for split in set(splits):
        shares[splits == split] = group_weights(groups[splits == split])
    points, trains = Points(embeddings, targets, repeats, groups, shares), np.flatnonzero(splits == TRAIN)
    training, validation, views = points[trains], points[splits == VAL], job.views(range(1), TRAIN)
    if candidate.is_solved and candidate.views:
        augmented = job.views(range(1, candidate.views + 1), TRAIN)
        training, views = _with_views(training, read_features(features.of(augmented), {})[0]), views + augmented

    is_kernel = candidate.head_kind == "kernel"
    kernel = solvers.fit_kernel(training, validation, classes, candidate.regularisation if is_kernel else None)
    if not stretch:
        del kernel.tensors[STRETCH]
    solved = kernel.tensors
    if candidate.is_solved and not is_kernel:
        solved |= solvers.fit_linear(training, validation, classes, candidate.regularisation)

    # Leaving a group out of the kernel says nothing about layers that were trained on it, or about a guessed label.
    left_out = np.zeros(len(splits), bool)
    left_out[trains] = np.isfinite(kernel.scores[: len(trains), 0]) & (candidate.is_solved and is_kernel)
    left_out &= [example.labelled_by != MODEL for example in job.examples]
    similarity, distance = _nearness(kernel, training, points, left_out)
    outlying = np.quantile(similarity[left_out | (splits == VAL)], Unsure().outliers, method="lower")
    solved[REACH] = np.array(round(1 - REACH_FACTOR * (1 - outlying), 4))
    scores, support = np.empty((len(splits), classes)), np.empty(len(splits))
    scores[left_out] = kernel.scores[np.flatnonzero(left_out[trains])]
    support[left_out] = scores[left_out].max(1)
    head = Head(solved)
    for chunk in chunks(np.flatnonzero(~left_out), 1024):
        scores[chunk], support[chunk], _ = head(embeddings[chunk].astype(np.float64))
    return Fit(
        tensors=solved | dense,
        centres=[views[row] for row in kernel.rows],
        points=points,
        logits=logits if dense else scores,
        support=support,
        similarity=similarity,
        distance=distance,
        cross_validated=left_out,
    )


def _nearness(fit: solvers.KernelFit, training: Points, points: Points, left_out: NDArray) -> tuple[NDArray, NDArray]:
    """Similarity (N,) and distance (N,). A picture that is left out does not see the landmarks of its own group."""
    kernel = Kernel({key: value.astype(np.float64) for key, value in fit.tensors.items()})
    similarity, distance = np.empty((2, len(left_out)))
    for chunk in chunks(np.arange(len(left_out)), 1024):
        cosines = kernel.cosines(points.embeddings[chunk].astype(np.float64))
        cosines[left_out[chunk, None] & (points.groups[chunk, None] == training.groups[fit.rows])] = -1
        similarity[chunk], distance[chunk] = kernel.similarity(cosines), 1 - cosines.max(1)
    return similarity, distance


def with_partner(job: Job, own: Fit, partner: Fit) -> Fit:
    """Blend in another network's scores, with the weight that does best on pictures that neither head saw."""
    used = np.array([e.split == VAL for e in job.examples])
    used |= own.cross_validated & [e.labelled_by != PERSON for e in job.examples]

    def blended(weight: float) -> Fit:
        tensors = own.tensors | {PARTNER_WEIGHT: np.array(weight)}
        logits, support, _ = blend((own.logits, own.support, own.similarity), partner.logits, tensors)
        return replace(own, logits=logits, support=support, tensors=tensors)

    truth = own.points[used]
    return min(
        map(blended, PARTNER_WEIGHTS), key=lambda f: calibrated_loss(f.logits[used], truth.targets, truth.shares)
    )


def calibrate(job: Job, fit: Fit) -> tuple[float, list[Outcome]]:
    """Temperature scaling (Guo et al., 2017). Returns the temperature, and outcomes that are not yet marked unsure."""
    outcomes = [
        Outcome(
            hash=example.hash,
            group=example.group,
            split=example.split,
            label=example.label,
            labelled_by=example.labelled_by,
            predicted=job.classes[fit.logits[row].argmax()],
            support=float(fit.support[row]),
            similarity=float(fit.similarity[row]),
            distance=float(fit.distance[row]),
            cross_validated=bool(fit.cross_validated[row]),
        )
        for row, example in enumerate(job.examples)
    ]
    used, targets = np.array([outcome.calibrates for outcome in outcomes]), fit.points.targets
    temperature = fit_temperature(fit.logits[used], targets[used], fit.points.shares[used])
    rows = zip(outcomes, softmax(fit.logits / temperature), targets, strict=True)
    return temperature, [replace(each, confidence=float(p.max()), likelihood=float(p[true])) for each, p, true in rows]


def audit(job: Job, fit: Fit, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Add each picture's out-of-fold guess, and how strongly that contradicts its label."""
    scores = solvers.out_of_fold(replace(fit.points, repeats=np.ones(len(outcomes))), len(job.classes))
    return [
        replace(outcome, audit_label=job.classes[row.argmax()], suspicion=round(float(row.max() - row[target]), 3))
        for outcome, row, target in zip(outcomes, scores, fit.points.targets, strict=True)
    ]


def _read_examples(
    job: Job, training: Features, held_out: Features, dense: dict[str, NDArray]
) -> tuple[NDArray, NDArray]:
    """`read_features` for each example without augmentation, in the job's order."""
    keep, is_held_out = job.candidate.caches_activations, [example.split != TRAIN for example in job.examples]
    features = itertools.chain(
        training.of(job.views(range(1), TRAIN), keep=keep),
        held_out.of(list(itertools.compress(job.views(range(1)), is_held_out)), keep=keep),
    )
    embeddings, logits = read_features(features, dense)
    places = np.argsort(np.argsort(is_held_out, kind="stable"))
    return embeddings[places], logits[places]


def read_features(features: Iterable[NDArray], dense: dict[str, NDArray]) -> tuple[NDArray, NDArray]:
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
    tiled = plain[np.tile(np.arange(len(plain.targets)), copies)]
    return replace(tiled, embeddings=np.concatenate([plain.embeddings, augmented]), shares=tiled.shares / copies)
