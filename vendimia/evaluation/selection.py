"""Choose the winner. Test pictures and saved sets have no say."""

from collections.abc import Mapping, Sequence

import numpy as np

from vendimia.data.records import VAL
from vendimia.evaluation.metrics import Outcomes, group_f1
from vendimia.evaluation.paired import compare, in_common

# A candidate within TIE of the best macro-F1 wins if it is cheaper, and one within SLICE_TIE if it wins the slice.
TIE, SLICE_TIE = 0.003, 0.01
OUTLIER = 3  # robust standard deviations, of the log distance to the nearest training picture


def choose_winner(outcomes: Mapping[str, Outcomes], gflops: Mapping[str, float]) -> tuple[str, str]:
    """The winner, and why if its macro-F1 is not the best. Every candidate's outcomes are in the same order."""
    if len(outcomes) == 1:
        return next(iter(outcomes)), ""
    score = {name: group_f1([each for each in rows if each.split == VAL]) for name, rows in outcomes.items()}
    best, by_cost = max(score.values()), sorted(score, key=lambda name: (gflops[name], -score[name], name))
    winner = next(name for name in by_cost if score[name] >= best - TIE)
    why = "" if score[winner] == best else "ties on validation, and is cheaper"

    novel = new_in_kind(list(outcomes.values()))
    slices = {name: [rows[row] for row in novel if rows[row].may_decide] for name, rows in outcomes.items()}
    for name in (name for name in by_cost if score[name] >= best - SLICE_TIE):
        if (pairs := in_common(slices[winner], slices[name])) and compare(pairs).is_ahead():
            winner, why = name, "ties on validation, and is better on the pictures that are new in kind"
    return winner, why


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
