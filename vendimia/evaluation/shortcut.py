"""How well the pictures' borders alone give their class away."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import recall_score

from vendimia.data.records import TRAIN, VAL, Example
from vendimia.data.shards import Pictures
from vendimia.images.fingerprint import THUMBNAIL_SIDE

MAX_PICTURES, MAX_CLASSES = 4000, 50  # a forest keeps a count for each class in each node


@dataclass(frozen=True)
class Shortcut:
    accuracy: float  # balanced, on validation
    chance: float
    pictures: int

    @property
    def is_strong(self) -> bool:
        """A fifth of the way from chance to perfect, and beyond luck."""
        luck = 3 * (self.chance * (1 - self.chance) / self.pictures) ** 0.5
        return bool(self.accuracy - self.chance > max(0.2 * (1 - self.chance), luck))


def border_check(examples: Sequence[Example], pictures: Pictures) -> Shortcut:
    """A random forest on the colour of eight spots: the corners, and the middle of each side."""
    edges = (0, THUMBNAIL_SIDE // 2, -1)
    rows, columns = np.array([(r, c) for r in edges for c in edges if (r, c) != (edges[1], edges[1])]).T
    # Class indices, as scikit-learn's class weights cast a label like "308" to a number and then cannot find it.
    largest = Counter(example.label for example in examples if example.split == VAL).most_common()
    indices = {label: index for index, label in enumerate(sorted({example.label for example in examples}))}
    if len(indices) > MAX_CLASSES:
        indices = {label: indices[label] for label, _ in largest[:MAX_CLASSES]}

    def table(split: str) -> tuple[NDArray, list[int]]:
        chosen = [example for example in examples if example.split == split and example.label in indices][:MAX_PICTURES]
        stored = pictures.thumbnails([example.hash for example in chosen])
        thumbnails = np.frombuffer(b"".join(stored), np.uint8)
        spots = thumbnails.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)[:, rows, columns]
        return spots.reshape(len(chosen), -1), [indices[example.label] for example in chosen]

    forest = RandomForestClassifier(60, min_samples_leaf=3, class_weight="balanced", random_state=0).fit(*table(TRAIN))
    spots, labels = table(VAL)
    classes = sorted(set(labels))
    accuracy = recall_score(labels, forest.predict(spots), labels=classes, average="macro")
    return Shortcut(float(accuracy), 1 / len(forest.classes_), len(labels))
