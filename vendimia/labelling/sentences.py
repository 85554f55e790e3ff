"""How well the labelling is going, for the terminal and the page alike."""

from vendimia.labelling.guesses import RECENT, Guesses


def accuracy_of(guesses: Guesses) -> str:
    if not (found := guesses.estimate()):
        return "The accuracy on unlabelled pictures is unknown until some of those drawn at random have a label."
    return (
        f"It names {found.right:,} of {found.count:,} pictures drawn at random correctly "
        f"(95% interval: {found.low:.0%} to {found.high:.0%})."
    )


def advice_of(change: float | None) -> str:
    if change is None:
        return f"It takes {2 * RECENT} new labels from the queue to tell whether more still help."
    return f"The queue's last {RECENT} labels changed {change:.1%} of the guesses."
