"""What the report of a few-shot data set shows."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from vendimia.data.manifest import summarise_heap
from vendimia.data.records import HEAP, NO_LABEL, NONE, OK, TRAIN, SourceFile
from vendimia.data.shards import Pictures
from vendimia.data.split import LABELLED_ELSEWHERE
from vendimia.evaluation.calibration import mark_unsure
from vendimia.evaluation.metrics import OUTCOMES, Outcome
from vendimia.files import read_json
from vendimia.layout import Workspace
from vendimia.models.bundle import Bundle
from vendimia.models.head import NAME_WEIGHT, NAMES, PARTNER_WEIGHT
from vendimia.report import page
from vendimia.report.gallery import Card, inline
from vendimia.tables import read_rows

PER_CLASS, PICTURED_CLASSES, UNSURE = 6, 40, 24


@dataclass(frozen=True)
class Filed:
    """The unlabelled pictures that the model would file under one class."""

    share: float
    cards: list[Card]


def render(workspace: Workspace, name: str) -> str:
    paths = workspace.dataset(name)
    metrics, bundle, pictures = read_json(paths.metrics), Bundle.at(paths.model), Pictures.at(paths.shards)
    manifest = read_rows(paths.manifest, SourceFile)
    files = {row.hash: row for row in manifest if row.split == HEAP}
    stored = read_rows(paths.candidate(metrics["winner"]) / OUTCOMES, Outcome)
    guessed = [each for each in mark_unsure(stored, bundle.card.thresholds) if each.split == HEAP]
    by_class = defaultdict(list)
    for each in guessed:
        by_class[NONE if each.unsure else each.predicted].append(each)

    def filed(label: str, count: int) -> Filed:
        cards = [Card([inline(pictures[e.hash], 128)], files[e.hash], e) for e in by_class[label][:count]]
        return Filed(len(by_class[label]) / max(1, len(guessed)), cards)

    largest = sorted(bundle.card.classes, key=lambda label: -len(by_class[label]))[:PICTURED_CLASSES]
    trust: Any = bundle.tensors[NAME_WEIGHT] * (1 - bundle.tensors.get(PARTNER_WEIGHT, 0))
    return page.template("heap.html").render(
        **page.common(workspace, name, metrics, bundle),
        left_out=page.left_out([row for row in manifest if row.status not in (NO_LABEL, LABELLED_ELSEWHERE)]),
        summary=summarise_heap(manifest),
        labels=Counter(row.label for row in manifest if (row.status, row.split) == (OK, TRAIN)),
        unlabelled=len(files),
        sampled=len(guessed),
        filed={label: filed(label, PER_CLASS * (label in largest)) for label in bundle.card.classes},
        unsure=filed(NONE, UNSURE),
        no_class=NONE,
        trust=float(trust) if bundle.tensors[NAMES].any() else None,
    )
