"""Run a registered model on labelled pictures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vendimia.data.records import Example
from vendimia.data.shards import Pictures
from vendimia.evaluation.metrics import Outcome
from vendimia.features.extraction import Features
from vendimia.models.classifier import Classifier


@dataclass(frozen=True)
class Scorer:
    pictures: Pictures
    cache: Path | None  # for frozen backbones' features; None keeps nothing
    title: str

    def outcomes(self, model: Classifier, examples: Sequence[Example], names: Sequence[str]) -> list[Outcome]:
        """The model's answer for each example. `names` has what each of its classes is called now."""
        classes = sorted(set(names))
        merging = np.array([[name == label for label in classes] for name in names], float)
        rows = zip(*model.scores(examples, self._features), strict=True) if examples else ()
        return [
            Outcome(
                hash=each.hash,
                group=each.group,
                split=each.split,
                label=each.label,
                labelled_by=each.labelled_by,
                predicted=classes[(probabilities @ merging).argmax()],
                confidence=float(probabilities.max()),
                screened=bool(np.isinf(support)),
                support=float(support),
                similarity=float(similarity),
                unsure=bool(model.bundle.card.thresholds.doubts(probabilities.max(), support, similarity)),
            )
            for each, (probabilities, support, similarity) in zip(examples, rows, strict=True)
        ]

    def _features(self, model: Classifier, examples: Sequence[Example]) -> Iterator[NDArray]:
        features = Features(model.engine, self.pictures, self.cache or Path(), self.title)
        return features.of([(each.hash, 0) for each in examples], keep=bool(self.cache) and model.bundle.is_frozen)
