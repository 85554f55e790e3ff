"""Whether a model's recent answers are unlike those that it gave when it was trained. Pure functions.

A test runs after every few answers, for ever. So a change must be both large and far beyond chance.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

WINDOWS = (20, 50, 120, 300, 1000)  # the last so many answers
MIN_ANSWERS, MIN_FOR_MIX = 10, 200
SURPRISE = 9  # Chernoff's bound puts the chance of a rise that counts under exp(-SURPRISE)
UNFAMILIAR_RISE, CONFIDENCE_FALL, MIX_SHIFT = 0.02, 0.05, 0.3  # what is tolerated, beyond chance
MAX_USUAL = 0.35  # however hard the labelled pictures were, no higher rate of doubt counts as usual


class Answer(NamedTuple):
    label: str
    confidence: float
    is_unfamiliar: bool


@dataclass(frozen=True)
class Profile:
    """A summary of some answers."""

    count: int
    unfamiliar: float
    confidence: float
    mix: dict[str, float]  # each class's share

    @classmethod
    def of(cls, answers: Sequence[Answer]) -> "Profile":
        counts = Counter(each.label for each in answers)
        return cls(
            count=len(answers),
            unfamiliar=round(fmean(each.is_unfamiliar for each in answers), 4),
            confidence=round(fmean(each.confidence for each in answers), 4),
            mix={label: round(count / len(answers), 4) for label, count in sorted(counts.items())},
        )


def evidence(recent: Sequence[Answer], usual: Sequence[Profile]) -> list[str]:
    """A sentence for each kind of drift. `recent` has the newest first.

    `usual` has the validation pictures' profile, and may have that of the pictures that people have labelled since.
    Traffic like either, or like a blend of the two, is no drift.
    """
    if len(recent) < MIN_ANSWERS or not usual:
        return []
    windows, sentences = [Profile.of(recent[:size]) for size in WINDOWS], []
    if found := _risen([(w.unfamiliar, w) for w in windows], [(u.unfamiliar, u.count) for u in usual], UNFAMILIAR_RISE):
        sentences.append(
            f"{found.unfamiliar:.0%} of the last {found.count:,} pictures are unfamiliar, against "
            f"{usual[0].unfamiliar:.1%} on validation."
        )
    doubts = [(1 - each.confidence, each.count) for each in usual]
    if found := _risen([(1 - w.confidence, w) for w in windows], doubts, CONFIDENCE_FALL):
        sentences.append(
            f"The mean confidence of the last {found.count:,} answers is {found.confidence:.0%}, against "
            f"{usual[0].confidence:.0%} on validation."
        )
    if _has_shifted(last := windows[-1], usual):
        label = max(last.mix, key=lambda label: last.mix[label] - usual[0].mix.get(label, 0))
        sentences.append(
            f"The classes' mix has shifted: '{label}' is {last.mix[label]:.0%} of the last {last.count:,} answers, "
            f"against {usual[0].mix.get(label, 0):.0%} on validation."
        )
    return sentences


def _risen(
    rates: Sequence[tuple[float, Profile]], usual: Sequence[tuple[float, int]], allowed: float
) -> Profile | None:
    """The window whose rate is most surprisingly high, if any is."""
    first, *others = (rate + 2 * math.sqrt((rate * (1 - rate) + 1 / count) / count) for rate, count in usual)
    bar = max([first, *(min(rate, MAX_USUAL) for rate in others)]) + allowed

    def surprise(rate: float, window: Profile) -> float:
        if rate <= bar:
            return 0
        rest = (1 - rate) * math.log((1 - rate) / (1 - bar)) if rate < 1 else 0
        return window.count * (rate * math.log(rate / bar) + rest)

    rate, window = max(rates, key=lambda each: surprise(*each))
    return window if surprise(rate, window) > SURPRISE else None


def _has_shifted(recent: Profile, usual: Sequence[Profile]) -> bool:
    """By the total variation distance, less twice what sampling would give."""
    if recent.count < MIN_FOR_MIX or not usual[0].mix:
        return False
    first, last = usual[0], usual[-1]
    labels = {*recent.mix, *first.mix, *last.mix}

    def excess(blend: float) -> float:
        mix = {label: (1 - blend) * first.mix.get(label, 0) + blend * last.mix.get(label, 0) for label in labels}
        variance = 1 / recent.count + (1 - blend) ** 2 / first.count + blend**2 / last.count
        chance = sum(math.sqrt(2 / math.pi * share * (1 - share) * variance) for share in mix.values())
        return sum(abs(recent.mix.get(label, 0) - share) for label, share in mix.items()) / 2 - chance

    return min(map(excess, (0, 0.25, 0.5, 0.75, 1) if len(usual) > 1 else (0,))) > MIX_SHIFT
