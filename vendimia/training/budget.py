"""Estimate the candidates' seconds, and share a time budget among them before any training. Pure arithmetic."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from vendimia.config.schema import SCREEN, Candidate
from vendimia.data.records import TRAIN, VAL, Example
from vendimia.evaluation.race import Order

# Fitted to runs on two AVX2 cores. Some work takes its seconds however many cores there are:
_PER_RUN = 35  # starting Prefect, Spark and PyTorch, recording, and the report
_PER_MILLION_WEIGHTS = 0.15  # loading, export and copies
# The rest is counted in the GFLOP of matrix product that would take as long:
_PER_PICTURE = 1.5  # to ingest, prepare and group it
_PER_HEAD = 1000
_PER_VALUE = 1e-7  # decoding, norms, activations and rounding to 8 bits
_PER_TRAINED_VALUE = 4e-7  # training is bound by memory where layers are thin
_GPU_EFFICIENCY = 0.25  # a cautious guess at the share of its matrix product's speed that a network reaches


@dataclass(frozen=True)
class Machine:
    """The GFLOP a second of a matrix product."""

    speed: float
    gpu_speed: float | None = None

    @property
    def network_speed(self) -> float:
        return max(self.speed, _GPU_EFFICIENCY * (self.gpu_speed or 0))

    def overhead(self, pictures: int) -> float:
        """A run's seconds outside training."""
        return _PER_RUN + pictures * _PER_PICTURE / self.speed


@dataclass(frozen=True, kw_only=True)
class Cost:
    """A backbone's operations and activations, for one picture."""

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
    """Of the pictures that a network sees."""

    train: int
    repeated: int  # training rows after oversampling
    val: int
    total: int

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Counts":
        repeats = [example.repeats for example in examples if example.split == TRAIN]
        val = sum(example.split == VAL for example in examples)
        return cls(train=len(repeats), repeated=sum(repeats), val=val, total=len(examples))


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A candidate's work, in seconds."""

    fixed: float = 0
    per_epoch: float = 0
    epochs: int = 1
    trial: float = 0
    # Of a cascade: the training pictures that its screen may pass on, and their work, which `work` leaves out.
    passed: int = 0
    passed_work: float = 0

    def work(self, epochs: int | None = None) -> float:
        return self.fixed + self.per_epoch * (epochs or self.epochs)


def _of_network(candidate: Candidate, cost: Cost, counts: Counts, machine: Machine) -> Estimate:
    """The work of training one network on these pictures, from a cold cache."""
    one_pass = cost.serving_gflops + _PER_VALUE * cost.trunk_values
    passes = one_pass * (counts.total + (candidate.views or 0) * counts.train) / machine.network_speed
    if machine.gpu_speed:  # validation and test still go through the CPU predictor
        passes += one_pass * (counts.total - counts.train) / machine.speed
    forward = cost.trunk_gflops + _PER_TRAINED_VALUE * cost.trunk_values
    if candidate.caches_activations:
        forward = cost.tail_gflops + _PER_TRAINED_VALUE * cost.tail_values
    rows = 3 * (counts.repeated if candidate.oversample else counts.train) + counts.val
    return Estimate(
        fixed=_PER_MILLION_WEIGHTS * cost.weights / 1e6 + _PER_HEAD / machine.speed + passes,
        per_epoch=0 if candidate.is_solved else rows * forward / machine.network_speed,
        epochs=candidate.epochs,
    )


def estimate(
    networks: Mapping[str, tuple[Candidate, Cost]], counts: Counts, least: Counts, sample: Counts, machine: Machine
) -> Estimate:
    """Of a candidate's networks by role, its own first. Behind a screen they see the pictures of `least`, or more."""

    def total(seen: Counts, screened: Counts) -> Estimate:
        parts = [_of_network(*each, screened if role == SCREEN else seen, machine) for role, each in networks.items()]
        return replace(parts[0], fixed=sum(part.fixed for part in parts))

    (own, _), *_ = networks.values()
    tried, least = total(sample, sample), least if SCREEN in networks else counts
    fewest = total(least, counts)
    return replace(
        fewest,
        trial=tried.work() if own.refines else tried.fixed,  # a racer is tried frozen
        passed=counts.train - least.train,
        passed_work=total(counts, counts).work() - fewest.work(),
    )


@dataclass
class Budget:
    """The seconds that are left for the candidates. By default there is no limit, and nothing costs anything."""

    left: float = math.inf
    estimates: Mapping[str, Estimate] = field(default_factory=lambda: defaultdict(Estimate))

    def least(self, key: str) -> float:
        """The seconds of the shortest training that this candidate can have."""
        return self.estimates[key].work(1)

    def take_trial(self, key: str, reserve: float) -> bool:
        """Spend the time of a candidate's trial, if that leaves `reserve` seconds."""
        if fits := self.estimates[key].trial + reserve <= self.left:
            self.left -= self.estimates[key].trial
        return fits

    def take_orders(self, keys: Sequence[str]) -> dict[str, Order]:
        """Spend what is left on these candidates in turn: first on epochs, then on the pictures that are passed on.

        One that does not fit gets no order, but if none fits, the cheapest trains as briefly as it can.
        """
        orders = {key: self._take_order(key) for key in keys if self.least(key) <= self.left}
        return orders or {key: self._take_order(key) for key in sorted(keys, key=self.least)[:1]}

    def _take_order(self, key: str) -> Order:
        each, epochs, passed = self.estimates[key], None, None
        if each.per_epoch and each.work() > self.left:
            epochs = max(1, int((self.left - each.fixed) / each.per_epoch))
        self.left = max(0, self.left - each.work(epochs))
        if each.passed_work > self.left:
            passed = int(each.passed * self.left / each.passed_work)
        self.left = max(0, self.left - each.passed_work)
        return Order(True, epochs, passed)
