"""Whether a challenger may replace the champion."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from vendimia.config.schema import Gate
from vendimia.evaluation.metrics import macro_f1


@dataclass(frozen=True)
class Verdict:
    promote: bool
    reason: str


@dataclass(frozen=True)
class Answers:
    """A model's classes, and its probability for each on every compared picture."""

    classes: Sequence[str]
    probabilities: Sequence[dict[str, float]]

    def among(self, classes: Collection[str]) -> list[str]:
        return [max(sorted(classes), key=row.__getitem__) for row in self.probabilities]


def decide(labels: Sequence[str], champion: Answers, challenger: Answers, settings: Gate) -> Verdict:
    """`labels` are those of today's validation pictures that neither model trained on."""
    if vanished := sorted(set(champion.classes) - set(challenger.classes)):
        return Verdict(False, f"it does not know {_names(vanished)}; promote it by hand, or set 'rename'")
    totals = Counter(labels)
    guesses = challenger.among(challenger.classes)
    hits = Counter(label for label, guess in zip(labels, guesses, strict=True) if label == guess)
    for label in sorted(set(challenger.classes) - set(champion.classes)):
        if not totals[label]:
            return Verdict(False, f"the new class '{label}' has no validation pictures to prove it on")
        if (recall := hits[label] / totals[label]) < settings.new_class_recall:
            return Verdict(
                False, f"its recall on the new class '{label}' is {recall:.1%}, under {settings.new_class_recall:.0%}"
            )

    # Both answer with the classes that both know: a new class is a rival that the champion never had.
    shared = [index for index, label in enumerate(labels) if label in champion.classes]
    if not shared:
        return Verdict(False, "no validation picture is new to the champion; promote it by hand")
    truth = [labels[index] for index in shared]
    old, new = ([answers[i] for i in shared] for answers in (m.among(champion.classes) for m in (champion, challenger)))
    before, after = macro_f1(truth, old), macro_f1(truth, new)
    comparison = f"macro-F1 {after:.2%} against the champion's {before:.2%} on {len(truth):,} validation pictures"
    if after < before - 1e-12:
        return Verdict(False, f"it is worse: {comparison}")
    old_hits = Counter(label for label, guess in zip(truth, old, strict=True) if label == guess)
    for label in sorted(set(truth)):
        # On the challenger's real answers, so that a new class cannot swallow an old one unnoticed.
        lost = old_hits[label] - hits[label]
        if lost > max(1, settings.recall_tolerance * totals[label]) or (lost > 0 and not hits[label]):
            fall = f"from {old_hits[label] / totals[label]:.1%} to {hits[label] / totals[label]:.1%}"
            return Verdict(False, f"its recall on '{label}' fell {fall}")
    return Verdict(True, comparison)


def _names(labels: Sequence[str]) -> str:
    return ("the class " if len(labels) == 1 else "the classes ") + ", ".join(f"'{label}'" for label in labels)
