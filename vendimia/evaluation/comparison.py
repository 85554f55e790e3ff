"""Gather the gate's evidence: a champion's and a challenger's answers for pictures that neither trained on.

A model has stored its answers for its validation pictures and, if its head allows, for its training pictures with
each group left out. So the champion is run only on the pictures that it has not met.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from vendimia.config.schema import Dataset
from vendimia.data.records import HEAP, NONE, PERSON, SET, SOURCE, TEST, TRAIN, VAL, Example, SourceFile
from vendimia.evaluation import data_changes
from vendimia.evaluation.calibration import is_unfamiliar, mark_unsure, thresholds_for
from vendimia.evaluation.gate import Evidence, by_class, decide
from vendimia.evaluation.metrics import Outcome, Outcomes
from vendimia.evaluation.paired import Pairs
from vendimia.evaluation.scoring import Scorer
from vendimia.evaluation.verdict import Verdict
from vendimia.models.bundle import Bundle, Thresholds
from vendimia.models.classifier import Classifier
from vendimia.models.head import NAMES

MIN_FAIR_SHARE = 0.5  # of the validation groups; if the champion can answer for fewer, its recipe is refitted
MAX_NEW_PICTURES = 2000  # of the training pictures that the champion is asked about


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One champion against any challenger that was trained on `examples`."""

    champion: Classifier
    gate: Mapping[str, Any]  # the verdict on the champion
    stored: Outcomes  # its own outcomes
    its_manifest: Sequence[SourceFile]
    name_today: Callable[[str], str]  # of one of its labels
    refit: Callable[[], Outcomes]  # the outcomes of its recipe, trained on `examples`
    examples: Sequence[Example]
    manifest: Sequence[SourceFile]
    scorer: Scorer
    dataset: Dataset
    accept_shrink: bool

    def verdict(self, challenger: Bundle, outcomes: Outcomes) -> Verdict:
        title, known = str(self.champion.version), set(self._names)
        outcomes = mark_unsure(outcomes, self._thresholds(challenger, outcomes))
        data, answers = self._data_changes(challenger), self._answers
        if not challenger.is_few_shot and self._needs_refit:
            is_same = challenger.card.lineage["settings"] == self.champion.bundle.card.lineage["settings"]
            refitted = outcomes if is_same else self.refit()
            marked = mark_unsure(refitted, thresholds_for(refitted, self.dataset.unsure))
            answers = answers | {(each.hash, each.split): each for each in marked if each.may_decide}
            title = f"the recipe of {title}, refitted on today's split"

        judged = [each for each in outcomes if each.may_decide or each.split.startswith(SET)]
        pairs = [
            (replace(old, label=new.label), new)
            for new in judged
            if new.hash not in data.disputed and (old := answers.get((new.hash, new.split)))
        ]
        has_names = challenger.is_few_shot and self.champion.bundle.is_few_shot and challenger.tensors[NAMES].any()
        if not pairs and not has_names and all(check.room >= 0 for check in data.checks):
            return Verdict(False, f"no labelled picture shows that it is as good as {title}", needs_person=True)
        new_classes = defaultdict(list)
        for each in judged if not challenger.is_few_shot else ():  # there, a class starts from one label or none
            if each.may_decide and each.label not in known:
                new_classes[each.label].append(each)
        usual, parts = self._divided(pairs, known)
        evidence = Evidence(
            usual=usual,
            parts=parts,
            new_classes=new_classes,
            deficits=self.gate.get("deficits", {}),
            data=data,
            champion=title,
        )
        return decide(evidence, self.dataset)

    def _divided(self, pairs: Pairs, known: set[str]) -> tuple[Pairs, dict[str, Pairs]]:
        """The pairs that stand for what users send, and the parts that may not clearly lose.

        The source's new pictures of old classes may be junk, which a challenger would get credit for learning. So
        they count among the usual ones only if they are most of them. Corrections were picked for being hard, and say
        nothing about rates without the others.
        """
        had = {row.hash for row in self.its_manifest}
        fair = [pair for pair in pairs if pair[1].may_decide and pair[0].representative and pair[1].representative]
        old_classes = [pair for pair in fair if pair[1].label in known]
        own = [pair for pair in old_classes if pair[1].hash in had]
        arrived = {new.hash for _, new in old_classes if new.hash not in had and new.labelled_by == SOURCE}
        usual = fair if 2 * len(arrived) > len(fair) else [pair for pair in fair if pair[1].hash not in arrived]
        parts: dict[str, Any] = defaultdict(list, {"the champion's own pictures": own, **by_class(old_classes)})
        for old, new in pairs:
            if new.split.startswith(SET):
                parts[f"the saved set '{new.split.removeprefix(SET)}'"].append((old, new))
            elif new.label in known and (new.is_correction or new.hash in arrived):
                parts["corrections" if new.is_correction else "new pictures"].append((old, new))
        has_rates = not all(new.is_correction for _, new in usual)
        return usual if has_rates else [], {title: part for title, part in parts.items() if part}

    def _data_changes(self, challenger: Bundle) -> data_changes.DataChanges:
        """A few-shot model may drop a class, and any model `none of these`, unless the source labels pictures so."""
        labelled = {row.label for row in self.its_manifest if row.labelled_by == SOURCE}
        optional = set(self.champion.classes if challenger.is_few_shot else [NONE]) - labelled
        needed = (label for label in self.champion.classes if label not in optional)
        guesses = [each for each in self._fresh if each.label in self._names]  # a new class is bound to be unfamiliar
        return data_changes.compare(
            self.its_manifest,
            self.manifest,
            name_today=self.name_today,
            guesses=guesses,
            unfamiliar=self._unfamiliar_shares(guesses),
            unsettled=self.gate.get("unsettled", []),
            vanished=sorted(set(map(self.name_today, needed)) - set(challenger.card.classes)),
            accept_shrink=self.accept_shrink,
        )

    def _unfamiliar_shares(self, guesses: Outcomes) -> dict[str, float]:
        """By class, the share of the source's new pictures that `predict` calls unlike the champion's training ones.

        That is beyond the share among the class's earlier pictures, which is large if the class is small or hard.
        """

        def shares(outcomes: Iterable[Outcome]) -> dict[str, float]:
            doubted = defaultdict(list)
            for each in outcomes:
                doubted[each.label].append(is_unfamiliar(each, self._its_thresholds))
            return {label: fmean(flags) for label, flags in doubted.items()}

        had = {row.hash for row in self.its_manifest}
        earlier = (each for each in self.stored if each.may_decide)
        usual = shares(replace(each, label=self.name_today(each.label)) for each in earlier)
        new = shares(each for each in guesses if each.hash not in had and each.labelled_by == SOURCE)
        return {
            label: (share - before) / (1 - before)
            for label, share in new.items()
            if share > (before := usual.get(label, 0.0))
        }

    def _thresholds(self, model: Bundle, outcomes: Outcomes) -> Thresholds:
        """Under today's `unsure` settings, for both models: a person who asks for more doubt gets it."""
        # Release 0.1.0 stored no support, and a few-shot model of format 2 measured it in another way.
        if model.has_none_column or all(each.support is None for each in outcomes):
            return model.card.thresholds
        return thresholds_for(outcomes, self.dataset.unsure)

    @cached_property
    def _names(self) -> list[str]:
        return list(map(self.name_today, self.champion.classes))

    @cached_property
    def _its_thresholds(self) -> Thresholds:
        return self._thresholds(self.champion.bundle, self.stored)

    @cached_property
    def _learnt_groups(self) -> dict[str, set[str]]:
        """For each of today's examples, the champion's training groups that are now in one group with it.

        The manifest has the files that are left out too.
        """
        rows = [row for row in self.manifest if row.hash and row.group]
        then = {each.hash: each.group for each in self.stored if each.split == TRAIN}
        learnt = defaultdict(set)
        for row, hit in zip(rows, self.champion.bundle.trained_on(row.hash for row in rows), strict=True):
            if hit:
                learnt[row.group].add(then.get(row.hash, row.hash))
        return {row.hash: learnt[row.group] for row in rows}

    @cached_property
    def _remembered(self) -> dict[str, Outcome]:
        """The champion's stored answers that are still fair, by hash: the picture's group has joined no other since."""
        names = dict(zip(self.champion.classes, self._names, strict=True)) | {NONE: NONE}
        return {
            each.hash: replace(each, predicted=names.get(each.predicted, each.predicted))
            for each in mark_unsure(self.stored, self._its_thresholds)
            if each.may_decide and self._learnt_groups.get(each.hash, set()) <= {each.group}
        }

    @cached_property
    def _fresh(self) -> list[Outcome]:
        """The champion's answers for the other labelled pictures whose groups it never trained on."""
        unmet = [
            each
            for each in self.examples
            if each.split not in (TEST, HEAP) and not self._learnt_groups.get(each.hash)
            if each.split.startswith(SET) or each.hash not in self._remembered
        ]
        training = sorted((each for each in unmet if each.split == TRAIN), key=lambda each: each.labelled_by != PERSON)
        asked = [each for each in unmet if each.split != TRAIN] + training[:MAX_NEW_PICTURES]
        return mark_unsure(self.scorer.outcomes(self.champion, asked, self._names), self._its_thresholds)

    @cached_property
    def _answers(self) -> dict[tuple[str, str], Outcome]:
        """All of the champion's fair answers, by hash and today's split."""
        examples = (each for each in self.examples if each.split in (TRAIN, VAL) and each.hash in self._remembered)
        remembered = {(each.hash, each.split): self._remembered[each.hash] for each in examples}
        answers = remembered | {(each.hash, each.split): each for each in self._fresh}
        if self.champion.bundle.has_none_column:  # its guess was a class even where that column won
            answers |= {key: replace(each, predicted=NONE) for key, each in answers.items() if (each.support or 0) < 0}
        return answers

    @cached_property
    def _needs_refit(self) -> bool:
        validation = [each for each in self.examples if each.split == VAL and each.label in self._names]
        fair = {each.group for each in validation if (each.hash, VAL) in self._answers}
        return len(fair) < MIN_FAIR_SHARE * len({each.group for each in validation})
