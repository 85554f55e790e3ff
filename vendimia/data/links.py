"""Find the pictures that must share a split: copies, and photos of one subject.

Firm evidence is taken first, and may join any number of pictures. Weaker evidence then joins those groups, the best
of it first, and only up to a size: one false link in a hundred would otherwise chain a whole class together.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from vendimia.data.hints import NAME, Picture, Source, describe, hints
from vendimia.data.neighbours import close_hashes, sharing_corners
from vendimia.data.records import MIN_PER_CLASS
from vendimia.data.similarity import baseline, chances, cosines_of, whitened
from vendimia.images.fingerprint import look_alike
from vendimia.images.matching import Match, match
from vendimia.parallel import chunks
from vendimia.spilling import DiskArray, Rows

NEAR_COPY, EDITED_COPY = "near-copy", "edited copy"
RESAVED = "re-saved copy"  # a copy under another label, in which nothing differs that a label could be about

_SEARCHED_PER_BURST = 32
_PAIRS_AT_ONCE = 2**14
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


@dataclass(frozen=True, slots=True)
class Link:
    first: str  # the lower content hash
    second: str
    kind: str  # NEAR_COPY, EDITED_COPY, or the hints' NAME, FRAMES or TIME
    detail: str
    firm: bool  # the same pixels, beyond doubt


def verify_here(pairs: list[tuple[Picture, Picture]]) -> list[Match | None]:
    """On one thread: a match is many small steps under the interpreter lock, so more only take the network's cores."""
    return [match(bytes(a.keypoints), bytes(b.keypoints)) for a, b in pairs]


def find_links(
    pictures: Sequence[Picture],
    embed: Callable[[list[str]], Rows] | None,
    verify: Verify = verify_here,
    scratch: Path | None = None,
    known: Set[str] = frozenset(),
) -> list[Link]:
    """A spanning forest of the groups, whatever the order of `pictures`, whose hashes must be distinct.

    `embed` gives the features (N, D) of N hashes; without it, thumbnails stand in. `verify` gives the `match` of each
    pair. It is never called twice for one pair, and has the lower hash first. What would fill the memory goes to
    `scratch`. Two pictures whose hashes are both `known` are not tried for sharing corners, which is most of the work.
    """
    if len(pictures) < 2:
        return []
    forest = _Forest(sorted(pictures, key=lambda picture: picture.hash))
    _join_near_copies(forest)
    hinted = hints(forest.pictures, forest.roots().tolist())
    doubtful = _join_firm_copies(forest, _Proposals(forest, hinted, scratch, known), verify)
    forest.count_groups_as_one()
    for _, first, second, detail in sorted(doubtful):
        forest.join(first, second, EDITED_COPY, detail, _MAX_COPIES)
    if hinted:
        forest.count_groups_as_one()
        features = embed([each.hash for each in forest.pictures]) if embed else _thumbnails(forest.pictures, scratch)
        _join_hinted(forest, hinted, features, scratch)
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
    for pairs in filter(len, close_hashes([picture.dhash for picture in forest.pictures])):
        roots = forest.roots()[pairs]
        for first, second in pairs[roots[:, 0] != roots[:, 1]].tolist():
            if (first, second) not in refused and forest.apart(first, second):
                a, b = forest.pictures[first], forest.pictures[second]
                # Where the labels differ, a small difference is likely to be the very subject.
                if look_alike(bytes(a.thumbnail), bytes(b.thumbnail), closely=a.label != b.label):
                    bits = (int.from_bytes(a.dhash) ^ int.from_bytes(b.dhash)).bit_count()
                    forest.join(first, second, NEAR_COPY, f"fingerprints differ in {bits} of 256 bits")
                else:
                    refused.add((first, second))


class _Proposals:
    """For each picture, the others to try: its namesake, then the likeliest. A few frames stand for a burst."""

    def __init__(
        self, forest: _Forest, hinted: Mapping[Source, NDArray], scratch: Path | None, known: Set[str]
    ) -> None:
        seen, searched = [0] * len(forest.pictures), []
        for index, root in enumerate(forest.roots().tolist()):
            seen[root] += 1
            if seen[root] <= _SEARCHED_PER_BURST:
                searched.append(index)
        found = np.array(searched)[sharing_corners([forest.pictures[index].keypoints for index in searched], scratch)]
        found = found[~np.array([picture.hash in known for picture in forest.pictures])[found].all(axis=1)]
        named = (hints[hints["adjacent"]] for source, hints in hinted.items() if source[0] == NAME)
        both_ways = np.stack([found, found[:, ::-1]], axis=1).reshape(-1, 2)
        owners, others = np.concatenate([*(np.c_[each["second"], each["first"]] for each in named), both_ways]).T
        self._others = others[np.argsort(owners, kind="stable")]
        self._ends = np.cumsum(counts := np.bincount(owners))
        self._next, self.pictures = self._ends - counts, np.flatnonzero(counts).tolist()

    def of(self, index: int) -> Iterator[int]:
        """Those that an earlier call has not yielded."""
        while (place := self._next[index]) < self._ends[index]:
            self._next[index] += 1
            yield int(self._others[place])


