"""From the examples' embeddings to the heads, and to each example's answer. Arithmetic alone.

Shapes: N examples, D embedding values, M centres, K classes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from vendimia.config.schema import Unsure
from vendimia.data.balance import group_weights
from vendimia.data.records import HEAP, MODEL, PERSON, TRAIN, VAL
from vendimia.evaluation.calibration import calibrate, enough_to_calibrate
from vendimia.models.head import SMOOTH_RIDGE, Dense, Head, Names, unit
from vendimia.models.model import Answers
from vendimia.models.task import Task
from vendimia.spilling import DiskArray, in_parts
from vendimia.training.linear import fit_linear
from vendimia.training.recipes import Job
from vendimia.training.regression import MeanKernel, Points, Regression, in_half_precision

REACH = 1.5  # times the distance at which a picture is, by default, unfamiliar
NEIGHBOURS = 3
HEAP_CENTRES = 256  # unlabelled pictures among the centres, so that a picture unlike the whole heap shows


@dataclass(frozen=True, kw_only=True)
class Embedded:
    """What the networks make of a job's examples, and then of the augmented views of its training pictures."""

    embeddings: DiskArray  # the networks', side by side
    widths: Sequence[int]  # how many values each network has
    pooled: Sequence[int]  # and how many of those, at the front, are its own pooled output
    dense: Dense | None  # layers that were trained with the first network
    dense_logits: DiskArray  # theirs
    names: Names | None


@dataclass(frozen=True, kw_only=True)
class Fit:
    """A head for each network, and what they make of the N examples."""

    heads: list[Head]
    centres: NDArray  # rows of the embeddings, (M,)
    task: Task
    temperature: float
    logits: DiskArray  # (N, K), yet to be multiplied by the gains
    support: NDArray  # (N,)
    similarity: NDArray  # (N,)
    notes: dict[str, NDArray]  # further fields of their outcomes, each (N,)

    def answers(self, rows: NDArray) -> Answers:
        logits = np.asarray(self.logits[rows]) * self.heads[0].gains
        probabilities = self.task.probabilities(logits / self.temperature)
        return Answers(probabilities, self.task.confidence(probabilities), self.support[rows], self.similarity[rows])


