"""Propose pairs of pictures that may be copies, in time N log N however many are alike.

Both searches sort by a locality-sensitive hash and compare only items that end up close in that order (Charikar 2002),
so a crowded bucket costs no more per item than an empty one.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from vendimia.images.keypoints import DIMENSIONS, MIRROR, Sketch

MAX_DISTANCE = 12
_BANDS = 16
_HASH_REACH = 8  # how many of those after it in the order a hash is compared with
_TABLES = 16
_MIN_COSINE = 0.9
_MIN_VOTES = 2
_TURN_BINS = 8
_CORNERS_AT_ONCE, _PICTURES_AT_ONCE = 4096, 512


def close_hashes(dhashes: Sequence[bytes]) -> Iterator[NDArray]:
    """Batches of pairs, shape (P, 2), whose 256-bit hashes differ in at most MAX_DISTANCE bits. Pairs may recur.

    Two such hashes agree on at least 4 of 16 bands, and each band in turn leads the sort.
    """
    raw = np.frombuffer(b"".join(dhashes), np.uint8).reshape(-1, 32)
    # Each band takes bits from all over the picture, so that an empty margin does not blank it.
    spread = np.ascontiguousarray(np.packbits(np.unpackbits(raw, axis=1)[:, np.arange(256) * 101 % 256], axis=1))
    for band in range(_BANDS):
        words = np.roll(spread, -2 * band, axis=1).view(">u8").astype(np.uint64)
        order = np.lexsort(words.T[::-1])
        words = words[order]
        for step in range(1, _HASH_REACH + 1):
            close = np.bitwise_count(words[step:] ^ words[:-step]).sum(axis=1) <= MAX_DISTANCE
            yield np.sort(np.stack([order[:-step][close], order[step:][close]], axis=1), axis=1)


def sharing_corners(keypoints: Sequence[bytes]) -> list[list[int]]:
    """For each picture, the others that have several of its corners, all turned alike. Those with most come first."""
    if not keypoints:
        return []
    sketches = [Sketch.read(each) for each in keypoints]
    counts = [len(sketch.angles) for sketch in sketches]
    owners, angles = np.repeat(np.arange(len(counts)), counts), np.concatenate([sketch.angles for sketch in sketches])
    alike = _alike_corners(np.concatenate([sketch.descriptors for sketch in sketches]))
    ballots = []
    # A few hundred pictures at a time, to bound the memory.
    for codes in np.split(alike, np.searchsorted(alike, np.cumsum(counts)[::_PICTURES_AT_ONCE] << 32)):
        codes = codes[np.diff(codes, prepend=-1) > 0]
        ours, theirs, mirrored = codes >> 32, codes >> 1 & 2**31 - 1, codes & 1
        # Bytes wrap round, as angles do. Quarter turns fall in the middle of a bin.
        turns = np.where(mirrored, angles[theirs] + angles[ours], angles[theirs] - angles[ours])
        poses = mirrored * _TURN_BINS + (turns + np.uint8(128 // _TURN_BINS)) // (256 // _TURN_BINS)
        pairs = owners[ours] * len(counts) + owners[theirs]
        keys, votes = np.unique(pairs * 2 * _TURN_BINS + poses, return_counts=True)
        ballots.append(np.stack([keys // (2 * _TURN_BINS), votes])[:, votes >= _MIN_VOTES])
    pairs, votes = np.concatenate(ballots, axis=1)
    proposals: list[list[int]] = [[] for _ in counts]
    for pair in dict.fromkeys(pairs[np.argsort(-votes, kind="stable")].tolist()):
        first, second = divmod(pair, len(counts))
        if first != second:
            proposals[first].append(second)
            proposals[second].append(first)
    return proposals


def _alike_corners(descriptors: NDArray[np.int8]) -> NDArray[np.int64]:
    """Sorted codes, which may recur: a corner's index << 32 | a later one's << 1 | whether one of them is mirrored."""
    # Whole numbers this small multiply exactly in float32, so every machine finds the same.
    tables = np.random.default_rng(0).integers(-100, 101, (_TABLES, DIMENSIONS, 32)).astype(np.float32)
    # The first plane says which way a corner faces. All are made to face one way, so that mirror images hash alike.
    tables[:, MIRROR > 0, 0] = 0
    signs = np.stack([np.ones_like(MIRROR), MIRROR]).astype(np.float32)
    chunks = [slice(start, start + _CORNERS_AT_ONCE) for start in range(0, len(descriptors), _CORNERS_AT_ONCE)]
    flips, keys = np.zeros(len(descriptors), np.uint8), np.zeros(len(descriptors), np.uint64)
    found = [np.zeros(0, np.int64)]
    for planes in tables:
        for chunk in chunks:
            part = descriptors[chunk].astype(np.float32)
            flips[chunk] = part @ planes[:, 0] < 0
            keys[chunk] = np.packbits(part * signs.take(flips[chunk], axis=0) @ planes > 0).view(">u4")
        order = (np.sort(keys << 32 | np.arange(len(keys), dtype=np.uint64)) & 2**32 - 1).astype(np.int64)
        for chunk in chunks:
            rows = order[chunk.start : chunk.stop + 1]
            part = descriptors.take(rows, axis=0) * signs.take(flips[rows], axis=0)
            alike = np.einsum("ij,ij->i", part[1:], part[:-1]) > _MIN_COSINE * 127**2
            a, b = rows[:-1][alike], rows[1:][alike]
            found.append(np.minimum(a, b) << 32 | np.maximum(a, b) << 1 | (flips[a] != flips[b]))
    codes = np.concatenate(found)
    codes.sort()
    return codes
