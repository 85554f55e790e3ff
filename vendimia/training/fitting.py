"""After the network has trained: fit the head, calibrate it, and audit the labels."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from vendimia.config.schema import Unsure
from vendimia.data.balance import group_weights
from vendimia.data.records import MODEL, PERSON, TRAIN, VAL
from vendimia.errors import UserError
from vendimia.evaluation.calibration import calibrated_loss, enough_to_calibrate, fit_temperature
from vendimia.evaluation.metrics import Outcome
from vendimia.features.extraction import Features, View
from vendimia.models.head import PARTNER_WEIGHT, REACH, STRETCH, Head, Kernel, blend, dense_logits, embedding, softmax
from vendimia.parallel import chunks
from vendimia.spilling import DiskArray, in_parts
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
    logits: DiskArray  # (N, K)
    support: NDArray  # (N,)
    similarity: NDArray  # (N,)
    distance: NDArray  # (N,)
    cross_validated: NDArray  # the training pictures whose outputs leave their group out, (N,)


def fit_head(job: Job, dense: Tensors, features: Features, held_out: Features, *, stretch: bool) -> Fit:
    """Solve the kernel model, and the linear head if there is one. `dense` holds the layers that were trained.

    Validation and test go through `held_out`: a bundle's scores and thresholds must be the CPU predictor's, which
    a GPU only approximates.
    """
    candidate, classes, count = job.candidate, len(job.classes), len(job.examples)
    splits = np.array([example.split for example in job.examples], object)
    trains, is_kernel = np.flatnonzero(splits == TRAIN), candidate.head_kind == "kernel"
    augmented = job.views(range(1, (candidate.views or 0) + 1), TRAIN) if candidate.is_solved else []
    embeddings, logits = _read_examples(job, features, held_out, dense, augmented)
    points = _points(job, embeddings[:count], splits)
    training, validation = _with_views(points, trains, embeddings), points[splits == VAL]
    kernel = solvers.fit_kernel(
        training, validation, classes, candidate.regularisation if is_kernel else None, job.cache
    )
    if not stretch:
        del kernel.tensors[STRETCH]
    solved = kernel.tensors
    if candidate.is_solved and not is_kernel:
        solved |= solvers.fit_linear(training, validation, classes, candidate.regularisation)

    # Leaving a group out of the kernel says nothing about layers that were trained on it, or about a guessed label.
    places, is_plain = np.full(count, -1), kernel.left_out < len(trains)  # of each example's scores in the kernel's
    places[trains[kernel.left_out[is_plain]]] = np.flatnonzero(is_plain)
    left_out = (places >= 0) & (candidate.is_solved and is_kernel) & [e.labelled_by != MODEL for e in job.examples]
    similarity, distance = _nearness(kernel, training, points, left_out)
    outlying = np.quantile(similarity[left_out | (splits == VAL)], Unsure().outliers, method="lower")
    solved[REACH] = np.array(round(1 - REACH_FACTOR * (1 - outlying), 4))

    head, scores, support = Head(solved), DiskArray(job.cache), np.empty(count)
    for rows in in_parts(np.arange(count)):
        part, out, seen = np.empty((len(rows), classes)), left_out[rows], rows[~left_out[rows]]
        if out.any():
            part[out] = np.asarray(kernel.scores[places[rows[out]]]) * kernel.gains
            support[rows[out]] = part[out].max(1)
        if len(seen):
            part[~out], support[seen], similarity[seen] = head(np.asarray(embeddings[seen], np.float64))
        scores.append(part)
    views = job.views(range(1), TRAIN) + augmented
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


def _points(job: Job, embeddings: DiskArray, splits: NDArray) -> Points:
    classes = {label: index for index, label in enumerate(job.classes)}
    names = {group: index for index, group in enumerate(sorted({example.group for example in job.examples}))}
    targets, groups = np.array([(classes[example.label], names[example.group]) for example in job.examples]).T
    repeats, shares = np.array([job.repeats(example) for example in job.examples], float), np.ones(len(splits))
    for split in set(splits):
        shares[splits == split] = group_weights(groups[splits == split])
    return Points(embeddings, targets, repeats, groups, shares)


def _nearness(fit: solvers.KernelFit, training: Points, points: Points, left_out: NDArray) -> tuple[NDArray, NDArray]:
    """Similarity (N,) and distance (N,). A picture that is left out does not see the landmarks of its own group."""
    kernel = Kernel({key: value.astype(np.float32) for key, value in fit.tensors.items()})
    similarity, distance = np.empty((2, len(left_out)))
    for rows in in_parts(np.arange(len(left_out))):
        cosines = kernel.cosines(np.asarray(points.embeddings[rows]))
        cosines[left_out[rows, None] & (points.groups[rows, None] == training.groups[fit.rows])] = -1
        similarity[rows], distance[rows] = kernel.similarity(cosines), 1 - cosines.max(1)
    return similarity, distance


def _calibrating(job: Job, fit: Fit) -> NDArray:
    """Enough of the rows whose outcomes will be those that `calibrates`."""
    used = fit.cross_validated & [each.labelled_by != PERSON for each in job.examples]
    return np.flatnonzero(used | [each.split == VAL for each in job.examples])[: enough_to_calibrate(len(job.classes))]


def with_partner(job: Job, own: Fit, partner: Fit) -> Fit:
    """Blend in another network's scores, with the weight that does best on pictures that neither head saw."""
    judged = _calibrating(job, own)

    def blended(rows: NDArray, weight: float) -> NDArray:
        answers = np.asarray(own.logits[rows]), own.support[rows], own.similarity[rows]
        return blend(answers, np.asarray(partner.logits[rows]), own.tensors | {PARTNER_WEIGHT: weight})[0]

    truth = own.points[judged]
    weight = min(PARTNER_WEIGHTS, key=lambda each: calibrated_loss(blended(judged, each), truth.targets, truth.shares))
    logits = DiskArray(job.cache, (blended(rows, weight) for rows in in_parts(np.arange(len(own.logits)))))
    support = np.concatenate([part.max(1) for part in in_parts(logits)])
    return replace(own, logits=logits, support=support, tensors=own.tensors | {PARTNER_WEIGHT: np.array(weight)})


