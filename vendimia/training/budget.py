"""Turn a time budget into candidates and epochs, once and before any training. Pure arithmetic."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from vendimia.config.schema import SCREEN, Candidate
from vendimia.data.records import TRAIN, VAL, Example

# Fitted to runs on two AVX2 cores. Some work takes its seconds however many cores there are:
_PER_RUN = 35  # starting Prefect, Spark and PyTorch, recording, and the report
_PER_PICTURE = 0.002  # ingest, split and DVC
_PER_STAGE = 3
_PER_MILLION_WEIGHTS = 0.1  # loading, export and copies
# The rest is counted in the GFLOP of matrix product that would take as long:
_PER_PREPARE = 0.4
_PER_DECODE = 0.3
_PER_GROUPING = 1.0  # its network's pass, which a screen cannot share as it takes another square
_PER_HEAD = 700
_PER_VALUE = 5e-8  # norms, activations and rounding to 8 bits
_PER_TRAINED_VALUE = 4e-7  # training is bound by memory where layers are thin
_GPU_EFFICIENCY = 0.25  # a cautious guess at the share of its matrix product's speed that a network reaches


@dataclass(frozen=True)
class Machine:
    speed: float
    gpu_speed: float | None = None

    def seconds(self, *, network: float = 0, other: float = 0) -> float:
        return network / max(self.speed, _GPU_EFFICIENCY * (self.gpu_speed or 0)) + other / self.speed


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
    train: int
    repeated: int  # training rows after oversampling
    val: int
    total: int


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A candidate's work, in seconds."""

    fixed: float
    per_epoch: float
    epochs: int
    trial: float
    saved_by_trial: float
    # Of a cascade: the training pictures that its screen may pass on, and their work, which `work` leaves out.
    passed: int = 0
    passed_work: float = 0

    def work(self, epochs: int | None = None) -> float:
        return self.fixed + self.per_epoch * (self.epochs if epochs is None else epochs)

    def after_trial(self) -> "Estimate":
        return replace(self, fixed=max(0, self.fixed - self.saved_by_trial))


@dataclass(frozen=True)
class Plan:
    allowance: float  # the seconds that are left for the candidates
    estimates: dict[str, Estimate]

    def of(self, keys: Iterable[str]) -> dict[str, Estimate]:
        return {key: self.estimates[key] for key in keys if key in self.estimates}

    def fits(self, key: str) -> bool:
        return self.estimates[key].work(1) <= self.allowance

    def after_trials(self, tried: Collection[str]) -> "Plan":
        spent = sum(each.trial for each in self.of(tried).values())
        left = {key: each.after_trial() if key in tried else each for key, each in self.estimates.items()}
        return Plan(self.allowance - spent, left)


def count(examples: Sequence[Example]) -> Counts:
    repeats = [example.repeats for example in examples if example.split == TRAIN]
    val = sum(example.split == VAL for example in examples)
    return Counts(train=len(repeats), repeated=sum(repeats), val=val, total=len(examples))


def overhead(pictures: int, entrants: Iterable[Cost], machine: Machine) -> float:
    """A run's seconds outside training. Every entrant's weights are loaded once, to check them."""
    checks = sum(_PER_STAGE / 2 + _PER_MILLION_WEIGHTS * cost.weights / 1e6 for cost in entrants)
    return _PER_RUN + checks + pictures * (_PER_PICTURE + machine.seconds(other=_PER_PREPARE))


def estimate(candidate: Candidate, cost: Cost, counts: Counts, sample: Counts, machine: Machine) -> Estimate:
    """As if it ran alone: a refinement may share features with its leader, but the leader may be dropped."""
    loading = _PER_MILLION_WEIGHTS * cost.weights / 1e6
    one_pass = machine.seconds(network=cost.serving_gflops + _PER_VALUE * cost.trunk_values, other=_PER_DECODE)
    if candidate.caches_activations:
        forward = machine.seconds(network=cost.tail_gflops + _PER_TRAINED_VALUE * cost.tail_values, other=0.01)
    else:
        forward = machine.seconds(network=cost.trunk_gflops + _PER_TRAINED_VALUE * cost.trunk_values, other=0.1)

    def passes(pictures: Counts) -> float:
        return one_pass * (pictures.total + (candidate.views or 0) * pictures.train)

    def epoch(pictures: Counts) -> float:
        rows = pictures.repeated if candidate.oversample else pictures.train
        return 0 if candidate.is_solved else forward * (3 * rows + pictures.val)

    # A racer's trial is a kernel head on the plain pictures. A refinement's is its whole recipe.
    if candidate.refines:
        tried, cached = passes(sample) + candidate.epochs * epoch(sample), passes(sample) * candidate.caches_activations
    else:
        tried, cached = one_pass * sample.total, one_pass * sample.total * (candidate.recipe == "head")
    scoring = 0.0
    if machine.gpu_speed:  # validation and test still go through the CPU predictor
        scoring = (counts.total - counts.train) * Machine(machine.speed).seconds(network=cost.serving_gflops)
    return Estimate(
        fixed=_PER_STAGE + loading + passes(counts) + scoring + machine.seconds(other=_PER_HEAD),
        per_epoch=epoch(counts),
        epochs=candidate.epochs,
        trial=_PER_STAGE + loading + tried,
        saved_by_trial=cached + loading / 2,
    )


def estimate_whole(
    networks: Mapping[str, tuple[Candidate, Cost]], counts: Counts, least: Counts, sample: Counts, machine: Machine
) -> Estimate:
    """Of a candidate's networks by role, its own first. Behind a screen they see the pictures of `least`, or more."""

    def total(seen: Counts) -> Estimate:
        parts = [
            estimate(*each, counts if role == SCREEN else seen, sample, machine) for role, each in networks.items()
        ]
        sums = {key: sum(getattr(part, key) for part in parts) for key in ("fixed", "trial", "saved_by_trial")}
        return replace(parts[0], **sums)

    if SCREEN not in networks:
        return total(counts)
    fewest, grouping = total(least), counts.total * machine.seconds(other=_PER_GROUPING)
    more = total(counts).work() - fewest.work()
    return replace(fewest, fixed=fewest.fixed + grouping, passed=counts.train - least.train, passed_work=more)


def limit_passed(plan: Plan, epochs: Mapping[str, int]) -> dict[str, int]:
    """How many passed pictures each cascade may train on, if the time that the epochs leave is too short for all."""
    going = plan.of(epochs)
    spare = max(0, plan.allowance - sum(each.work(epochs[key]) for key, each in going.items()))
    if spare >= (needed := sum(each.passed_work for each in going.values())):
        return {}
    return {key: int(each.passed * spare / needed) for key, each in going.items() if each.passed}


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
    """The cheapest candidates such that all their trials, and then the slowest of them in full, fit."""
    chosen: list[str] = []
    for name in sorted(estimates, key=lambda name: estimates[name].work(1)):
        trials = sum(estimates[other].trial for other in [*chosen, name])
        if trials + estimates[name].after_trial().work(1) > allowance:
            break
        chosen.append(name)
    return chosen


def choose_refinements(estimates: Mapping[str, Estimate], allowance: float) -> list[str]:
    """Those, in the order given, whose trials still leave time to train any one of them in full."""
    chosen: dict[str, Estimate] = {}
    for name, each in estimates.items():
        tried = [*chosen.values(), each]
        if sum(other.trial for other in tried) + max(other.after_trial().work() for other in tried) <= allowance:
            chosen[name] = each
    return list(chosen)
