"""The task: what a picture's labels are, and so the targets, the loss, the decision and the metrics.

Shapes: N pictures, K classes. A picture's *code* is its labels in the task's own compact form.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vendimia.models.head import Array, softmax


@dataclass(frozen=True)
class SingleLabel:
    """Each picture is of exactly one class. Its code is that class's index, or -1 if it has no label."""

    classes: Sequence[str]

    def codes(self, labels: Sequence[str]) -> NDArray:
        """The code of each of these labels, (N,)."""
        indices = {label: index for index, label in enumerate(self.classes)}
        return np.array([indices.get(label, -1) for label in labels], int)

    def targets(self, codes: NDArray) -> NDArray:
        """What a regression should score for each picture and class, (N, K)."""
        return np.asarray(codes[:, None] == np.arange(len(self.classes)))

    def sizes(self, codes: NDArray, weights: NDArray) -> NDArray:
        """The weight of each class's pictures, (K,)."""
        return np.bincount(codes + 1, weights, len(self.classes) + 1)[1:]

    def probabilities(self, logits: Array, xp: Any = np) -> Array:
        """From logits (N, K) of NumPy or PyTorch, which is `xp`."""
        return softmax(logits, xp)

    def loss(self, logits: NDArray, codes: NDArray, weights: NDArray) -> float:
        """The weighted sum of the pictures' cross-entropies."""
        shifted = logits - logits.max(1, keepdims=True)
        return float(weights @ (np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(codes)), codes]))

    def training_loss(self, logits: Array, codes: Array) -> Array:
        """The sum of the pictures' cross-entropies, as a PyTorch tensor."""
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, codes, reduction="sum")

    def decide(self, scores: Array) -> Array:
        """The code of the answer, (N,), from logits or probabilities (N, K)."""
        return scores.argmax(1)

    def confidence(self, probabilities: Array, xp: Any = np) -> Array:
        """The probability that the answer is right, (N,)."""
        return xp.amax(probabilities, 1)

    def likelihood(self, probabilities: NDArray, codes: NDArray) -> NDArray:
        """The probability, or other score (N, K), that was given to each picture's label, (N,)."""
        return np.asarray((probabilities * self.targets(codes)).sum(1))

    def labels(self, codes: NDArray) -> list[str]:
        return [self.classes[code] for code in codes.tolist()]

    @staticmethod
    def metrics(truth: ArrayLike, answers: ArrayLike, weights: NDArray | None = None) -> dict[str, Any]:
        """Accuracy and macro-F1, and the recall, precision and F1 of each class that occurs in `truth`.

        They equal scikit-learn's, which is too slow to import for a small night.
        """
        classes, indices = np.unique(np.concatenate([truth, answers]), return_inverse=True)
        true, guess = np.split(indices, 2)
        weights = np.ones(len(true)) if weights is None else weights
        counts = ((true, weights), (guess, weights), (true, weights * (true == guess)))
        actual, claimed, hits = (np.bincount(index, values, len(classes))[np.unique(true)] for index, values in counts)
        by_class = {
            "recall": hits / actual,
            "precision": hits / claimed.clip(1e-12),
            "f1": 2 * hits / (actual + claimed),
        }
        names = classes[np.unique(true)].tolist()
        return {
            "accuracy": float(hits.sum() / actual.sum()),
            "macro_f1": float(by_class["f1"].mean()),
            **{key: dict(zip(names, values.tolist(), strict=True)) for key, values in by_class.items()},
        }


Task = SingleLabel
