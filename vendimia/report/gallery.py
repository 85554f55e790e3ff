"""The pictures that the report shows."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from PIL import Image

from vendimia.data.links import Link
from vendimia.data.records import HEAP, OK, SAVED, SPLITS, TEST, TRAIN, VAL, SourceFile
from vendimia.data.shards import Pictures
from vendimia.data.split import LEAK
from vendimia.evaluation.metrics import Outcome
from vendimia.features.augment import augmentation
from vendimia.images.preprocess import pad
from vendimia.models.bundle import Bundle
from vendimia.report.heat import HeatMaps

GROUPS, GROUP_PICTURES = 8, 6
SAMPLES, MISTAKES, PAIRS, SUSPECTS, AUGMENTED = 9, 8, 24, 100, 4


@dataclass(frozen=True)
class Card:
    images: list[str]
    file: SourceFile
    outcome: Outcome | None = None


@dataclass(frozen=True)
class GroupCard:
    images: list[str]
    files: list[SourceFile]
    evidence: list[str]  # a few of its links


def inline(image: Image.Image, side: int = 176) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pad(image, side)).save(buffer, "JPEG", quality=72)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def suspects(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """The pictures whose out-of-fold guess most strongly contradicts their label."""
    doubted = (outcome for outcome in outcomes if outcome.audit_label != outcome.label)
    return sorted(doubted, key=lambda outcome: -outcome.suspicion)[:SUSPECTS]


class Gallery:
    def __init__(
        self,
        pictures: Pictures,
        manifest: Sequence[SourceFile],
        outcomes: Sequence[Outcome],
        bundle: Bundle,
        heat: HeatMaps,
    ) -> None:
        self._pictures, self._manifest, self._bundle, self._heat = pictures, manifest, bundle, heat
        self._outcomes = [outcome for outcome in outcomes if outcome.split in SPLITS]
        used = (row for row in manifest if row.status == OK or row.split == HEAP)
        self._used = {row.hash: row for row in used if row.labelled_by != SAVED}

    def _card(self, outcome: Outcome, side: int = 176) -> Card:
        return Card([inline(self._pictures[outcome.hash], side)], self._used[outcome.hash], outcome)

    def samples(self) -> list[Card]:
        """Test pictures, the classes taking turns."""
        by_class = defaultdict(list)
        for outcome in self._outcomes:
            if outcome.split == TEST:
                by_class[outcome.label].append(outcome)
        in_turns = list(filter(None, chain.from_iterable(zip_longest(*by_class.values()))))
        return [self._card(outcome) for outcome in in_turns[:SAMPLES]]

    def mistakes(self) -> list[Card]:
        wrong = [each for each in self._outcomes if each.split in (VAL, TEST) and each.label != each.predicted]
        cards = []
        worst = {each.group: each for each in sorted(wrong, key=lambda each: each.confidence)}  # one for each group
        for outcome in sorted(worst.values(), key=lambda each: -each.confidence)[:MISTAKES]:
            heat = self._heat.of(outcome, self._bundle.card.backbone.pixels(self._pictures[outcome.hash]))
            cards.append(Card([inline(self._pictures[outcome.hash]), inline(heat)], self._used[outcome.hash], outcome))
        return cards

    def suspects(self) -> list[Card]:
        return [self._card(outcome, 128) for outcome in suspects(self._outcomes)]

    def groups(self, links: Sequence[Link]) -> dict[str, tuple[int, list[GroupCard]]]:
        """For each kind of evidence, how many groups it helped to make, and some of them, the largest first."""
        members = defaultdict(list)
        for row in self._used.values():
            members[row.group].append(row)
        by_kind: dict[str, dict[str, list[Link]]] = defaultdict(lambda: defaultdict(list))
        for link in links:
            first, second = self._used.get(link.first), self._used.get(link.second)
            if first and second and first.group == second.group:
                by_kind[link.kind][first.group].append(link)

        def card(group: str, inside: list[Link]) -> GroupCard:
            linked = dict.fromkeys(key for link in inside for key in (link.first, link.second))
            images = [inline(self._pictures[key], 96) for key in list(linked)[:GROUP_PICTURES]]
            return GroupCard(images, members[group], [link.detail for link in inside[:3]])

        shown = {}
        for kind, groups in sorted(by_kind.items()):
            largest, *others = sorted(groups, key=lambda group: -len(members[group]))
            chosen = [largest, *others[:: max(1, len(others) // (GROUPS - 1))]][:GROUPS]
            shown[kind] = len(groups), [card(group, groups[group]) for group in chosen]
        return shown

    def leaks(self) -> list[Card]:
        hashes = {row.file: row.hash for row in self._manifest}
        rows = [row for row in self._manifest if row.status.startswith(LEAK)]
        rows.sort(key=lambda row: hashes[row.twin] == row.hash)  # near-copies are the ones worth a look
        return [Card([inline(self._pictures[key], 128) for key in (r.hash, hashes[r.twin])], r) for r in rows[:PAIRS]]

    def augmented(self) -> list[Card]:
        """One picture from each of the most repeated classes, then four augmentations of it."""
        training = sorted((row for row in self._used.values() if row.split == TRAIN), key=lambda row: row.repeats)
        rows = sorted({row.label: row for row in training}.values(), key=lambda row: -row.repeats)[:AUGMENTED]
        spec, cards = self._bundle.card.backbone, []
        for row in rows:
            views = [spec.pixels(self._pictures[row.hash], augmentation(row.hash, n) if n else None) for n in range(5)]
            cards.append(Card([inline(Image.fromarray(view), 128) for view in views], row))
        return cards
