"""Choose the winner. Test pictures and saved sets have no say."""

from collections.abc import Mapping, Sequence

import numpy as np

from vendimia.data.records import VAL
from vendimia.evaluation.metrics import Outcomes, accuracy, group_f1, lead, weights_of

# A candidate within TIE of the best macro-F1 wins if it is cheaper, and one within SLICE_TIE if it wins the slice.
TIE, SLICE_TIE = 0.003, 0.01
SLICE = "the pictures that are new in kind"
MIN_SLICE = 5  # groups
OUTLIER = 3  # robust standard deviations, of the log distance to the nearest training picture


def choose_winner(outcomes: Mapping[str, Outcomes], gflops: Mapping[str, float]) -> tuple[str, str]:
    """The winner, and why if its macro-F1 is not the best. Every candidate's outcomes are in the same order."""
    validation = {name: [each for each in rows if each.split == VAL] for name, rows in outcomes.items()}
    score = {name: group_f1(rows) for name, rows in validation.items()}
    best = max(sorted(score), key=score.__getitem__)
    behind = {name: lead(validation[best], validation[name]) for name in score}
    by_cost = sorted(score, key=lambda name: (gflops[name], -score[name], name))
    cheapest = winner = next(name for name in by_cost if behind[name][0] <= min(behind[name][1], TIE))

    novel = new_in_kind(list(outcomes.values()))
    for name in by_cost:
        if behind[name][0] <= SLICE_TIE and _wins(outcomes[name], outcomes[winner], novel):
            winner = name
    if winner != cheapest:
        return winner, f"ties on validation, and is better on {SLICE}"
    return winner, "" if score[winner] == score[best] else "ties on validation, and is cheaper"


def new_in_kind(candidates: Sequence[Outcomes]) -> list[int]:
    """The rows of corrections, and of pictures that are far from all other groups in some candidate's features."""
    rows = {row for row, each in enumerate(candidates[0]) if each.is_correction}
    for outcomes in candidates:
        known = [row for row, each in enumerate(outcomes) if each.may_decide and each.distance is not None]
        if known:
            distances = np.log(np.maximum(np.array([outcomes[row].distance for row in known]), 1e-6))
            middle, high = np.quantile(distances, [0.5, 0.84])
            rows.update(np.array(known)[distances > middle + OUTLIER * (high - middle)].tolist())
    return sorted(rows)


def _wins(ours: Outcomes, theirs: Outcomes, novel: Sequence[int]) -> bool:
    """By a standard error in the probability given to the labels, which few pictures show better than accuracy."""
    pairs = [(ours[row], theirs[row]) for row in novel if ours[row].may_decide and theirs[row].may_decide]
    if len({first.group for first, _ in pairs}) < MIN_SLICE:
        return False
    first, second = zip(*pairs, strict=True)
    groups = np.unique([each.group for each in first], return_inverse=True)[1]
    gaps = np.bincount(groups, weights_of(first) * [a.likelihood - b.likelihood for a, b in pairs])
    return accuracy(first) > accuracy(second) and bool(gaps.sum() > np.sqrt((gaps**2).sum()))
