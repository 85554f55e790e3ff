"""A model's answers for labelled pictures, as outcomes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vendimia.data.records import Example
from vendimia.data.shards import Pictures
from vendimia.evaluation.metrics import Outcome
from vendimia.features.extraction import Features
from vendimia.models.classifier import Classifier
from vendimia.models.model import Answers, Network
from vendimia.models.task import Task


def outcomes_of(examples: Sequence[Example], task: Task, answers: Answers, **more: NDArray) -> list[Outcome]:
    """One for each example and row of the answers. `more` has further fields, as columns."""
    columns = {
        "predicted": np.array(task.labels(task.decide(answers.probabilities)), object),
        "likelihood": task.likelihood(answers.probabilities, task.codes([each.label for each in examples])),
        "confidence": answers.confidence,
        "screened": np.broadcast_to(answers.screened, len(examples)),
        "support": np.where(np.isnan(answers.support), None, answers.support),
        "similarity": np.where(np.isnan(answers.similarity), None, answers.similarity),
        **more,
    }
    known = ("hash", "group", "split", "label", "labelled_by", "drawn")
    return [
        Outcome(**{key: getattr(example, key) for key in known}, **dict(zip(columns, values, strict=True)))
        for example, *values in zip(examples, *(each.tolist() for each in columns.values()), strict=True)
    ]


@dataclass(frozen=True)
class Scorer:
    """Runs a registered model."""

    pictures: Pictures
    cache: Path | None  # for frozen backbones' features; None keeps nothing
    title: str

    def outcomes(self, classifier: Classifier, examples: Sequence[Example], names: Sequence[str]) -> list[Outcome]:
        """Its answer for each example. `names` has what each of its classes is called now; some may have merged."""
        if not examples:
            return []
        task = replace(classifier.bundle.task, classes=sorted(set(names)))
        answers = classifier.model.score(examples, self._features)
        merged = answers._replace(probabilities=answers.probabilities @ task.targets(task.codes(names)))
        return outcomes_of(examples, task, merged, unsure=answers.fall_short(classifier.bundle.card.thresholds))

    def _features(self, network: Network, examples: Sequence[Example]) -> Iterator[NDArray]:
        features = Features(network.engine, self.pictures, self.cache or Path(), self.title)
        return features.of([(each.hash, 0) for each in examples], keep=bool(self.cache) and network.bundle.is_frozen)
