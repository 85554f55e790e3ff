"""Whether users are better off with a challenger than with the champion: paired by picture, with allowance for noise.

docs/results.md gives the simulated error rates, and tests/evaluation/test_gate.py the simulations.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from vendimia.config.schema import Dataset
from vendimia.evaluation.data_changes import MAX_LOSS, DataChanges
from vendimia.evaluation.metrics import Outcomes, accuracy
from vendimia.evaluation.paired import Means, Pairs, compare
from vendimia.evaluation.verdict import AT_LEAST, AT_MOST, FAILED, Check, Verdict

# A loss within this many standard errors, or within TIE, is a tie. An equal challenger then passes six times in seven.
NOISE, TIE = 1.1, 0.01
SLIDE = 1.5  # standard errors of a share itself: what ties may lose in all since the best champion
CLEAR = 3  # times that margin: no longer a near miss
LEVEL = 0.05  # the chance that noise fails any of the classes and other parts
NEW_CLASS_LEVEL = 0.25  # the same for new classes, which have few pictures to show anything with

RIGHT, RIGHT_AND_OK, WRONG_AND_OK = "right answers", "right answers that are ok", "wrong answers that are ok"


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Every answer is for a picture whose group the model did not train on. The champion's comes first."""

    usual: Pairs  # pictures that stand for what users send
    parts: Mapping[str, Pairs] = field(default_factory=dict)  # classes, saved sets and so on, by a title
    new_classes: Mapping[str, Outcomes] = field(default_factory=dict)  # the challenger's answers for each
    deficits: Mapping[str, float] = field(default_factory=dict)  # the champion's; see `Verdict`
    data: DataChanges | None = None
    champion: str = "the champion"


def _margin(shares: Means) -> float:
    """The largest loss that is a tie: one that noise explains, or that is less than the share itself is known to.

    Without the latter, a champion whose figure was lucky would outlast many nights of equally good models, as
    they are all judged on much the same pictures.
    """
    return max(TIE, NOISE * shares.error, shares.spread)


def _shares(pairs: Pairs) -> dict[str, Means]:
    """For each measure, the share of the pictures for which it holds under the champion and under the challenger."""
    return {
        RIGHT: compare(pairs),
        RIGHT_AND_OK: compare(pairs, lambda each: each.is_right and not each.unsure),
        WRONG_AND_OK: compare(pairs, lambda each: not each.is_right and not each.unsure),
    }


def decide(evidence: Evidence, settings: Dataset) -> Verdict:
    """Promote the challenger unless a check fails. A tie is the challenger's, as it learnt from today's data."""
    shares = _shares(evidence.usual) if evidence.usual else {}
    overall = _overall_checks(shares, evidence.deficits, settings.unsure.max_error)
    of_data = evidence.data.checks if evidence.data else []
    of_parts = [*_worst_part(evidence.parts, settings), *_worst_new_class(evidence.new_classes, settings)]
    contradictions, losses, clear_losses = (
        [check for check in checks if check.result == FAILED] for checks in (of_data, overall + of_parts, of_parts)
    )
    gains = {measure: shares[measure] for measure in (RIGHT, RIGHT_AND_OK) if shares}
    is_far_behind = any(-each.gain > CLEAR * _margin(each) for each in gains.values())

    if contradictions:
        reason = f"today's data contradicts that of {evidence.champion} ({'; '.join(map(str, contradictions))})"
    elif losses:
        reason = f"it is worse than {evidence.champion} ({'; '.join(map(str, losses))})"
    else:
        is_better = any(each.is_ahead(2) for each in gains.values())
        figures = "; ".join(map(str, overall[:2] or of_parts)) or "no labelled picture tells them apart"
        reason = f"it is {'better' if is_better else 'no worse'} than {evidence.champion} ({figures})"
    promote = not contradictions and not losses
    deficits = {measure: evidence.deficits.get(measure, 0) - each.gain for measure, each in gains.items()}
    return Verdict(
        promote,
        reason,
        checks=[*of_data, *overall, *of_parts],
        changes=f"Since {evidence.champion}: {evidence.data.sentence}." if evidence.data else "",
        is_suspect=bool(contradictions),
        needs_person=bool(contradictions or clear_losses) or is_far_behind,
        # A person who promotes a model that was held back accepts its losses.
        deficits={measure: round(value, 6) for measure, value in deficits.items() if promote and value > 0},
        unsettled=evidence.data.unsettled if evidence.data else [],
        settled=evidence.data.settled if evidence.data else None,
    )


def _overall_checks(shares: Mapping[str, Means], deficits: Mapping[str, float], max_error: float) -> list[Check]:
    """A tie may lose its margin, but no more than the earlier ones have left, so that many cannot add up to a slide."""
    checks = []
    for measure, each in shares.items():
        if measure == WRONG_AND_OK:  # a model that answers more pictures may be wrong more often, up to `max_error`
            allowed = max(each.first, max_error * (each.second + shares[RIGHT_AND_OK].second))
            checks.append(Check.of(measure, each.second, AT_MOST, allowed + _margin(each), each.first))
        else:
            left = max(_margin(each), SLIDE * each.spread) - deficits.get(measure, 0)
            limit = each.first - max(0, min(_margin(each), left))
            checks.append(Check.of(measure, each.second, AT_LEAST, limit, each.first))
    return checks


def _worst_part(parts: Mapping[str, Pairs], settings: Dataset) -> list[Check]:
    """The check of the part that comes nearest to a clear loss, with Bonferroni's correction for their number."""
    checks = []
    for title, pairs in parts.items():
        sigmas, shares = NormalDist().inv_cdf(1 - LEVEL / len(parts)), _shares(pairs)
        for measure, tolerance in ((RIGHT, settings.gate.recall_tolerance), (RIGHT_AND_OK, MAX_LOSS)):
            each = shares[measure]
            limit = each.first - max(tolerance, sigmas * each.error)
            checks.append(Check.of(f"{measure} for {title}", each.second, AT_LEAST, limit, each.first))
    return sorted(checks, key=lambda check: (check.result != FAILED, check.limit == 0, check.room))[:1]


def _worst_new_class(classes: Mapping[str, Outcomes], settings: Dataset) -> list[Check]:
    """The limit is the least recall that a model with `gate.new_class_recall` would show, but for bad luck."""
    from scipy.special import bdtr  # too slow to import for a run with nothing to do

    checks, wanted = [], settings.gate.new_class_recall
    for label, outcomes in classes.items():
        groups = len({each.group for each in outcomes})
        unlucky = bdtr(np.arange(groups + 1), groups, wanted) <= NEW_CLASS_LEVEL / len(classes)
        title = f"{RIGHT} for the new class '{label}'"
        checks.append(Check.of(title, accuracy(outcomes), AT_LEAST, min(wanted, unlucky.sum() / groups)))
    return sorted(checks, key=lambda check: check.room)[:1]


def by_class(pairs: Pairs) -> dict[str, Pairs]:
    """The pairs of each class, under its title as a part."""
    parts = defaultdict(list)
    for pair in pairs:
        parts[f"'{pair[1].label}'"].append(pair)
    return dict(sorted(parts.items()))
