"""A cascade: which pictures its small screen answers, and which ones its broad network must see."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from vendimia.config.schema import Unsure
from vendimia.data.records import TRAIN, VAL, Example
from vendimia.evaluation import race
from vendimia.evaluation.calibration import thresholds_for
from vendimia.evaluation.gate import TIE
from vendimia.evaluation.metrics import Outcome, weights_of
from vendimia.models.bundle import Thresholds

# The broad network sees this sample, as `race.SAMPLE` gives sizes, beside what the screen passes on.
SAMPLE = {TRAIN: (640, 10), VAL: race.SAMPLE[VAL]}
FAMILIAR = Unsure(outliers=0.01, max_error=1)
MAX_COST = TIE  # the class-balanced accuracy that screening may lose


def thresholds(screen: Sequence[Outcome], broad: Mapping[int, Outcome]) -> Thresholds:
    """When the screen passes a picture on. `broad` has the broad network's outcomes by row, as far as they are known.

    The bar for support rises until the mistakes that the screen keeps cost at most MAX_COST. One that the broad
    network makes too costs nothing, or wrong labels would leave the screen idle.
    """
    base = thresholds_for(screen, FAMILIAR)
    rows = [row for row, each in enumerate(screen) if each.calibrates]
    used = [screen[row] for row in rows]
    labels, weights = np.unique([each.label for each in used], return_inverse=True)[1], weights_of(used)
    weights = weights / np.bincount(labels, weights)[labels] / (labels.max() + 1)
    needless = [
        (each.support or 0, weight)
        for row, each, weight in zip(rows, used, weights, strict=True)
        if not each.is_right and not passes(each, base) and (row not in broad or broad[row].is_right)
    ]
    cost = 0.0
    for support, weight in sorted(needless, reverse=True):
        if (cost := cost + weight) > MAX_COST:
            return base.model_copy(update={"support": round(support + 1e-4, 4)})
    return base


def passes(outcome: Outcome, bars: Thresholds) -> bool:
    return bool(bars.doubts(outcome.confidence, outcome.support, outcome.similarity))


def for_broad(examples: Sequence[Example], screen: Sequence[Outcome], max_passed: int | None) -> dict[int, Example]:
    """By row: the sample, the corrections, and what the screen may pass on. Of that, at most `max_passed` train."""
    bars, sampled = thresholds(screen, {}), {(e.hash, e.split) for e in race.balanced_sample(examples, SAMPLE)}
    rows = {row for row, e in enumerate(screen) if (e.hash, e.split) in sampled or e.is_correction}
    passed = [row for row, each in enumerate(screen) if row not in rows and passes(each, bars)]
    unfamiliar_first = sorted(passed, key=lambda row: (screen[row].similarity or 0) >= bars.similarity)
    rows.update([row for row in unfamiliar_first if screen[row].split == TRAIN][:max_passed])
    rows.update(row for row in passed if screen[row].split != TRAIN)
    # Common classes are thinned out here, so rare ones need fewer repeats.
    training = [screen[row] for row in sorted(rows) if screen[row].split == TRAIN]
    sizes: dict[str, float] = defaultdict(float)
    for each, weight in zip(training, weights_of(training), strict=True):
        sizes[each.label] += weight
    limits = {label: round(max(sizes.values()) / size) for label, size in sizes.items()}
    chosen = ((row, examples[row]) for row in sorted(rows))
    return {row: replace(each, repeats=min(each.repeats, limits.get(each.label, 1))) for row, each in chosen}


def combined(screen: Sequence[Outcome], broad: Mapping[int, Outcome], bars: Thresholds) -> list[Outcome]:
    """The cascade's outcomes."""

    def outcome(first: Outcome, second: Outcome | None) -> Outcome:
        is_passed = passes(first, bars)
        if second is None:  # if it is passed on, it is a training picture past `max_passed`, and its answer is unknown
            left_out = first.cross_validated and not is_passed
            return replace(first, screened=True, support=None, similarity=None, cross_validated=left_out)
        if is_passed:
            return replace(second, distance=first.distance)
        answer = {key: getattr(first, key) for key in ("predicted", "confidence", "likelihood", "distance")}
        left_out = first.cross_validated and second.cross_validated
        return replace(second, screened=True, cross_validated=left_out, **answer)

    outcomes = [outcome(first, broad.get(row)) for row, first in enumerate(screen)]
    # Without the pictures that it passes on, the screen's cross-validated answers would flatter the cascade.
    if any(a.cross_validated and not b.cross_validated for a, b in zip(screen, outcomes, strict=True)):
        return [replace(each, cross_validated=each.cross_validated and each.is_correction) for each in outcomes]
    return outcomes
