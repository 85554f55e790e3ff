"""Train a candidate's network with its screen and partner, and put their answers together."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from vendimia.config.schema import PARTNER, SCREEN, Unsure
from vendimia.evaluation import screening
from vendimia.evaluation.calibration import thresholds_for
from vendimia.evaluation.metrics import Outcome
from vendimia.features.extraction import Features
from vendimia.models.bundle import Thresholds
from vendimia.models.head import PARTNER_WEIGHT
from vendimia.training import fitting
from vendimia.training.fitting import Fit
from vendimia.training.recipes import Job, Trained, train_network


@dataclass(frozen=True, kw_only=True)
class Model:
    """What a bundle is written from."""

    job: Job  # with the examples that this network saw
    trained: Trained
    features: Features  # of the held-out pictures
    fit: Fit
    temperature: float
    thresholds: Thresholds
    outcomes: list[Outcome]  # of the whole model, on all examples; none is marked unsure yet
    members: dict[str, "Model"] = field(default_factory=dict)


def assemble(job: Job, checkpoint: str, scratch: Path, *, final: bool) -> Model:
    """A `final` model is audited, and scored by the CPU's predictor."""
    fitted = partial(_fitted, checkpoint=checkpoint, scratch=scratch, final=final)
    if SCREEN not in job.members or not screening.has_enough(job.examples):
        return fitted(job)
    screen = fitted(job.member(SCREEN), stretch=False)  # it is to keep only the usual kind of picture
    probed = screening.for_probe(job.examples, screen.outcomes)
    probe = replace(job, candidate=job.candidate.frozen(), examples=list(probed.values()), members={})
    bars = screening.thresholds(screen.outcomes, dict(zip(probed, fitted(probe, final=False).outcomes, strict=True)))
    seen = screening.for_broad(job.examples, screen.outcomes, bars, job.candidate.max_passed)
    broad = fitted(replace(job, examples=list(seen.values())))
    outcomes = screening.combined(screen.outcomes, dict(zip(seen, broad.outcomes, strict=True)), bars)
    members = broad.members | {SCREEN: replace(screen, thresholds=bars)}
    return replace(broad, thresholds=thresholds_for(outcomes, Unsure()), outcomes=outcomes, members=members)


def _fitted(
    job: Job, checkpoint: str, scratch: Path, *, final: bool, stretch: bool = True, audited: bool = True
) -> Model:
    """One network with its partner."""
    trained = train_network(job, checkpoint, scratch)
    features = held_out = job.features(trained)
    if final and not features.cached.is_exact:
        held_out = job.features(trained, exact=True)
    fit, members = fitting.fit_head(job, trained.dense, features, held_out, stretch=stretch), {}
    if PARTNER in job.members:
        partner = _fitted(job.member(PARTNER), checkpoint, scratch, final=final, audited=False)
        fit = fitting.with_partner(job, fit, partner.fit)
        members = {PARTNER: partner} if fit.tensors[PARTNER_WEIGHT] else {}
    temperature, outcomes = fitting.calibrate(job, fit)
    return Model(
        job=job,
        trained=trained,
        features=held_out,
        fit=fit,
        temperature=temperature,
        thresholds=thresholds_for(outcomes, Unsure()),
        outcomes=fitting.audit(job, fit, outcomes) if final and audited else outcomes,
        members=members,
    )
