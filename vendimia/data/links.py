"""Find the pictures that must share a split: copies, and photos of one subject.

Firm evidence is taken first, and may join any number of pictures. Weaker evidence then joins those groups, the best
of it first, and only up to a size: one false link in a hundred would otherwise chain a whole class together.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from vendimia.data.hints import NAME, Hint, Picture, Source, hints
from vendimia.data.neighbours import close_hashes, sharing_corners
from vendimia.data.records import MIN_PER_CLASS
from vendimia.data.similarity import baseline, chances, whitened
from vendimia.images.fingerprint import look_alike
from vendimia.images.matching import Match, match

NEAR_COPY, EDITED_COPY = "near-copy", "edited copy"

_SEARCHED_PER_BURST = 32
_ROUNDS, _MAX_FAILURES = 8, 3  # the most pairs that a picture proposes, and the most of them that may fail
# Copies differ by 0.01 to 0.1, and other photos or drawings of one thing mostly by more than 0.2.
_FIRM_DIFFERENCE, _MAX_DIFFERENCE, _MANY_POINTS = 0.05, 0.12, 18
_MAX_SPOT, _MAX_SPOT_ACROSS_CLASSES = 0.7, 0.3  # the difference in the worst window
# How many firm groups weaker evidence may join. Photos of one subject may also make up a tenth of their class,
# and always leave it a group for each split.
_MAX_COPIES, _MAX_SHOTS, _MAX_SHARE = 8, 32, 0.1

_CHANCE = 0.04  # a hint is borne out if strangers are this seldom as alike
_MIN_SUPPORT, _SIGNIFICANCE = 0.3, 1e-3  # the share of a source's hints that must be, and the test's level
_TRUSTED_SUPPORT, _TRUSTED_CHANCE = 0.8, 0.25  # a naming convention that holds this often needs less from each pair

Verify = Callable[[list[tuple[Picture, Picture]]], Sequence[Match | None]]


@dataclass(frozen=True)
class Link:
    first: str  # the lower content hash
    second: str
    kind: str  # NEAR_COPY, EDITED_COPY, or the hints' NAME, FRAMES or TIME
    detail: str
    firm: bool  # the same pixels, beyond doubt


def verify_here(pairs: list[tuple[Picture, Picture]]) -> list[Match | None]:
    return [match(a.keypoints, b.keypoints) for a, b in pairs]


def find_links(pictures: Sequence[Picture], embeddings: NDArray | None, verify: Verify = verify_here) -> list[Link]:
    """A spanning forest of the groups, whatever the order of `pictures`, whose hashes must be distinct.

    `embeddings` has shape (N, D); without it, thumbnails stand in. `verify` gives the `match` of each pair. It is
    called a few times, never twice for one pair, and with the lower hash first.
    """
    if len(pictures) < 2:
        return []
    order = sorted(range(len(pictures)), key=lambda index: pictures[index].hash)
    forest = _Forest([pictures[index] for index in order])
    _join_near_copies(forest)
    hinted = hints(forest.pictures, forest.roots().tolist())
    doubtful = _join_firm_copies(forest, hinted, verify)
    forest.count_groups_as_one()
    for _, first, second, detail in sorted(doubtful):
        forest.join(first, second, EDITED_COPY, detail, _MAX_COPIES)
    if hinted:
        forest.count_groups_as_one()
        _join_hinted(forest, hinted, _thumbnails(forest.pictures) if embeddings is None else embeddings[order])
    return forest.links


class _Forest:
    """Union-find over the pictures' indices, which keeps the links that joined something."""

    def __init__(self, pictures: list[Picture]) -> None:
        self.pictures = pictures
        self.links: list[Link] = []
        self._parents = list(range(len(pictures)))
        self.count_groups_as_one()

    def count_groups_as_one(self) -> None:
        self._sizes = [1] * len(self.pictures)

    def root(self, index: int) -> int:
        """The group's first picture."""
        while (parent := self._parents[index]) != index:
            self._parents[index], index = self._parents[parent], parent
        return index

    def roots(self) -> NDArray:
        roots = np.array(self._parents)
        while (roots != (higher := roots[roots])).any():
            roots = higher
        return roots

    def apart(self, first: int, second: int) -> bool:
        return self.root(first) != self.root(second)

    def join(self, first: int, second: int, kind: str, detail: str, max_size: float = math.inf) -> None:
        """Only firm evidence comes without a `max_size`."""
        low, high = sorted((self.root(first), self.root(second)))
        if low != high and (size := self._sizes[low] + self._sizes[high]) <= max_size:
            self._parents[high], self._sizes[low] = low, size
            a, b = sorted((self.pictures[first].hash, self.pictures[second].hash))
            self.links.append(Link(a, b, kind, detail, firm=max_size == math.inf))


def _join_near_copies(forest: _Forest) -> None:
    refused = set()
    for pairs in close_hashes([picture.dhash for picture in forest.pictures]):
        roots = forest.roots()[pairs]
        for first, second in pairs[roots[:, 0] != roots[:, 1]].tolist():
            if (first, second) not in refused and forest.apart(first, second):
                a, b = forest.pictures[first], forest.pictures[second]
                # Where the labels differ, a small difference is likely to be the very subject.
                if look_alike(a.thumbnail, b.thumbnail, closely=a.label != b.label):
                    bits = (int.from_bytes(a.dhash) ^ int.from_bytes(b.dhash)).bit_count()
                    forest.join(first, second, NEAR_COPY, f"fingerprints differ in {bits} of 256 bits")
                else:
                    refused.add((first, second))


