"""Train a candidate's network with its partner and its screen, and put their answers together."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from vendimia.config.schema import PARTNER, SCREEN, Unsure
from vendimia.data.records import HEAP, TRAIN
from vendimia.errors import UserError
from vendimia.evaluation import screening
from vendimia.evaluation.calibration import thresholds_for
from vendimia.evaluation.metrics import Outcome
from vendimia.evaluation.scoring import outcomes_of
from vendimia.features.extraction import Features
from vendimia.models.bundle import Thresholds
from vendimia.models.head import embedding
from vendimia.models.model import Answers, cascade
from vendimia.parallel import chunks
from vendimia.spilling import DiskArray, in_parts
from vendimia.training.fitting import Embedded, Fit, fit_heads
from vendimia.training.names import zero_shot
from vendimia.training.recipes import Job, Trained, train_network

MAX_EMBEDDING = 4096
HEAP_SAMPLE = 4096  # of the unlabelled pictures, for the features' moments and the thresholds


@dataclass(frozen=True)
class TrainedNetwork:
    job: Job  # with the examples that it saw
    trained: Trained
    features: Features  # of the held-out pictures


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    """What a bundle is written from."""

    networks: list[TrainedNetwork]  # its own, and its partner if it has one
    fit: Fit
    outcomes: list[Outcome]  # of the whole model; none is marked unsure yet
    thresholds: Thresholds
    screen: "TrainedModel | None" = None


def assemble(job: Job, checkpoint: str, scratch: Path, *, final: bool) -> TrainedModel:
    """A `final` model is scored by the CPU's predictor."""
    blend = partial(_blend, checkpoint=checkpoint, scratch=scratch, final=final)
    if SCREEN not in job.members or job.names is not None or not screening.has_enough(job.examples):
        return blend(job)
    screen = blend(job.member(SCREEN), is_screen=True)
    probed = screening.for_probe(job.examples, screen.outcomes)
    probe = replace(job, candidate=job.candidate.frozen(), examples=list(probed.values()), members={})
    bars = screening.thresholds(screen.outcomes, dict(zip(probed, blend(probe, final=False).outcomes, strict=True)))
    seen = screening.for_broad(job.examples, screen.outcomes, bars, job.candidate.max_passed)
    broad = blend(replace(job, examples=list(seen.values())))
    outcomes = _cascade_outcomes(job, screen, bars, broad.fit, np.array(list(seen)))
    thresholds = thresholds_for(outcomes, Unsure())
    return replace(broad, outcomes=outcomes, thresholds=thresholds, screen=replace(screen, thresholds=bars))


def _cascade_outcomes(job: Job, screen: TrainedModel, bars: Thresholds, broad: Fit, rows: NDArray) -> list[Outcome]:
    """`rows` are the job's examples that the broad network saw."""
    seen = np.isin(np.arange(len(job.examples)), rows)
    passed = np.array([screening.passes(each, bars) for each in screen.outcomes])

    def answers(some: NDArray) -> Answers:
        places = np.searchsorted(rows, some)
        return cascade(screen.fit.answers(some), bars, lambda asked: broad.answers(places[asked]), seen[some])

    notes = {key: column.copy() for key, column in screen.fit.notes.items()}
    for key in ("audit_label", "suspicion"):
        notes[key][passed & seen] = broad.notes[key][passed[seen]]
    # Past `max_passed`, the answer for a training picture that is passed on is unknown.
    is_fair = ~passed
    is_fair[seen] = broad.notes["cross_validated"]
    # Without the pictures that it passes on, the screen's cross-validated answers would flatter the cascade.
    is_whole = is_fair[notes["cross_validated"]].all()
    notes["representative"] &= is_whole | np.array([each.split != TRAIN for each in job.examples])
    notes["cross_validated"] &= is_fair
    return _outcomes(job, answers, notes)


