"""Guess labels from cached features and from every label so far, without a run.

The prior is the classes' names if the champion is few-shot, and otherwise the champion's own answer.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vendimia.data import feedback
from vendimia.data.feedback import Batch
from vendimia.data.records import DRAWN, NONE, PERSON
from vendimia.evaluation.metrics import Outcome
from vendimia.features.extraction import Features
from vendimia.labelling.guesses import Guesses, Labelled
from vendimia.labelling.pool import FILED, IN_SOURCE, Entry, Pool
from vendimia.models.bundle import short_hashes
from vendimia.models.head import embedding
from vendimia.models.model import Cascade, Network, load_model
from vendimia.models.task import Task
from vendimia.tables import read_rows
from vendimia.training.regression import MeanKernel, Points, Regression, in_turns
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
        self._model = load_model(self.bundle)
        networks = (self._model.broad if isinstance(self._model, Cascade) else self._model).networks
        self._networks = networks if self.bundle.is_few_shot else networks[:1]  # a heap's features are all cached
        self._kernel = MeanKernel([each.head.kernel for each in self._networks])
        self._today = renames.since(workspace, pool.name, self.version, pool.classes)
        self._embedded: dict[str, NDArray] = {}  # the networks' embeddings and then the prior, side by side

    def guesses(self, stored: Sequence[Batch], skipped: Set[str]) -> Guesses:
        known, given = self.pool.labels(stored), feedback.latest(stored)
        classes = sorted({*self.pool.classes, *self._names, *(each.label for each in known.values())} - {NONE})
        task = replace(self.bundle.task, classes=[*classes, NONE])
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
        fitted, (waiting, draws, total) = self._to_fit(labelled, task), self._in_view(known, skipped, len(given))
        labels = [each.label for each in fitted] + [""] * len(waiting)
        pictures = self._points([each.entry for each in fitted] + waiting, labels, task)
        return Guesses(
            columns=list(task.classes),
            labelled=labelled,
            fitted=fitted,
            fit=Regression(pictures[: len(fitted)], task, self._kernel),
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

    def _to_fit(self, labelled: Sequence[Labelled], task: Task) -> list[Labelled]:
        """The random sample first, then what the queue chose, then each class in turn."""
        usable = [each for each in labelled if not self.pool.is_held_out(each.entry.hash)]
        if not self.bundle.is_few_shot:  # of the source's pictures, its centres are those whose features are cached
            is_centre = np.isin(short_hashes(each.entry.hash for each in usable), self.bundle.centres.hashes)
            usable = [each for each, hit in zip(usable, is_centre, strict=True) if hit or each.batch]
        turns = [usable[row] for row in in_turns(task.codes([each.label for each in usable]), np.ones(len(usable)))]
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

    def _points(self, entries: Sequence[Entry], labels: Sequence[str], task: Task) -> Points:
        """With the prior spread over today's classes. Only these pictures stay in memory for the next call."""
        if new := [entry.hash for entry in entries if entry.hash not in self._embedded]:
            embeddings = [
                embedding(np.array(list(self._features(each, new)), np.float32), len(each.head.kernel.mean))
                for each in self._networks
            ]
            rows = np.hstack([*embeddings, self._prior(new, embeddings[0])], dtype=np.float32)
            self._embedded.update(zip(new, rows, strict=True))
        names = [*self._names, *[NONE] * self.bundle.has_none_column]
        width = sum(len(each.mean) for each in self._kernel.kernels)
        rows = np.array([self._embedded[entry.hash] for entry in entries], np.float32).reshape(-1, width + len(names))
        self._embedded = dict(zip((entry.hash for entry in entries), rows, strict=True))
        prior = rows[:, width:] @ task.targets(task.codes(names))
        groups = np.unique([entry.group for entry in entries], return_inverse=True)[1]
        return Points(rows[:, :width], prior, task.codes(labels), groups, np.ones(len(entries)))

    def _features(self, network: Network, contents: Sequence[str]) -> Iterable[NDArray]:
        features = Features(network.engine, self.pool, self.pool.workspace.cache, "Looking at the pictures")
        return features.of([(content, 0) for content in contents])

    def _prior(self, contents: Sequence[str], embeddings: NDArray) -> NDArray:
        if names := self._networks[0].head.names:
            return np.asarray(names.probabilities(embeddings))
        answers = self._model.score(contents, self._features)
        trust = np.where(answers.fall_short(self.bundle.card.thresholds), UNSURE_PRIOR, 1)
        return np.asarray(answers.probabilities * trust[:, None])
