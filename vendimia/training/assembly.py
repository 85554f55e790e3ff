"""Train a candidate's network with its screen and partner, and put their answers together."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from vendimia.config.schema import PARTNER, SCREEN, Unsure
from vendimia.evaluation import screening
from vendimia.evaluation.calibration import thresholds_for
from vendimia.evaluation.metrics import Outcome
from vendimia.features.extraction import Features
from vendimia.models.bundle import Thresholds
from vendimia.models.head import PARTNER_WEIGHT
from vendimia.training import device as devices
from vendimia.training import fitting
from vendimia.training.checkpoints import Checkpoint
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


def assemble(job: Job, checkpoint: Checkpoint, scratch: Path, *, final: bool) -> Model:
    """A `final` model is audited, and scored by the CPU's predictor."""

    def fitted(job: Job, *, is_screen: bool = False) -> Model:
        trained = train_network(job, checkpoint, scratch)
        features = held_out = job.features(trained.backbone)
        if final and isinstance(features.engine, devices.TorchEngine):
            held_out = job.features(trained.backbone, on_cpu=True)
        # A screen keeps only the usual kind of picture, so sparse kinds get no allowance there.
        fit, members = fitting.fit_head(job, trained.dense, features, held_out, stretch=not is_screen), {}
        if PARTNER in job.members:
            fit = fitting.with_partner(job, fit, (partner := fitted(job.member(PARTNER))).fit)
            members = {PARTNER: partner} if fit.tensors[PARTNER_WEIGHT] else {}
        temperature, outcomes = fitting.calibrate(job, fit)
        return Model(
            job=job,
            trained=trained,
            features=held_out,
            fit=fit,
            temperature=temperature,
            thresholds=thresholds_for(outcomes, Unsure()),
            outcomes=fitting.audit(job, fit, outcomes) if final else outcomes,
            members=members,
        )

    if SCREEN not in job.members:
        return fitted(job)
    screen = fitted(job.member(SCREEN), is_screen=True)
    seen = screening.for_broad(job.examples, screen.outcomes, job.candidate.max_passed)
    broad = fitted(replace(job, examples=list(seen.values())))
    answers = dict(zip(seen, broad.outcomes, strict=True))
    screen = replace(screen, thresholds=screening.thresholds(screen.outcomes, answers))
    outcomes = screening.combined(screen.outcomes, answers, screen.thresholds)
    thresholds = thresholds_for(outcomes, Unsure())
    return replace(broad, thresholds=thresholds, outcomes=outcomes, members=broad.members | {SCREEN: screen})
