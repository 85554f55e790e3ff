"""Gather the gate's evidence: a champion's and a challenger's answers on pictures that are new to both."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from vendimia.config.schema import Dataset
from vendimia.data.records import HEAP, PERSON, SET, SOURCE, TEST, TRAIN, VAL, Example, SourceFile
from vendimia.evaluation.gate import (
    MIN_SLICE,
    SLICE,
    Evidence,
    Outcomes,
    Pair,
    Verdict,
    by_label,
    decide,
    decide_few_shot,
)
from vendimia.evaluation.metrics import Outcome
from vendimia.evaluation.scoring import Scorer
from vendimia.models.bundle import Bundle
from vendimia.models.classifier import Classifier
from vendimia.models.head import NAMES

MIN_FAIR_SHARE = 0.5  # of the validation groups; with fewer that are new to the champion, its recipe is refitted
MAX_NEW_PICTURES = 2000  # of the training pictures that the champion is asked about


Judged = Mapping[tuple[str, str], Outcome]  # the challenger's, by hash and split


def _pair(answers: Iterable[Outcome], judged: Judged) -> Pair:
    old = [each for each in answers if (each.hash, each.split) in judged]
    return old, [judged[each.hash, each.split] for each in old]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One champion against any challenger that was trained on `examples`."""

    champion: Classifier
    deficit: float
    examples: Sequence[Example]
    manifest: Sequence[SourceFile]
    scorer: Scorer
    cache: Path
    dataset: Dataset
    name_today: Callable[[str], str]  # of one of the champion's labels
    refit: Callable[[], Outcomes]  # the outcomes of the champion's recipe, trained on `examples`
    stored: Callable[[], Outcomes]  # the champion's own outcomes

    def verdict(self, challenger: Bundle, outcomes: Outcomes) -> Verdict:
        judged = {(o.hash, o.split): o for o in outcomes if o.may_decide or o.split.startswith(SET)}
        classes, known = set(challenger.card.classes), set(self._names)
        if vanished := sorted((self._still_labelled() if challenger.is_few_shot else known) - classes):
            listed = f"the class{'es' * (len(vanished) > 1)} {', '.join(map(repr, vanished))}"
            return Verdict(False, f"it does not know {listed}; promote it by hand, or set 'rename'")
        if challenger.is_few_shot:
            return self._few_shot_verdict(challenger, judged)
        title, restricted, answers = str(self.champion.version), None, self._answers
        validation = answers
        if self._needs_refit:
            is_same = challenger.card.lineage["settings"] == self.champion.bundle.card.lineage["settings"]
            validation = list(outcomes if is_same else self.refit())
            title = f"the recipe of {title}, refitted on today's split"
        elif classes != known:
            shared = [each for each in self._fair if each.split == VAL]
            restricted = self.scorer.outcomes(
                Classifier(challenger, self.cache), shared, challenger.card.classes, known
            )

        novel = _pair(filter(self._is_new_in_kind, answers), judged)
        slices = {SLICE: novel} if len({each.group for each in novel[0]}) >= MIN_SLICE else {}
        evidence = Evidence(
            validation=_pair((each for each in validation if each.split == VAL), judged),
            restricted=restricted,
            new_classes=by_label([each for each in outcomes if each.may_decide and each.label not in known]),
            slices=slices | self._saved_sets(judged),
            deficit=self.deficit,
            champion=title,
        )
        return decide(evidence, self.dataset.gate)

    @cached_property
    def _name_now(self) -> dict[str, str]:
        return dict(zip(self.champion.classes, self._names, strict=True))

    def _still_labelled(self) -> set[str]:
        """The champion's classes whose pictures the source had labelled, and now holds as a heap: a name is missing."""
        names, heap = self._name_now, {e.hash for e in self.examples if e.split == HEAP}
        return {
            names[e.label] for e in self.stored() if e.labelled_by == SOURCE and e.label in names and e.hash in heap
        }

    def _few_shot_verdict(self, challenger: Bundle, judged: Judged) -> Verdict:
        """On every labelled picture that the champion either never saw, or once answered with its group left out."""
        names, title = self._name_now, str(self.champion.version)
        guesses = {each.hash: names.get(each.predicted) for each in self.stored() if each.may_decide}
        guesses |= {each.hash: each.predicted for each in self._answers}
        new = [
            each for each in judged.values() if each.may_decide and each.label in self._names and guesses.get(each.hash)
        ]
        if not new and not (self.champion.bundle.is_few_shot and challenger.tensors[NAMES].any()):
            return Verdict(False, f"no labelled picture shows that it is as good as {title}")
        old = [replace(each, predicted=str(guesses[each.hash])) for each in new]
        return decide_few_shot((old, new), self._saved_sets(judged), title)

    def _saved_sets(self, judged: Judged) -> dict[str, Pair]:
        return {
            f"the saved set '{split.removeprefix(SET)}'": _pair((e for e in self._answers if e.split == split), judged)
            for split in sorted({each.split for each in self._answers if each.split.startswith(SET)})
        }

    def _is_new_in_kind(self, answer: Outcome) -> bool:
        is_unfamiliar = (answer.similarity or 0) < self.champion.bundle.card.thresholds.similarity
        return answer.split in (TRAIN, VAL) and (answer.is_correction or is_unfamiliar)

    @cached_property
    def _names(self) -> list[str]:
        return list(map(self.name_today, self.champion.classes))

    @cached_property
    def _fair(self) -> list[Example]:
        """Of the champion's classes, in groups that it never trained on. The manifest has the files left out too."""
        rows = [row for row in self.manifest if row.hash and row.group]
        trained = self.champion.bundle.trained_on(row.hash for row in rows)
        groups = {row.group for row, hit in zip(rows, trained, strict=True) if hit}
        seen, known = {row.hash for row in rows if row.group in groups}, set(self._names)
        return [each for each in self.examples if each.hash not in seen and each.label in known and each.split != TEST]

    @cached_property
    def _needs_refit(self) -> bool:
        known = set(self._names)
        every = {each.group for each in self.examples if each.split == VAL and each.label in known}
        return len({each.group for each in self._fair if each.split == VAL}) < max(1, MIN_FAIR_SHARE * len(every))

    @cached_property
    def _answers(self) -> list[Outcome]:
        new = sorted((each for each in self._fair if each.split == TRAIN), key=lambda each: each.labelled_by != PERSON)
        held_out = [each for each in self._fair if each.split != TRAIN]
        return self.scorer.outcomes(self.champion, held_out + new[:MAX_NEW_PICTURES], self._names)