def fit_heads(job: Job, embedded: Embedded, *, is_screen: bool = False) -> Fit:
    """A training picture's scores leave its group out, and any other's are exactly those of `predict`.

    A screen is to keep only the usual kind of picture, so it makes no allowance for others.
    """
    candidate, task, count = job.candidate, job.task, len(job.examples)
    splits = np.array([example.split for example in job.examples], object)
    points, trains, heap = _points(job, embedded, splits), np.flatnonzero(splits == TRAIN), splits == HEAP
    learnt, is_kernel = np.concatenate([trains, np.arange(count, len(points))]), candidate.head_kind == "kernel"

    kernel = MeanKernel.standardising(
        points[np.union1d(learnt, np.flatnonzero(heap))], embedded.widths, embedded.pooled
    )
    regression = Regression(points[learnt], task, kernel, candidate.regularisation if is_kernel else None, job.cache)
    centres = np.union1d(learnt[regression.rows], np.flatnonzero(heap)[:HEAP_CENTRES])
    own, *partners = _heads(embedded, regression, points[centres], is_learnt := np.isin(centres, learnt))
    if not is_screen:
        own = replace(own, stretch=_stretch(own.pooled_kernel.centres, points.groups[centres]))

    # Whether each is kept apart from the centres of its own group, and whether its answer says anything about others.
    is_apart, is_typical = heap.copy(), np.ones(count, bool)
    is_apart[trains], is_typical[trains] = regression.leaves_out[: len(trains)], regression.has_peers[: len(trains)]
    similarity, distance = _nearness(own, points[:count], points.groups[centres], is_apart)
    if not is_screen and not embedded.names and (usual := similarity[is_apart | (splits == VAL)]).size:
        reach = round(1 - REACH * (1 - np.quantile(usual, Unsure().outliers)), 4)
        own = replace(own, smooth=_padded(_smooth(own, regression), is_learnt), reach=reach)
    heads = [own, *partners]

    scores, as_stored = DiskArray(job.cache), [Head.read(head.tensors()) for head in heads]
    for rows in in_parts(np.arange(count)):
        part, is_other = np.empty((len(rows), len(task.classes))), splits[rows] != TRAIN
        part[~is_other] = regression.left_out(np.searchsorted(trains, rows[~is_other]))
        inputs = kernel.split(np.asarray(points.embeddings[others := rows[is_other]], np.float64))
        part[is_other], _, nearest = as_stored[0].blend([head(x) for head, x in zip(as_stored, inputs, strict=True)])
        similarity[others] = np.where(heap[others], similarity[others], nearest)
        scores.append(part)

    dense, logits = embedded.dense, embedded.dense_logits if embedded.dense else scores
    if candidate.is_solved and not is_kernel:
        dense = fit_linear(points[learnt], points[:count][splits == VAL], task, candidate.regularisation)
        logits = DiskArray(job.cache, map(dense.logits, in_parts(points.embeddings[:count])))

    # Leaving a group out of the kernel says nothing about layers that were trained on it, or about a guessed label.
    labellers = np.array([example.labelled_by for example in job.examples], object)
    is_fair = is_apart & ~heap & (labellers != MODEL) & (candidate.is_solved and is_kernel)
    # Corrections were picked for being hard, but a heap may have no other labels.
    rows = np.flatnonzero((splits == VAL) | (is_fair & is_typical & ((labellers != PERSON) | (job.names is not None))))
    rows = rows[: enough_to_calibrate(len(task.classes))]
    shares = points.weights[rows] / np.array([job.repeats(job.examples[row]) for row in rows.tolist()])
    rarity = None if dense else _rarity(job, points[trains])
    temperature, gains, _ = calibrate(task, np.asarray(logits[rows]), points.codes[rows], shares, rarity)

    heads = [replace(head, gains=gains) for head in heads]
    support, guesses, margins = _audit(task, scores, points.codes, gains)
    return Fit(
        heads=[replace(heads[0], dense=dense), *heads[1:]],
        centres=centres,
        task=task,
        temperature=temperature,
        logits=logits,
        support=support,
        similarity=similarity,
        notes={
            "distance": distance,
            "cross_validated": is_fair,
            "representative": is_typical,
            "audit_label": guesses,
            "suspicion": margins,
        },
    )


def _points(job: Job, embedded: Embedded, splits: NDArray) -> Points:
    """The examples, and then the views. A picture shares its weight with its views."""
    groups, weights = np.unique([each.group for each in job.examples], return_inverse=True)[1], np.ones(len(splits))
    for split in set(splits):
        weights[splits == split] = group_weights(groups[splits == split])
    weights *= [job.repeats(example) for example in job.examples]
    trains, embeddings, names = np.flatnonzero(splits == TRAIN), embedded.embeddings, embedded.names
    views = (len(embeddings) - len(splits)) // max(1, len(trains))
    weights[trains] /= 1 + views
    rows = np.concatenate([np.arange(len(splits)), *[trains] * views])
    prior = DiskArray(job.cache, map(names.probabilities, in_parts(embeddings))) if names else np.empty((len(rows), 0))
    codes = job.task.codes([example.label for example in job.examples])
    return Points(embeddings, prior, codes[rows], groups[rows], weights[rows])


def _rarity(job: Job, training: Points) -> NDArray:
    """For each class that is oversampled, the logarithm of how many times larger the largest is, (K,); else 0."""
    repeats = np.array([job.repeats(example) for example in job.examples if example.split == TRAIN], float)
    sizes = job.task.sizes(training.codes, training.weights / repeats).clip(1e-9)
    return np.where(job.task.sizes(training.codes, repeats > 1) > 0, np.log(sizes.max() / sizes), 0)


