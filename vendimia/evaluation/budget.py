"""Turn a time budget into candidates and epochs, once and before any training. Pure arithmetic."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from vendimia.config.schema import Candidate

# All work is counted in GFLOP of matrix product, so that one measured speed turns it into seconds.
# The figures are rough ones, from two AVX2 cores.
_PER_RUN = 4500  # starting Prefect, Spark and PyTorch, recording, and the report
_PER_PICTURE = 1.2  # ingest, prepare, split and DVC
_PER_CANDIDATE = 700
_PER_MILLION_WEIGHTS = 20  # loading, export and copies
_PER_DECODE = 0.35
_PER_TRAINED_VALUE = 4e-7  # training is bound by memory where layers are thin


@dataclass(frozen=True, kw_only=True)
class Cost:
    """For one picture."""

    trunk_gflops: float
    tail_gflops: float = 0
    int8_gflops: float = 0  # the part of the trunk's that runs in 8 bits, at about twice the speed
    trunk_values: int = 0
    tail_values: int = 0
    weights: int = 0

    @property
    def serving_gflops(self) -> float:
        return round(self.trunk_gflops + self.tail_gflops - self.int8_gflops / 2, 4)


@dataclass(frozen=True, kw_only=True)
class Counts:
    train: int
    repeated: int  # training rows after oversampling
    val: int
    total: int


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A candidate's work."""

    fixed: float
    per_epoch: float
    epochs: int
    trial: float
    saved_by_trial: float

    def work(self, epochs: int | None = None) -> float:
        return self.fixed + self.per_epoch * (self.epochs if epochs is None else epochs)

    def after_trial(self) -> "Estimate":
        return replace(self, fixed=self.fixed - self.saved_by_trial)


def overhead(counts: Counts) -> float:
    return _PER_RUN + _PER_PICTURE * counts.total


def estimate(candidate: Candidate, cost: Cost, counts: Counts, sample: int) -> Estimate:
    setup = _PER_CANDIDATE + _PER_MILLION_WEIGHTS * cost.weights / 1e6
    one_pass = cost.serving_gflops + _PER_DECODE
    if candidate.caches_activations:
        forward = cost.tail_gflops + _PER_TRAINED_VALUE * cost.tail_values + 0.01
    else:
        forward = cost.trunk_gflops + _PER_TRAINED_VALUE * cost.trunk_values + _PER_DECODE / 2
    rows = counts.repeated if candidate.oversample else counts.train
    return Estimate(
        fixed=setup + one_pass * (counts.total + (candidate.views or 0) * counts.train),
        per_epoch=0 if candidate.is_solved else forward * (3 * rows + counts.val),
        epochs=candidate.epochs,
        trial=setup + one_pass * sample,
        saved_by_trial=one_pass * sample if candidate.recipe == "head" else 0,
    )


def allot(estimates: Mapping[str, Estimate], allowance: float) -> dict[str, int]:
    """Epochs for the candidates that fit, taken in the order given. If none fits, the cheapest runs once."""
    epochs = {}
    for name, each in estimates.items():
        if each.work(1) <= allowance:
            affordable = int((allowance - each.fixed) / each.per_epoch) if each.per_epoch else each.epochs
            epochs[name] = min(each.epochs, affordable)
            allowance -= each.work(epochs[name])
    if not epochs and estimates:
        name = min(estimates, key=lambda name: estimates[name].work(1))
        epochs[name] = 1 if estimates[name].per_epoch else estimates[name].epochs
    return epochs


def choose_racers(estimates: Mapping[str, Estimate], allowance: float) -> list[str]:
    """The cheapest candidates such that all their trials, and then the dearest of them in full, fit."""
    chosen: list[str] = []
    for name in sorted(estimates, key=lambda name: estimates[name].work(1)):
        trials = sum(estimates[other].trial for other in [*chosen, name])
        if chosen and trials + estimates[name].after_trial().work(1) > allowance:
            break
        chosen.append(name)
    return chosen


def machine_speed() -> float:
    """GFLOP/s of a float32 matrix product on all cores."""
    matrix = np.ones((1536, 1536), np.float32)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - started)
    return round(2 * len(matrix) ** 3 / sorted(seconds)[2] / 1e9)
