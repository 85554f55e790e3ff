"""Give each group of pictures a split. Shares count groups, so a burst of frames counts once."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from vendimia.config.schema import Split
from vendimia.data.records import MODEL, SPLITS, TEST, TRAIN, VAL, SourceFile
from vendimia.files import digest

BURST = 10  # times its class's median group: such a group trains, as it would swamp a held-out split
TOO_LITTLE = 0.75  # of a class's held-out share, below which late groups cause a new draw


@dataclass(slots=True)
class Member:
    """One content hash, with the file that stands for it."""

    row: SourceFile
    declared: str  # the split that the user gave it
    declared_groups: tuple[str, ...]
    is_correction: bool  # labelled through feedback, not drawn at random, and not in the source
    split: str = ""

    @property
    def is_guess(self) -> bool:
        return self.row.labelled_by == MODEL

    @property
    def is_sourced(self) -> bool:
        return not self.is_guess and not self.is_correction


Group = list[Member]


def most_held_out(splits: Sequence[str]) -> str:
    """Where splits meet, test wins over validation, and validation over training."""
    return max(filter(None, splits), key=SPLITS.index, default="")


def users_split(group: Group) -> str:
    """The held-out split that the user put some of the group in, if any."""
    return most_held_out([member.declared for member in group if member.declared != TRAIN])


def _carvable(members: Iterable[Member]) -> list[str]:
    """Training pictures are carved into a split only if the user has not supplied that split."""
    declared = {member.declared for member in members}
    return [split for split in SPLITS if split == TRAIN or split not in declared]


def allowed_splits(members: Sequence[Member]) -> dict[str, frozenset[str]]:
    """Where each picture can go without moving, by hash. One that can go anywhere is not listed."""
    carvable, only = frozenset(_carvable(members)), {split: frozenset([split]) for split in SPLITS}
    return {
        member.row.hash: carvable if not member.split and member.declared == TRAIN else only[split]
        for member in members
        if (split := member.split or member.declared) and not member.is_guess
    }


def assign(groups: Sequence[Group], predecessors: Mapping[str, str], settings: Split, seed: int) -> None:
    """Set each member's split. `predecessors` gives new pictures that of a removed one which they resemble."""
    carvable = _carvable(member for group in groups for member in group)

    def choices(members: Group) -> Sequence[str]:
        return carvable if any(member.declared == TRAIN for member in members) else SPLITS

    drawn, free = [], []
    lost: set[str] = set()  # the classes that late groups took held-out pictures from
    for group in groups:
        sourced = [member for member in group if member.is_sourced]
        if own := users_split(group):
            for member in group:
                fits = member.is_sourced and not member.declared
                member.split = member.split or (own if fits else member.declared or TRAIN)
            continue
        placed = {m.split for m in group if m.split and not m.is_guess and (m.is_sourced or m.split == TRAIN)}
        inherited = {predecessors[member.row.hash] for member in sourced if member.row.hash in predecessors}
        if not placed and any(member.is_correction for member in group):
            placed = {TRAIN}
        splits = placed or inherited or (set() if sourced else {TRAIN})
        if not splits:
            free.append(group)
        elif len(splits) == 1 and splits <= set(choices([member for member in group if not member.split])):
            _put(group, *splits)
        else:
            lost.update(member.row.label for member in sourced if member.split in (VAL, TEST))
            _put(group, TRAIN)
        if sourced and not any(member.is_correction for member in group):
            drawn.append(group)

    shares = _Shares(groups, settings)
    for group in sorted(free, key=lambda group: (not shares.is_burst(group), digest(seed, group[0].row.hash))):
        shares.draw(group, [TRAIN] if shares.is_burst(group) else choices(group))
    if short := lost & shares.short_classes(carvable):
        for group in sorted(drawn, key=lambda group: digest(seed, group[0].row.hash)):
            if _split_of(group) == TRAIN and short & _labels(group).keys() and not shares.is_burst(group):
                shares.draw(group, carvable)


def _put(group: Group, split: str) -> None:
    for member in group:
        member.split = (member.split or TRAIN) if member.is_guess else split


def _split_of(group: Group) -> str:
    return most_held_out([member.split for member in group if not member.is_guess])


def _labels(group: Group) -> dict[str, float]:
    """Each class's part of the group. Guesses and corrections train besides the shares, not in place of them."""
    counts = Counter(member.row.label for member in group if member.is_sourced)
    return {label: count / counts.total() for label, count in counts.items()}


class _Shares:
    """How many groups each class has in each split."""

    def __init__(self, groups: Sequence[Group], settings: Split) -> None:
        self._settings = settings
        self._filled: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        sizes = defaultdict(list)
        for group in groups:
            self._count(group, 1)
            for label in _labels(group):
                sizes[label].append(len(group))
        self._usual = {label: statistics.median_low(values) for label, values in sizes.items()}

    def is_burst(self, group: Group) -> bool:
        return all(len(group) > BURST * self._usual[label] for label in _labels(group))

    def draw(self, group: Group, choices: Sequence[str]) -> None:
        """Put the group in the split that its classes lack most."""

        def fullness(split: str) -> float:
            filled = sum(part * self._filled[label][split] for label, part in _labels(group).items())
            return float(filled / getattr(self._settings, split))

        self._count(group, -1)
        _put(group, min(choices, key=fullness))
        self._count(group, 1)

    def short_classes(self, splits: Sequence[str]) -> set[str]:
        """Those with too little in one of these held-out splits, compared with what they train on."""
        return {
            label
            for label, filled in self._filled.items()
            for split in splits
            if filled[split] < TOO_LITTLE * filled[TRAIN] * getattr(self._settings, split) / self._settings.train
        }

    def _count(self, group: Group, sign: int) -> None:
        for label, part in _labels(group).items():
            self._filled[label][_split_of(group)] += sign * part