def _join_firm_copies(forest: _Forest, proposals: _Proposals, verify: Verify) -> list[tuple[float, int, int, str]]:
    """Verify in rounds, each picture's best proposal outside its group. Returns the doubtful copies."""
    pictures, doubtful, count = forest.pictures, [], len(forest.pictures)
    tried: set[int] = set()  # as first * count + second, which takes a third of a tuple's memory
    failures = [0] * count
    for _ in range(_ROUNDS):
        proposers: dict[int, list[int]] = {}
        for index in proposals.pictures:
            others = (other for other in proposals.of(index) if forest.apart(index, other))
            pairs = (min(index, other) * count + max(index, other) for other in others)
            if failures[index] < _MAX_FAILURES and (pair := next((p for p in pairs if p not in tried), None)):
                proposers.setdefault(pair, []).append(index)
        tried.update(proposers)
        for first, second, fit in _verified((divmod(pair, count) for pair in proposers), pictures, verify):
            if fit is None or not _is_copy(fit, same_class := pictures[first].label == pictures[second].label):
                for index in proposers[first * count + second]:
                    failures[index] += 1
                continue
            detail = f"{fit.points} matching points" + (", mirrored" if fit.mirrored else "")
            if same_class and fit.difference <= _FIRM_DIFFERENCE and fit.points >= _MANY_POINTS:
                forest.join(first, second, EDITED_COPY, detail)
            else:
                doubtful.append((fit.difference, first, second, detail))
    return doubtful


def _verified(
    pairs: Iterable[tuple[int, int]], pictures: Sequence[Picture], verify: Verify
) -> Iterator[tuple[int, int, Match | None]]:
    for chunk in chunks(pairs, _PAIRS_AT_ONCE):
        fits = verify([(pictures[first], pictures[second]) for first, second in chunk])
        yield from ((first, second, fit) for (first, second), fit in zip(chunk, fits, strict=True))


def _is_copy(fit: Match, same_class: bool) -> bool:
    """An edit changes a picture all over, so one spot that differs in an unmoved picture is a thing on a backdrop."""
    if same_class:
        # Few points fit by chance, as two outlines of one shape do.
        limit = _MAX_DIFFERENCE if fit.points >= _MANY_POINTS else _FIRM_DIFFERENCE
        return fit.difference <= limit and (fit.moved or fit.worst_difference <= _MAX_SPOT)
    # The match is blind to colour, which may be all that tells two classes apart.
    return fit.moved and fit.difference <= _FIRM_DIFFERENCE and fit.worst_difference <= _MAX_SPOT_ACROSS_CLASSES


def _thumbnails(pictures: Sequence[Picture], scratch: Path | None) -> DiskArray:
    return DiskArray(scratch, (np.frombuffer(bytes(picture.thumbnail), np.uint8)[None] for picture in pictures))


def _join_hinted(forest: _Forest, hinted: Mapping[Source, NDArray], features: Rows, scratch: Path | None) -> None:
    labels, roots = [picture.label for picture in forest.pictures], forest.roots()
    if len(distinct := np.unique(roots).tolist()) < 2:
        return
    vectors = whitened(features, distinct, scratch)
    sizes = Counter(labels[index] for index in distinct)
    accepted = [(kind, *_borne_out(kind, some, vectors, labels, roots)) for (kind, *_), some in hinted.items()]
    kinds = np.repeat(np.arange(len(accepted)), [len(cosines) for *_, cosines in accepted])
    found, cosines = (np.concatenate([each[column] for each in accepted]) for column in (1, 2))
    for row in np.lexsort((found["adjacent"], found["second"], found["first"], -cosines)):
        if forest.apart(*(hint := found[row].item())[:2]):
            size, kind = sizes[labels[hint[0]]], accepted[kinds[row]][0]
            limit = min(max(_MAX_SHOTS, _MAX_SHARE * size), size / MIN_PER_CLASS)
            detail = f"{describe(kind, hint, forest.pictures)}, similarity {cosines[row]:.2f}"
            forest.join(hint[0], hint[1], kind, detail, limit)


def _borne_out(
    kind: str, hinted: NDArray, vectors: DiskArray, labels: list[str], roots: NDArray
) -> tuple[NDArray, NDArray]:
    """A source's hints that the features bear out, with their cosines, if those are far more than by chance.

    Chance is measured on the source's own pictures. Files from the web are numbered too, and those of one search are
    alike, but there the next file is no more alike than any other.
    """
    # Between the groups' first pictures, as in the baseline: whitening was fitted to those, and spreads others more.
    related, nothing = roots[np.c_[hinted["first"], hinted["second"]]], (hinted[:0], np.zeros(0))
    if not (apart := related[:, 0] != related[:, 1]).any():
        return nothing
    classes = defaultdict(list)
    for root in np.unique(related).tolist():
        classes[labels[root]].append(root)
    unsettled, cosines = hinted[apart], cosines_of(vectors, related[apart])
    by_chance = chances(cosines, baseline(vectors, classes.values(), related))
    trials, passed = int(unsettled["adjacent"].sum()), int((by_chance[unsettled["adjacent"]] <= _CHANCE).sum())
    if kind == NAME:  # copies vouch for a naming convention, but a burst does not for the frames around it
        copies = int(hinted["adjacent"].sum()) - trials
        trials, passed = trials + copies, passed + copies
    if not passed or passed < _MIN_SUPPORT * trials or bdtrc(passed - 1, trials, _CHANCE) > _SIGNIFICANCE:
        return nothing
    limit = _TRUSTED_CHANCE if kind == NAME and passed >= _TRUSTED_SUPPORT * trials else _CHANCE
    return unsettled[by_chance <= limit], cosines[by_chance <= limit]
