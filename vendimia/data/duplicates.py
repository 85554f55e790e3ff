"""Find near-copies without comparing every pair of pictures."""

from collections.abc import Iterator, Sequence

import numpy as np

MAX_DISTANCE = 12
_BANDS = 16


def close_pairs(dhashes: Sequence[bytes]) -> Iterator[tuple[int, int]]:
    """Each pair of 256-bit hashes that differ in at most MAX_DISTANCE bits, once.

    Two such hashes agree on at least 4 of 16 bands, so they agree on one of each hash's 13 rarest.
    Only those are searched, which keeps bands that half the pictures share (plain white) out of it.
    """
    if not dhashes:
        return
    raw = np.frombuffer(b"".join(dhashes), np.uint8).reshape(-1, 32)
    words = raw.view(np.uint64)
    # Each band takes bits from all over the picture, so that an empty margin does not blank it.
    bits = np.unpackbits(raw, axis=1)[:, np.arange(256) * 101 % 256]
    values = np.ascontiguousarray(np.packbits(bits, axis=1)).view(np.uint16).astype(np.int64)
    tokens = values + (np.arange(_BANDS) << 16)
    popularity = np.bincount(tokens.ravel())[tokens]
    rarest = np.sort(popularity << 20 | tokens, axis=1)[:, : MAX_DISTANCE + 1] & (2**20 - 1)

    order = np.argsort(rarest.ravel(), kind="stable")
    owners, sorted_tokens = order // (MAX_DISTANCE + 1), rarest.ravel()[order]
    starts, ends = (np.searchsorted(sorted_tokens, rarest, side) for side in ("left", "right"))
    for index in np.flatnonzero((ends - starts).max(axis=1) > 1):
        others = np.concatenate([owners[a:b] for a, b in zip(starts[index], ends[index], strict=True)])
        others = others[others > index]
        close = others[np.bitwise_count(words[others] ^ words[index]).sum(axis=1) <= MAX_DISTANCE]
        yield from ((int(index), other) for other in sorted(set(close.tolist())))


class Groups:
    """Union-find. A group is named by its smallest member, whatever the order of joining."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def of(self, member: str) -> str:
        root = member
        while self._parents.get(root, root) != root:
            root = self._parents[root]
        while member != root:
            self._parents[member], member = root, self._parents[member]
        return root

    def join(self, first: str, second: str) -> None:
        low, high = sorted((self.of(first), self.of(second)))
        self._parents[high] = low
