"""Choose the winner, on validation alone."""

from collections.abc import Mapping, Sequence

from vendimia.evaluation.metrics import Outcome, columns, lead, macro_f1

# Validation cannot tell two candidates apart within one standard error, but never beyond this gap.
MAX_TIE = 0.003


def choose_winner(validation: Mapping[str, Sequence[Outcome]], gflops: Mapping[str, float]) -> str:
    """The best macro-F1; among those that tie with it, the cheapest to serve."""
    score = {name: macro_f1(*columns(outcomes)) for name, outcomes in validation.items()}
    best = max(sorted(score), key=score.__getitem__)

    def ties(name: str) -> bool:
        gap, error = lead(validation[best], validation[name])
        return gap <= min(error, MAX_TIE)

    return min(filter(ties, score), key=lambda name: (gflops[name], -score[name], name))
