"""What one fit says: the queue, each class's pictures, the estimate of accuracy, and whether labels still help."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vendimia.data.records import CHOSEN, DRAWN, NONE, SUSPECTED, TEST
from vendimia.evaluation.calibration import calibrate
from vendimia.evaluation.metrics import Outcome, exact_interval
from vendimia.labelling import picking
from vendimia.labelling.pool import Entry
from vendimia.training.regression import Points, Regression

AT_RANDOM, DOUBTED_LABEL = "drawn at random, to estimate the accuracy", "may be wrongly labelled as"
SURE = 0.8  # from this confidence, a picture is queued for being typical and not for being doubtful
# A label is suspect if the fit without it is this sure of another, or the champion's audit leads by this margin.
SUSPECT_CONFIDENCE, SUSPECT_MARGIN = 0.97, 0.5
# Labels have stopped helping when the queue's last RECENT changed under this share of the guesses.
RECENT, SETTLED = 20, 0.01


@dataclass(frozen=True, kw_only=True)
class Labelled:
    entry: Entry
    label: str
    picked: str
    batch: str  # the last that named it; empty if none did
    is_confirmed: bool  # a person has looked at it again as a suspect, or skipped it


@dataclass(frozen=True, kw_only=True)
class Offer:
    entry: Entry
    guess: str  # empty while nothing speaks for any class
    confidence: float
    reason: str = ""
    picked: str = ""
    second: str = ""  # the next best guess, or a suspect's present label
    batch: str = ""  # the last that named it
    row: int | None = None  # among the fitted and then the waiting pictures


@dataclass(frozen=True)
class Estimate:
    right: int
    count: int
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Guesses:
    columns: list[str]  # the classes, then NONE
    labelled: Sequence[Labelled]
    fitted: Sequence[Labelled]  # those in `fit`
    fit: Regression
    waiting: Sequence[Entry]  # the unlabelled pictures in view
    pictures: Points  # of those
    draws: int  # how many of them, at the front, are the next of the random draw
    unlabelled: int  # in all
    skipped: int  # of those
    unsure: Collection[str]  # the hashes of those that a sort left unsure
    withdrawn: Mapping[str, str] = field(default_factory=dict)  # the last batch of each one that has been in one
    audit: Mapping[str, Outcome] | None = None  # the champion's outcomes, unless it is few-shot

    def queue(self, count: int) -> list[Offer]:
        """One picture of each group."""
        used: set[str] = set()

        def new(offers: Iterable[Offer]) -> Iterator[Offer]:
            return (offer for offer in offers if offer.entry.group not in used)

        drawn = (self._offer(row, DRAWN, AT_RANDOM) for row in range(self.draws))
        start, offers = sum(bool(each.batch) for each in self.labelled), []
        for offer in itertools.islice(
            picking.mixed(new(self._chosen()), new(drawn), new(self._suspected()), start), count
        ):
            used.add(offer.entry.group)
            offers.append(offer)
        return offers

    def of_class(self, label: str, count: int) -> list[Offer]:
        """The surest first, so that a screenful seldom has an exception."""
        rows = (row for row in np.argsort(-self._margins, kind="stable").tolist() if self._guesses[row] == label)
        return [self._offer(row) for row in itertools.islice(rows, count)]

    def nearest(self, offers: Sequence[Offer], count: int) -> list[list[Labelled]]:
        """For each offer, the labelled pictures that are most like it."""

        def of(row: int | None) -> list[Labelled]:
            if row is None:
                return []
            within = row - len(self.fitted)
            picture = self.pictures[within : within + 1] if within >= 0 else self.fit.points[row : row + 1]
            order = np.argsort(-self.fit.kernel.basis(np.asarray(picture.embeddings))[0])[: count + 1].tolist()
            return [self.fitted[other] for other in order if other != row][:count]

        return [of(offer.row) for offer in offers]

    def guessed(self) -> dict[str, int]:
        """How many unlabelled pictures each class seems to have, scaled up from those in view."""
        scale = self.unlabelled / max(1, len(self.waiting)) if self.unlabelled > 2 * len(self.waiting) else 1
        return {label: round(count * scale) for label, count in Counter(self._guesses).items()}

    def estimate(self) -> Estimate | None:
        """From the pictures drawn at random, each guessed without its group's labels."""
        seen, guesses = self.audit or {}, self.fit.task.decide(self._left_out)
        guessed = {
            e.entry.hash: self.columns[g] for e, g in zip(self.fitted, guesses, strict=True) if e.entry.hash not in seen
        }
        # A champion that is the prior has seen some, but its run also answered without them.
        guessed |= {
            content: o.predicted
            for content, o in seen.items()
            if (o.may_decide and o.representative) or o.split == TEST
        }
        right = [
            guessed[e.entry.hash] == e.label for e in self.labelled if e.picked == DRAWN and e.entry.hash in guessed
        ]
        return Estimate(sum(right), len(right), *exact_interval(sum(right), len(right))) if right else None

    @cached_property
    def change(self) -> float | None:
        """The share of the guesses that the queue's last RECENT labels changed (Bloodgood and Vijay-Shanker, 2009)."""
        learnt = self.audit or {}  # leaving these out would change nothing, as the prior has them
        asked = sorted((e.batch, row) for row, e in enumerate(self.fitted) if e.picked and e.entry.hash not in learnt)
        if len(asked) < 2 * RECENT or not self.waiting:
            return None
        rows = np.setdiff1d(np.arange(len(self.fitted)), [row for _, row in asked[-RECENT:]])
        before = Regression(self.fit.points[rows], self.fit.task, self.fit.kernel).scores(self.pictures)
        return float(np.mean(self.fit.task.decide(before) != self.fit.task.decide(self._scores)))

    @cached_property
    def _scores(self) -> NDArray:
        return self.fit.scores(self.pictures)

    @cached_property
    def _left_out(self) -> NDArray:
        return self.fit.left_out()

    @cached_property
    def _temperature(self) -> float:
        fit, rarity = self.fit, np.zeros(len(self.columns))
        return calibrate(fit.task, self._left_out, fit.points.codes, 1.0 * fit.has_peers, rarity).temperature

    @cached_property
    def _margins(self) -> NDArray:
        return picking.margins(self._scores)

    @cached_property
    def _guesses(self) -> list[str]:
        best = zip(self.fit.task.decide(self._scores).tolist(), self._margins.tolist(), strict=True)
        return [self.columns[column] if margin > 1e-6 else "" for column, margin in best]

    def _confidence(self, scores: NDArray) -> NDArray:
        return np.asarray(self.fit.task.confidence(self.fit.task.probabilities(scores / self._temperature)))

    def _offer(self, row: int, picked: str = "", reason: str = "") -> Offer:
        entry, guess, scores = self.waiting[row], self._guesses[row], self._scores[row : row + 1]
        second, confidence = self.columns[np.argsort(-scores[0])[1]], float(self._confidence(scores)[0])
        if picked == CHOSEN:
            reason = "typical of pictures that have no label yet"
            if guess and confidence < SURE:
                other = second if guess == NONE else guess
                reason = f"may be {other} or no class" if NONE in (guess, second) else f"may be {guess} or {second}"
            reason = f"unsure when it was sorted or served; {reason}" if entry.hash in self.unsure else reason
        return Offer(
            entry=entry,
            guess=guess,
            confidence=confidence,
            reason=reason,
            picked=picked,
            second=second if guess else "",
            batch=self.withdrawn.get(entry.hash, ""),
            row=len(self.fitted) + row,
        )

    def _chosen(self) -> Iterator[Offer]:
        """Groups that have no label come first."""
        answered = {each.entry.group for each in self.labelled}
        is_new = np.array([entry.group not in answered for entry in self.waiting], bool)
        for rows in (np.flatnonzero(is_new), np.flatnonzero(~is_new)):
            for row in picking.by_worth(self.pictures[rows], self._scores[rows], self.fit):
                yield self._offer(int(rows[row]), CHOSEN)

    def _suspected(self) -> Iterator[Offer]:
        """The strongest doubts first."""
        rows = {each.entry.hash: row for row, each in enumerate(self.fitted)}
        if self.audit is None:
            columns, confidence = self.fit.task.decide(self._left_out), self._confidence(self._left_out)
            doubts = [(float(p), self.columns[c], e) for p, c, e in zip(confidence, columns, self.fitted, strict=True)]
            doubts = [doubt for doubt in doubts if doubt[0] >= SUSPECT_CONFIDENCE]
        else:
            audited = ((self.audit.get(each.entry.hash), each) for each in self.labelled)
            doubts = [
                (min(1.0, (1 + outcome.suspicion) / 2), outcome.audit_label, each)
                for outcome, each in audited
                if outcome and outcome.label == each.label and outcome.suspicion >= SUSPECT_MARGIN
            ]
        for confidence_, guess, each in sorted(doubts, key=lambda doubt: -doubt[0]):
            if guess != each.label and not each.is_confirmed:
                yield Offer(
                    entry=each.entry,
                    guess=guess,
                    confidence=confidence_,
                    reason=f"{DOUBTED_LABEL} {each.label}",
                    picked=SUSPECTED,
                    second=each.label,
                    batch=each.batch,
                    row=rows.get(each.entry.hash),
                )
