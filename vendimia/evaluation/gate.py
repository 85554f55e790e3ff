"""Whether a challenger may replace the champion: a paired comparison by group, which allows for noise.

docs/results.md gives the rules' simulated error rates, and tests/evaluation/test_gate.py the simulations.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vendimia.config.schema import Gate
from vendimia.evaluation.metrics import Outcome, accuracy, group_f1, lead, wins_and_losses

Outcomes = Sequence[Outcome]
Pair = tuple[Outcomes, Outcomes]  # the champion's and the challenger's, on the same pictures

# A challenger may trail in macro-F1 by this many standard errors, or by TIE; by SLICE_TIE if it wins the slice.
NOISE, TIE, SLICE_TIE = 0.5, 0.003, 0.01
MAX_SLIDE = 0.01  # what successive champions may lose together, or 1.5 standard errors if that is more
CLEAR = 2  # standard errors
LEVEL = 0.05  # of the sign tests, for all classes together, or for all slices and saved sets
NEW_CLASS_LEVEL, FEW_SHOT_LEVEL = 0.25, 0.01
SLICE = "the pictures that are new in kind"
MIN_SLICE = 5  # groups


@dataclass(frozen=True)
class Verdict:
    promote: bool
    reason: str
    deficit: float = 0.0  # how far below the best of the champions before it these comparisons put it


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All on pictures whose groups neither model trained on."""

    validation: Pair  # of the classes that both know
    # The challenger's answers to those among the champion's classes, if it knows more: a new class is one more rival.
    restricted: Outcomes | None = None
    new_classes: Mapping[str, Outcomes] = field(default_factory=dict)  # the challenger's, on each
    slices: Mapping[str, Pair] = field(default_factory=dict)  # SLICE, and each saved set
    deficit: float = 0.0  # the champion's
    champion: str = "the champion"


def decide(evidence: Evidence, settings: Gate) -> Verdict:
    old, new = evidence.validation[0], evidence.restricted or evidence.validation[1]
    gap, error = lead(new, old)
    groups = len({each.group for each in old})
    comparison = (
        f"macro-F1 {group_f1(new):.2%} against {group_f1(old):.2%} on {len(old):,} validation pictures"
        + f" in {groups:,} groups" * (groups < len(old))
        + "".join(f", and {_accuracies(pair)} on {name} ({len(pair[0]):,})" for name, pair in evidence.slices.items())
    )
    wins_slice = SLICE in evidence.slices and accuracy(evidence.slices[SLICE][1]) > accuracy(evidence.slices[SLICE][0])
    deficit = max(0.0, evidence.deficit - gap)

    is_chance = wins_and_losses(new, old)[1] < 2  # a single group shows nothing, however few there are
    if not is_chance and -gap > max(NOISE * error, SLICE_TIE if wins_slice else TIE):
        how = "it is" if -gap > CLEAR * error else "it is probably"
        return Verdict(False, f"{how} worse than {evidence.champion}: {comparison}")
    if gap < 0 and deficit > max(MAX_SLIDE, 1.5 * error):
        slide = f"small losses since an earlier champion would add up to {100 * deficit:.1f} points"
        return Verdict(False, f"{slide}: {comparison}")
    if fault := _new_class_fault(evidence, settings) or _part_fault(evidence, settings):
        return Verdict(False, fault)
    how = "is better than" if gap > CLEAR * error else "cannot be told apart from"
    return Verdict(True, f"on validation it {how} {evidence.champion}: {comparison}", round(deficit, 6))


def decide_few_shot(labelled: Pair, sets: Mapping[str, Pair], champion: str) -> Verdict:
    """The labels are few and were picked for being hard, so only a clear loss keeps the newer model out."""
    parts = {"the labelled pictures": labelled, **sets} if labelled[0] else dict(sets)
    comparison = ", and ".join(f"{_accuracies(pair)} on {name} ({len(pair[0]):,})" for name, pair in parts.items())
    for before, after in parts.values():
        wins, losses = wins_and_losses(after, before)
        if _at_most(wins, wins + losses, 0.5) <= FEW_SHOT_LEVEL:
            return Verdict(False, f"it is worse than {champion}: {comparison}")
    return Verdict(True, f"nothing shows it to be worse than {champion}{': ' * bool(parts)}{comparison}")


def _new_class_fault(evidence: Evidence, settings: Gate) -> str | None:
    floor = settings.new_class_recall
    for label, outcomes in evidence.new_classes.items():
        groups, recall = len({each.group for each in outcomes}), accuracy(outcomes)
        chance = _at_most(round(recall * groups), groups, floor)
        if recall < floor and chance <= NEW_CLASS_LEVEL / len(evidence.new_classes):
            return f"its recall on the new class '{label}' is {recall:.1%}, under {floor:.0%}"
    return None


def _part_fault(evidence: Evidence, settings: Gate) -> str | None:
    """One-sided sign tests by group, with Bonferroni's correction."""
    # On the challenger's real answers, so that a new class cannot swallow an old one unnoticed.
    old, new = map(by_label, evidence.validation)
    classes = {f"its recall on '{label}'": (old[label], new[label]) for label in sorted(old)}
    # A few pictures that it takes from each old class show in no one class's recall.
    pooled = (
        {"beside its new classes, its accuracy on the old ones": evidence.validation} if evidence.restricted else {}
    )
    slices = {f"its accuracy on {name}": pair for name, pair in evidence.slices.items()}
    for parts, tolerance in ((classes, settings.recall_tolerance), (pooled, settings.recall_tolerance), (slices, 0)):
        for name, (before, after) in parts.items():
            wins, losses = wins_and_losses(after, before)
            is_significant = _at_most(wins, wins + losses, 0.5) <= LEVEL / len(parts)
            if is_significant and accuracy(before) - accuracy(after) > tolerance:
                return f"{name} fell from {accuracy(before):.1%} to {accuracy(after):.1%}"
    return None


def _at_most(successes: int, trials: int, chance: float) -> float:
    from scipy.special import bdtr  # too slow to import for a run with nothing to do

    return float(bdtr(successes, trials, chance))


def by_label(outcomes: Outcomes) -> dict[str, list[Outcome]]:
    parts = defaultdict(list)
    for outcome in outcomes:
        parts[outcome.label].append(outcome)
    return parts


def _accuracies(pair: Pair) -> str:
    return f"accuracy {accuracy(pair[1]):.0%} against {accuracy(pair[0]):.0%}"
