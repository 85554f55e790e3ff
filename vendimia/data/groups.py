"""From links and declared groups to the groups that a split keeps whole."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from vendimia.data.links import Link
from vendimia.data.records import OK, SPLITS, TRAIN, SourceFile

# Weak links vary a little as pictures come and go, and some are false. Those across splits count only together,
# once they touch this share of the pictures that the user held out. Vendimia's own draw followed the links of its day,
# and the bar for it is higher, or that variation would move pictures.
MAX_EXPOSED_USERS, MAX_EXPOSED_DRAWN = 0.1, 0.3


class Components:
    """Union-find. A component is named by its smallest member, whatever the order of joining."""

    def __init__(self, pairs: Iterable[tuple[str, str]] = ()) -> None:
        self._parents: dict[str, str] = {}
        for pair in pairs:
            self.join(*pair)

    def __getitem__(self, member: str) -> str:
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member], member = self._parents.get(parent, parent), parent
        return member

    def join(self, first: str, second: str) -> None:
        low, high = sorted((self[first], self[second]))
        self._parents[high] = low


def find_groups(
    links: Sequence[Link],
    declared: Sequence[tuple[str, str]],
    allowed: Mapping[str, frozenset[str]],
    users: Collection[str],
) -> Components:
    """The groups, by content hash.

    `declared` pairs each picture of a user's group with one of them, `allowed` has the splits that are open to
    a picture, and `users` holds those that the user held out.
    """
    groups = Components([*declared, *((link.first, link.second) for link in links if link.firm)])
    open_to: dict[str, frozenset[str]] = {}
    for content, splits in allowed.items():
        root = groups[content]
        open_to[root] = open_to[root] & splits if root in open_to else splits
    named, across = {content for content, _ in declared}, []
    for link in links:
        if link.firm or {link.first, link.second} <= named:  # the user knows those two's subjects
            continue
        known = [open_to[root] for root in (groups[link.first], groups[link.second]) if root in open_to]
        if len(known) == 2 and not known[0] & known[1]:
            across.append(link)
            continue
        groups.join(link.first, link.second)
        if known:
            open_to[groups[link.first]] = known[0] & known[-1]

    touched = {groups[content] for link in across for content in (link.first, link.second)}
    straddling, kept = {root for root, splits in open_to.items() if not splits}, {groups[key] for key in users}
    drawn = [content for content, splits in allowed.items() if TRAIN not in splits and groups[content] not in kept]
    # Firm evidence has already cleared the user's pictures of their copies. Among the drawn ones it causes a new draw.
    exposed = {
        True: (users, touched - straddling, MAX_EXPOSED_USERS),
        False: (drawn, touched | straddling, MAX_EXPOSED_DRAWN),
    }
    counts = {
        is_users: sum(groups[content] in roots for content in pictures) > share * len(pictures)
        for is_users, (pictures, roots, share) in exposed.items()
    }
    for link in [link for link in across if counts[groups[link.first] in kept or groups[link.second] in kept]]:
        groups.join(link.first, link.second)
    return groups


def describe_ignored(links: Sequence[Link], rows: Sequence[SourceFile]) -> list[str]:
    """A sentence about the links between training and held-out pictures that `find_groups` passed over, if any."""
    splits = {row.hash: row.split for row in rows if row.status == OK and row.split in SPLITS}
    pairs = [(link.first, link.second) for link in links if link.first in splits and link.second in splits]
    exposed = {a for pair in pairs for a, b in (pair, pair[::-1]) if splits[a] != TRAIN == splits[b]}
    sentence = f"Held-out pictures that resemble a training picture, on evidence too weak to act on: {len(exposed):,}."
    return [sentence] if exposed else []