def _join_firm_copies(
    forest: _Forest, hinted: Mapping[Source, list[Hint]], verify: Verify
) -> list[tuple[float, int, int, str]]:
    """Verify in rounds, each picture's best proposal outside its group. Returns the doubtful copies."""
    pictures, doubtful = forest.pictures, []
    queues = {index: iter(others) for index, others in _proposals(forest, hinted).items()}
    tried: set[tuple[int, int]] = set()
    failures: Counter[int] = Counter()
    for _ in range(_ROUNDS):
        proposers: dict[tuple[int, int], list[int]] = {}
        for index, queue in queues.items():
            pairs = ((min(index, other), max(index, other)) for other in queue if forest.apart(index, other))
            if failures[index] < _MAX_FAILURES and (pair := next((p for p in pairs if p not in tried), None)):
                proposers.setdefault(pair, []).append(index)
        if not proposers:
            break
        tried.update(proposers)
        fits = verify([(pictures[first], pictures[second]) for first, second in proposers])
        for (first, second), fit in zip(proposers, fits, strict=True):
            if fit is None or not _is_copy(fit, same_class := pictures[first].label == pictures[second].label):
                failures.update(proposers[first, second])
                continue
            detail = f"{fit.points} matching points" + (", mirrored" if fit.mirrored else "")
            if same_class and fit.difference <= _FIRM_DIFFERENCE and fit.points >= _MANY_POINTS:
                forest.join(first, second, EDITED_COPY, detail)
            else:
                doubtful.append((fit.difference, first, second, detail))
    return doubtful


def _proposals(forest: _Forest, hinted: Mapping[Source, list[Hint]]) -> dict[int, list[int]]:
    """A few frames stand for a burst. A picture's namesake is tried first."""
    seen: Counter[int] = Counter()
    searched = []
    for index, root in enumerate(forest.roots().tolist()):
        seen[root] += 1
        if seen[root] <= _SEARCHED_PER_BURST:
            searched.append(index)
    found = sharing_corners([forest.pictures[index].keypoints for index in searched])
    proposals = {index: [searched[other] for other in others] for index, others in zip(searched, found, strict=True)}
    for hint in (hint for source in hinted if source[0] == NAME for hint in hinted[source] if hint.adjacent):
        proposals.setdefault(hint.second, []).insert(0, hint.first)
    return proposals


def _is_copy(fit: Match, same_class: bool) -> bool:
    """An edit changes a picture all over, so one spot that differs in an unmoved picture is a thing on a backdrop."""
    if same_class:
        # Few points fit by chance, as two outlines of one shape do.
        limit = _MAX_DIFFERENCE if fit.points >= _MANY_POINTS else _FIRM_DIFFERENCE
        return fit.difference <= limit and (fit.moved or fit.worst_difference <= _MAX_SPOT)
    # The match is blind to colour, which may be all that tells two classes apart.
    return fit.moved and fit.difference <= _FIRM_DIFFERENCE and fit.worst_difference <= _MAX_SPOT_ACROSS_CLASSES


def _thumbnails(pictures: Sequence[Picture]) -> NDArray:
    return np.stack([np.frombuffer(picture.thumbnail, np.uint8) for picture in pictures])


def _join_hinted(forest: _Forest, hinted: Mapping[Source, list[Hint]], features: NDArray) -> None:
    labels, roots = [picture.label for picture in forest.pictures], forest.roots().tolist()
    if len(distinct := sorted(set(roots))) < 2:
        return
    vectors = whitened(features, distinct)
    sizes = Counter(labels[index] for index in distinct)
    accepted = [
        (-cosine, hint, kind)
        for (kind, *_), some in hinted.items()
        for hint, cosine in _borne_out(kind, some, vectors, labels, roots)
    ]
    for negated, hint, kind in sorted(accepted):
        size = sizes[labels[hint.first]]
        limit = min(max(_MAX_SHOTS, _MAX_SHARE * size), size / MIN_PER_CLASS)
        forest.join(hint.first, hint.second, kind, f"{hint.detail}, similarity {-negated:.2f}", limit)


def _borne_out(
    kind: str, hinted: list[Hint], vectors: NDArray, labels: list[str], roots: list[int]
) -> list[tuple[Hint, float]]:
    """A source's hints that the features bear out, provided that they bear out far more than chance would.

    Chance is measured on the source's own pictures. Files from the web are numbered too, and those of one search are
    alike, but there the next file is no more alike than any other.
    """
    unsettled = [hint for hint in hinted if roots[hint.first] != roots[hint.second]]
    if not unsettled:
        return []
    related = {(roots[hint.first], roots[hint.second]) for hint in hinted}
    classes = defaultdict(list)
    for root in sorted({root for pair in related for root in pair}):
        classes[labels[root]].append(root)
    # Between the groups' first pictures, as in the baseline: whitening was fitted to those, and spreads others more.
    cosines = np.array([vectors[roots[hint.first]] @ vectors[roots[hint.second]] for hint in unsettled])
    by_chance = chances(cosines, baseline(vectors, classes.values(), related))
    trials = [chance <= _CHANCE for hint, chance in zip(unsettled, by_chance, strict=True) if hint.adjacent]
    if kind == NAME:  # copies vouch for a naming convention, but a burst does not for the frames around it
        trials += [True] * (sum(hint.adjacent for hint in hinted) - len(trials))
    passed = int(sum(trials))
    if not passed or passed < _MIN_SUPPORT * len(trials) or bdtrc(passed - 1, len(trials), _CHANCE) > _SIGNIFICANCE:
        return []
    limit = _TRUSTED_CHANCE if kind == NAME and passed >= _TRUSTED_SUPPORT * len(trials) else _CHANCE
    return [(unsettled[index], float(cosines[index])) for index in np.flatnonzero(by_chance <= limit)]
