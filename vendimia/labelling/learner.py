"""Guess labels from cached features and from every label so far, without a run.

The prior is the classes' names if the champion is few-shot, and otherwise the champion's own answer.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vendimia.config.schema import PARTNER
from vendimia.data import feedback
from vendimia.data.feedback import Batch
from vendimia.data.records import DRAWN, NONE, PERSON
from vendimia.evaluation.metrics import Outcome
from vendimia.features.extraction import Features
from vendimia.labelling.guesses import Guesses, Labelled
from vendimia.labelling.pool import FILED, IN_SOURCE, Entry, Pool
from vendimia.models import head
from vendimia.models.bundle import CENTRES, Bundle, short_hashes
from vendimia.models.classifier import Classifier
from vendimia.models.engine import Engine
from vendimia.tables import read_rows
from vendimia.training.few_shot import Embedded, Regression, in_turns
from vendimia.workspace import promotion, renames, store
from vendimia.workspace.labels import Known

# So that a refit takes about a second however large the heap: how many unlabelled pictures are in view, after how
# many labels others take their place, and how many labels are fitted.
WINDOW, TURN_EVERY, MAX_LABELS = 4096, 20, 1200
DRAWS = 512  # the next of the random draw, which are always in view
UNSURE_PRIOR = 0.3  # the champion's probabilities count for this much where it is unsure


class Learner:
    def __init__(self, pool: Pool) -> None:
        self.pool, workspace = pool, pool.workspace
        self.version = pool.registry.champion or pool.registry.find("latest")
        self.bundle = store.bundle(workspace, pool.name, self.version).migrated(workspace.cache)
        partner = self.bundle.member(PARTNER) if self.bundle.is_few_shot else None
        self._bundles = [self.bundle, partner] if partner else [self.bundle]
        self._engines = [Engine(each.card.backbone, each.read) for each in self._bundles]
        self._today = renames.since(workspace, pool.name, self.version, pool.classes)
        self._embedded: dict[str, tuple[NDArray, ...]] = {}  # each network's vector, then the prior

    def guesses(self, stored: Sequence[Batch], skipped: Set[str]) -> Guesses:
        known, given = self.pool.labels(stored), feedback.latest(stored)
        classes = sorted({*self.pool.classes, *self._names, *(each.label for each in known.values())} - {NONE})
        columns = {label: column for column, label in enumerate([*classes, NONE])}
        confirmed = feedback.confirmed(stored)
        labelled = [
            Labelled(
                entry=self.pool.entries[content],
                label=each.label,
                picked=given[content].picked if each.by == PERSON else "",
                batch=given[content].batch if content in given else "",
                is_confirmed=content in confirmed or content in skipped,
            )
            for content, each in sorted(known.items())
        ]
        fitted, (waiting, draws, total) = (
            self._to_fit(labelled, columns),
            self._in_view(known, skipped, len(given)),
        )
        pictures = self._embed([each.entry for each in fitted] + waiting, columns)
        targets = np.array([columns[each.label] for each in fitted], int)
        return Guesses(
            columns=list(columns),
            labelled=labelled,
            fitted=fitted,
            fit=Regression(pictures[: len(fitted)], targets, np.array([each.entry.group for each in fitted])),
            waiting=waiting,
            pictures=pictures[len(fitted) :],
            draws=draws,
            unlabelled=total,
            skipped=len((skipped & self.pool.entries.keys()) - known.keys()),
            unsure=self.pool.unsure,
            withdrawn={content: each.batch for content, each in given.items() if content not in known},
            audit=None if self.bundle.is_few_shot else self._outcomes,
        )

    @cached_property
    def _names(self) -> list[str]:
        """The champion's classes, as they are called today."""
        return list(map(self._today, self.bundle.card.classes))

    @cached_property
    def _outcomes(self) -> dict[str, Outcome]:
        if not self.version.record:
            return {}
        path = promotion.outcomes_of(self.pool.workspace, self.pool.name, self.version)
        return {
            each.hash: replace(each, label=self._today(each.label), predicted=self._today(each.predicted))
            for each in read_rows(path, Outcome)
        }

    def _to_fit(self, labelled: Sequence[Labelled], columns: Mapping[str, int]) -> list[Labelled]:
        """The random sample first, then what the queue chose, then each class in turn."""
        usable = [each for each in labelled if not self.pool.is_held_out(each.entry.hash)]
        if not self.bundle.is_few_shot:  # of the source's pictures, its landmarks are those whose features are cached
            is_landmark = np.isin(short_hashes(each.entry.hash for each in usable), self.bundle.centres.hashes)
            usable = [each for each, hit in zip(usable, is_landmark, strict=True) if hit or each.batch]
        turns = [usable[row] for row in in_turns(np.array([columns[each.label] for each in usable]))]
        return sorted(turns, key=lambda each: (each.picked != DRAWN, not each.picked, not each.batch))[:MAX_LABELS]

    def _in_view(self, known: Mapping[str, Known], skipped: Set[str], labels: int) -> tuple[list[Entry], int, int]:
        """Unlabelled pictures, how many at their front are the next random draws, and how many there are in all.

        The draw is from the source while it has any, and then from the sorted folders.
        """
        every = [self.pool.entries[key] for key in sorted(self.pool.entries.keys() - known, key=self.pool.shuffled)]
        open_ = [entry for entry in every if entry.hash not in skipped]
        origin = IN_SOURCE if any(entry.origin == IN_SOURCE for entry in open_) else FILED
        draws = [entry for entry in open_ if entry.origin == origin][:DRAWS]
        taken = {entry.hash for entry in draws}
        rest = [entry for entry in open_ if entry.hash not in taken]
        start = labels // TURN_EVERY * WINDOW % len(rest) if len(rest) > WINDOW else 0
        return draws + (rest[start:] + rest[:start])[:WINDOW], len(draws), len(every)

    def _embed(self, entries: Sequence[Entry], columns: Mapping[str, int]) -> Embedded:
        if new := [entry.hash for entry in entries if entry.hash not in self._embedded]:
            pairs = zip(self._engines, self._bundles, strict=True)
            embeddings = [self._embeddings(engine, bundle, new) for engine, bundle in pairs]
            vectors = [head.standardised(e, b.tensors) for e, b in zip(embeddings, self._bundles, strict=True)]
            self._embedded.update(zip(new, zip(*vectors, self._prior(new, embeddings[0]), strict=True), strict=True))
        widths = [each.tensors[CENTRES].shape[1] for each in self._bundles] + [len(self._names) + 1]
        *vectors, prior = (
            np.array([self._embedded[entry.hash][part] for entry in entries], np.float32).reshape(-1, width)
            for part, width in enumerate(widths)
        )
        # Rows of the new arrays, so that the old ones are freed.
        self._embedded = dict(zip((entry.hash for entry in entries), zip(*vectors, prior, strict=True), strict=True))
        spread = np.zeros((len(entries), len(columns)), np.float32)
        np.add.at(spread.T, [columns[label] for label in (*self._names, NONE)], prior.T)
        return Embedded(tuple(vectors), spread)

    def _features(self, engine: Engine, contents: Sequence[str]) -> Iterable[NDArray]:
        features = Features(engine, self.pool, self.pool.workspace.cache, "Looking at the pictures")
        return features.of([(content, 0) for content in contents])

    def _embeddings(self, engine: Engine, bundle: Bundle, contents: Sequence[str]) -> NDArray:
        features = np.array(list(self._features(engine, contents)), np.float32)
        return np.asarray(head.embedding(features, bundle.tensors[CENTRES].shape[1]))

    @cached_property
    def _champion(self) -> Classifier:
        return Classifier(self.bundle)

    def _prior(self, contents: Sequence[str], embeddings: NDArray) -> NDArray:
        if self.bundle.is_few_shot:
            return np.asarray(head.name_scores(embeddings, self.bundle.tensors))
        probabilities, *measures = self._champion.scores(
            contents, lambda model, some: self._features(model.engine, some)
        )
        is_unsure = self.bundle.card.thresholds.doubts(probabilities.max(1), *measures)
        return np.pad(probabilities * np.where(is_unsure, UNSURE_PRIOR, 1)[:, None], [(0, 0), (0, 1)])