def calibrate(job: Job, fit: Fit) -> tuple[float, list[Outcome]]:
    """Temperature scaling (Guo et al., 2017). Returns the temperature, and outcomes that are not yet marked unsure."""
    rows, targets, outcomes = _calibrating(job, fit), fit.points.targets, []
    temperature = fit_temperature(np.asarray(fit.logits[rows]), targets[rows], fit.points.shares[rows])
    for rows in in_parts(np.arange(len(targets))):
        probabilities = softmax((logits := np.asarray(fit.logits[rows])) / temperature)
        columns = {
            "confidence": probabilities.max(1),
            "likelihood": probabilities[np.arange(len(rows)), targets[rows]],
            **{key: getattr(fit, key)[rows] for key in ("support", "similarity", "distance", "cross_validated")},
        }
        for row, guess, *values in zip(
            rows, logits.argmax(1), *(each.tolist() for each in columns.values()), strict=True
        ):
            example = job.examples[row]
            known = {key: getattr(example, key) for key in ("hash", "group", "split", "label", "labelled_by")}
            outcomes.append(Outcome(**known, predicted=job.classes[guess], **dict(zip(columns, values, strict=True))))
    return temperature, outcomes


def audit(job: Job, fit: Fit, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Add each picture's out-of-fold guess, and how strongly that contradicts its label."""
    guesses, margins = solvers.out_of_fold(replace(fit.points, repeats=np.ones(len(outcomes))), len(job.classes))
    return [
        replace(outcome, audit_label=job.classes[guess], suspicion=margin)
        for outcome, guess, margin in zip(outcomes, guesses.tolist(), margins.round(3).tolist(), strict=True)
    ]


def _read_examples(
    job: Job, training: Features, held_out: Features, dense: Tensors, augmented: Sequence[View]
) -> tuple[DiskArray, DiskArray]:
    """`read_features` for each example in the job's order, and then for the augmented views."""
    keep, is_held_out = job.candidate.caches_activations, [example.split != TRAIN for example in job.examples]
    features = itertools.chain(
        training.of(job.views(range(1), TRAIN), keep=keep),
        held_out.of(list(itertools.compress(job.views(range(1)), is_held_out)), keep=keep),
        training.of(augmented, keep=keep),
    )
    embeddings, logits = read_features(features, dense, job.cache)
    places = np.argsort(np.argsort(is_held_out + [True] * len(augmented), kind="stable"))
    return embeddings[places], logits[places]


def read_features(features: Iterable[NDArray], dense: Tensors, scratch: Path) -> tuple[DiskArray, DiskArray]:
    """Embeddings (N, D) and the dense layers' logits (N, K)."""
    dense = {key: value.astype(np.float64) for key, value in dense.items()}
    embeddings, logits = DiskArray(scratch), DiskArray(scratch)
    with threadpool_limits(1, "blas"):  # idle BLAS threads spin, on the cores that the backbone needs
        for chunk in chunks(features, 64):
            values = np.array(chunk, np.float64)
            if not np.isfinite(values).all():
                raise UserError("The backbone gives numbers that are not finite: check its weights.")
            embeddings.append(embedding(values, MAX_EMBEDDING).astype(np.float32))
            logits.append(dense_logits(dense, values) if dense else np.empty((len(chunk), 0)))
    return embeddings, logits


def _with_views(points: Points, rows: NDArray, embeddings: DiskArray) -> Points:
    """These rows of the points, and the augmented views of them that follow the points in `embeddings`."""
    views = np.arange(len(points.targets), len(embeddings))
    tiled = points[np.tile(rows, copies := 1 + len(views) // len(rows))]
    return replace(tiled, embeddings=embeddings[np.concatenate([rows, views])], shares=tiled.shares / copies)
