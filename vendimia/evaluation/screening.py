"""A cascade: which pictures its small screen answers, and which ones its broad network must see."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from vendimia.config.schema import Unsure
from vendimia.data.balance import group_weights
from vendimia.data.records import TEST, TRAIN, VAL, Example
from vendimia.evaluation import race
from vendimia.evaluation.calibration import thresholds_for
from vendimia.evaluation.metrics import Outcome, weights_of
from vendimia.evaluation.selection import TIE
from vendimia.models.bundle import Thresholds

# The broad network sees this sample, as `race.SAMPLE` gives sizes, beside what the screen passes on.
SAMPLE = {TRAIN: (640, 10), VAL: race.SAMPLE[VAL]}
MIN_PICTURES = 400
FAMILIAR = Unsure(outliers=0.01, max_error=1)
MAX_COST = TIE  # the class-balanced accuracy that screening may lose


def has_enough(examples: Sequence[Example]) -> bool:
    """Fewer pictures could not show that a bar costs as little as MAX_COST."""
    return sum(each.split in (TRAIN, VAL) for each in examples) >= MIN_PICTURES


def for_probe(examples: Sequence[Example], screen: Sequence[Outcome]) -> dict[int, Example]:
    """By row: the sample, and to be tested on, the mistakes that the screen would keep at its lowest bars."""
    lowest = thresholds_for(screen, FAMILIAR)
    mistakes = {row: replace(examples[row], split=TEST) for row in _kept_mistakes(screen, lowest)}
    return dict(sorted((mistakes | _balanced(examples, _sample(examples, screen))).items()))


def thresholds(screen: Sequence[Outcome], probe: Mapping[int, Outcome]) -> Thresholds:
    """When the screen passes a picture on. `probe` has the frozen broad network's outcomes for `for_probe`.

    The bar for support rises until the mistakes that the screen keeps cost at most MAX_COST. One that the broad
    network makes too costs nothing, or wrong labels would leave the screen idle.
    """
    lowest, rows = thresholds_for(screen, FAMILIAR), [row for row, each in enumerate(screen) if each.calibrates]
    used = [screen[row] for row in rows]
    labels, weights = np.unique([each.label for each in used], return_inverse=True)[1], weights_of(used)
    costs = dict(zip(rows, weights / np.bincount(labels, weights)[labels] / (labels.max() + 1), strict=True))
    needless = [(screen[row].support or 0, costs[row]) for row in _kept_mistakes(screen, lowest) if probe[row].is_right]
    total = 0.0
    for support, cost in sorted(needless, reverse=True):
        if (total := total + cost) > MAX_COST:
            return lowest.model_copy(update={"support": round(support + 1e-4, 4)})
    return lowest


def passes(outcome: Outcome, bars: Thresholds) -> bool:
    return bool(bars.doubts(outcome.confidence, outcome.support, outcome.similarity))


def for_broad(
    examples: Sequence[Example], screen: Sequence[Outcome], bars: Thresholds, max_passed: int | None
) -> dict[int, Example]:
    """By row: the sample, and what the screen passes on. Of that, at most `max_passed` train."""
    rows = _sample(examples, screen)
    passed = [row for row, each in enumerate(screen) if row not in rows and passes(each, bars)]
    unfamiliar_first = sorted(passed, key=lambda row: (screen[row].similarity or 0) >= bars.similarity)
    rows.update([row for row in unfamiliar_first if screen[row].split == TRAIN][:max_passed])
    rows.update(row for row in passed if screen[row].split != TRAIN)
    return _balanced(examples, rows)


def _kept_mistakes(screen: Sequence[Outcome], bars: Thresholds) -> list[int]:
    return [row for row, each in enumerate(screen) if each.calibrates and not each.is_right and not passes(each, bars)]


def _sample(examples: Sequence[Example], screen: Sequence[Outcome]) -> set[int]:
    """With the corrections."""
    sampled = set(race.balanced_sample(examples, SAMPLE))
    return {row for row, each in enumerate(examples) if each in sampled or screen[row].is_correction}


def _balanced(examples: Sequence[Example], rows: Collection[int]) -> dict[int, Example]:
    """Common classes are thinned out among these rows, so rare ones need fewer repeats."""
    chosen = {row: examples[row] for row in sorted(rows)}
    training = [each for each in chosen.values() if each.split == TRAIN]
    sizes: dict[str, float] = defaultdict(float)
    for each, weight in zip(training, group_weights([each.group for each in training]), strict=True):
        sizes[each.label] += weight
    limits = {label: round(max(sizes.values()) / size) for label, size in sizes.items()}
    return {row: replace(each, repeats=min(each.repeats, limits.get(each.label, 1))) for row, each in chosen.items()}