def _heads(embedded: Embedded, regression: Regression, centres: Points, is_learnt: NDArray) -> list[Head]:
    """One for each network."""
    kernels, weights = regression.kernel.kernels, _padded(regression.weights, is_learnt)
    values = regression.kernel.split(in_half_precision(centres.embeddings))
    own, *partners = (
        Head(kernel=replace(kernel, centres=each), weights=weights, pooled=pooled)
        for kernel, each, pooled in zip(kernels, values, embedded.pooled, strict=True)
    )
    # Blending takes the mean of the heads' scores, and only the first has the names.
    names = embedded.names and replace(embedded.names, weight=regression.prior_weight * len(kernels))
    share = 1 / len(kernels) if partners else None
    return [replace(own, names=names, partner=share), *partners]


def _padded(weights: NDArray, is_learnt: NDArray) -> NDArray:
    """With a row of zeros for each centre that it has not learnt from, which `is_learnt` (M,) leaves out."""
    rows = np.zeros((len(is_learnt), weights.shape[1]), np.float32)
    rows[is_learnt] = weights
    return rows


def _smooth(head: Head, regression: Regression) -> NDArray:
    """The weights of a smoother fit to the centres' pooled output, which holds up better on other kinds of picture."""
    points, kernel = regression.points[regression.rows], MeanKernel([head.pooled_kernel])
    return Regression(points, regression.task, kernel, SMOOTH_RIDGE, exact=True).weights


def _stretch(centres: NDArray, groups: NDArray) -> NDArray:
    """How many times sparser than usual the centres are around each, (M,), as in the local outlier factor.

    So a few pictures of a new and varied kind make that kind familiar. A lone oddity gets no more stretch than its
    neighbours, or everything would be familiar.
    """
    directions, count = unit(centres.astype(np.float32)), min(NEIGHBOURS, len(groups))
    cosines, rows = directions @ directions.T, np.arange(len(groups))
    cosines[groups[:, None] == groups] = -1
    nearest = np.empty((len(rows), count), int)
    for rank in range(count):
        nearest[:, rank] = cosines.argmax(1)
        cosines[rows, nearest[:, rank]] = -2
    # Not from the product above, whose rounding depends on the number of threads.
    radii = 1 - np.einsum("ij,ij->i", directions, directions[nearest[:, -1]], dtype=float)
    radii = np.where(groups == groups[nearest[:, -1]], 2, radii).clip(1e-6)
    return (np.minimum(radii, np.median(radii[nearest], 1)) / np.median(radii)).clip(1).astype(np.float32)


def _nearness(head: Head, points: Points, groups: NDArray, is_apart: NDArray) -> tuple[NDArray, NDArray]:
    """Similarity (N,) and distance (N,). `groups` are the centres'; a picture that is apart sees none of its own."""
    kernel = replace(head.pooled_kernel, centres=head.pooled_kernel.centres.astype(np.float32))
    similarity, distance = np.empty((2, len(points)))
    for rows in in_parts(np.arange(len(points))):
        cosines = kernel.cosines(np.asarray(points.embeddings[rows]))
        cosines[is_apart[rows, None] & (points.groups[rows, None] == groups)] = -1
        similarity[rows], distance[rows] = head.similarity(cosines), 1 - cosines.max(1)
    return similarity, distance


def _audit(task: Task, scores: DiskArray, codes: NDArray, gains: NDArray) -> Iterator[NDArray]:
    """From the regression's scores (N, K): the support, its guess, and by how much that beats the given label."""
    parts = []
    for rows in in_parts(np.arange(len(scores))):
        part = np.asarray(scores[rows])
        guesses = task.decide(part)
        margins = task.likelihood(part, guesses) - task.likelihood(part, codes[rows])
        parts.append(((part * gains).max(1), np.array(task.labels(guesses), object), margins.round(3)))
    return map(np.concatenate, zip(*parts, strict=True))
