"""What the report shows of a few-shot data set's heap."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from vendimia.data.records import HEAP, OK, TRAIN, SourceFile
from vendimia.data.shards import Pictures
from vendimia.evaluation.metrics import Outcome
from vendimia.models.bundle import Bundle
from vendimia.models.head import Head
from vendimia.report.gallery import Card, inline

PER_CLASS, PICTURED_CLASSES, UNSURE = 6, 40, 24


@dataclass(frozen=True)
class Filed:
    """The unlabelled pictures that the model would file in one folder."""

    share: float
    cards: list[Card]


@dataclass(frozen=True, kw_only=True)
class Heap:
    labels: Counter[str]  # how many each class has
    unlabelled: int
    sampled: int  # how many of those the shares are from
    filed: dict[str, Filed]
    unsure: Filed
    trust: float | None  # the weight of the names, if they were read


def heap_of(manifest: Sequence[SourceFile], outcomes: Sequence[Outcome], bundle: Bundle, pictures: Pictures) -> Heap:
    """`outcomes` are marked unsure by the bundle's thresholds."""
    files, guessed = {row.hash: row for row in manifest if row.split == HEAP}, [e for e in outcomes if e.split == HEAP]
    by_class, head = defaultdict(list), Head.read(bundle.tensors)
    for each in guessed:
        by_class["" if each.unsure else each.predicted].append(each)

    def filed(label: str, count: int) -> Filed:
        cards = [Card([inline(pictures[e.hash], 128)], files[e.hash], e) for e in by_class[label][:count]]
        return Filed(len(by_class[label]) / max(1, len(guessed)), cards)

    largest = sorted(bundle.card.classes, key=lambda label: -len(by_class[label]))[:PICTURED_CLASSES]
    return Heap(
        labels=Counter(row.label for row in manifest if (row.status, row.split) == (OK, TRAIN)),
        unlabelled=len(files),
        sampled=len(guessed),
        filed={label: filed(label, PER_CLASS * (label in largest)) for label in bundle.card.classes},
        unsure=filed("", UNSURE),
        trust=float(head.names.weight * (1 - (head.partner or 0))) if head.names and head.names.vectors.any() else None,
    )