def _outcomes(job: Job, answers: Callable[[NDArray], Answers], notes: Mapping[str, NDArray]) -> list[Outcome]:
    """From the answers for any rows of the job's examples, and further fields as columns."""

    def of(rows: NDArray) -> list[Outcome]:
        examples = job.examples[rows[0] : rows[-1] + 1]
        return outcomes_of(examples, job.task, answers(rows), **{key: each[rows] for key, each in notes.items()})

    return list(itertools.chain.from_iterable(map(of, in_parts(np.arange(len(job.examples))))))


def _blend(job: Job, checkpoint: str, scratch: Path, *, final: bool, is_screen: bool = False) -> TrainedModel:
    """One network with its partner, under one regression."""
    whole, turns = job, itertools.count()
    job = replace(job, examples=[e for e in job.examples if e.split != HEAP or next(turns) < HEAP_SAMPLE])
    networks, streams = [], []
    for each in [job, job.member(PARTNER)] if PARTNER in job.members else [job]:
        trained = train_network(each, checkpoint, scratch)
        # The queue and `sort` read a whole heap's features from the cache, and so they must be the CPU's.
        features = held_out = each.features(trained, exact=job.names is not None)
        if job.names is not None:
            features.fill(whole.views(range(1)))
        if final and not features.cached.is_exact:
            held_out = each.features(trained, exact=True)
        networks.append(TrainedNetwork(each, trained, held_out))
        streams.append(_features(job, features, held_out, keep=each.candidate.caches_activations))
    fit = fit_heads(job, _embedded(networks, streams), is_screen=is_screen)
    outcomes = _outcomes(job, fit.answers, fit.notes)
    return TrainedModel(networks=networks, fit=fit, outcomes=outcomes, thresholds=thresholds_for(outcomes, Unsure()))


def _features(job: Job, training: Features, held_out: Features, *, keep: bool) -> Iterator[NDArray]:
    """Of the training pictures, the others, and the augmented views.

    A bundle's scores and thresholds must be the CPU predictor's, which a GPU only approximates: hence `held_out`.
    """
    yield from training.of(job.views(range(1), TRAIN), keep=keep)
    yield from held_out.of([(each.hash, 0) for each in job.examples if each.split != TRAIN], keep=keep)
    yield from training.of(job.augmented, keep=keep)


def _embedded(networks: Sequence[TrainedNetwork], streams: Sequence[Iterable[NDArray]]) -> Embedded:
    """`streams` has each network's `_features`."""
    job, trained = networks[0].job, networks[0].trained
    embeddings, logits, parts = DiskArray(job.cache), DiskArray(job.cache), []
    with threadpool_limits(1, "blas"):  # idle BLAS threads spin, on the cores that the backbone needs
        for chunk in chunks(zip(*streams, strict=True), 64):
            features = [np.array(each, np.float64) for each in zip(*chunk, strict=True)]
            if not all(np.isfinite(each).all() for each in features):
                raise UserError("The backbone gives numbers that are not finite: check its weights.")
            embeddings.append(np.hstack(parts := [embedding(e, MAX_EMBEDDING) for e in features], dtype=np.float32))
            logits.append(trained.dense.logits(features[0]) if trained.dense else np.empty((len(chunk), 0)))
    is_later = [each.split != TRAIN for each in job.examples] + [True] * len(job.augmented)
    places = np.argsort(np.argsort(is_later, kind="stable"))
    widths, sample = [each.shape[1] for each in parts], np.flatnonzero([e.split in (HEAP, TRAIN) for e in job.examples])
    pooled = [each.job.spec.pooled(width) for each, width in zip(networks, widths, strict=True)]
    names = (
        None
        if job.names is None
        else zero_shot(job, np.asarray(embeddings[places[sample[:HEAP_SAMPLE]]])[:, : pooled[0]])
    )
    return Embedded(
        embeddings=embeddings[places],
        widths=widths,
        pooled=pooled,
        dense=trained.dense,
        dense_logits=logits[places],
        names=names,
    )
