"""Propose pairs of pictures that may be copies, in time N log N however many are alike.

Both searches sort by a locality-sensitive hash and compare only items that end up close in that order (Charikar 2002),
so a crowded bucket costs no more per item than an empty one. The corners, a hundred to a picture, are sorted on disk.
"""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from vendimia.errors import UserError
from vendimia.images.keypoints import DIMENSIONS, MIRROR, Sketch
from vendimia.parallel import chunks, cores, ordered_map
from vendimia.spilling import Blob, Buckets, DiskArray, in_parts

MAX_DISTANCE = 12
_BANDS = 16
_HASH_REACH = 8  # how many of those after it in the order a hash is compared with
_TABLES = 16
_MIN_COSINE = 0.9
_MIN_VOTES = 2
_TURN_BINS = 8
_CORNERS_AT_ONCE, _CORNERS_PER_PART, _CORNERS_PER_BUCKET = 2**12, 2**16, 2**20
_MAX_THREADS = 4  # each holds a bucket

# `key` is a hash and then the number. `pose` is its angle, whether it was flipped, and its place in its sketch.
_CORNER = np.dtype([("key", "u8"), ("owner", "u4"), ("pose", "u2"), ("descriptor", "i1", DIMENSIONS)])
# A vote is one number: a pair of pictures, how one is turned against the other, and the two corners' places in them.
_PLACES = 2**14
_VOTES_PER_PAIR, MAX_PICTURES = 2 * _TURN_BINS * _PLACES, 5_000_000


def close_hashes(dhashes: Sequence[bytes]) -> Iterator[NDArray]:
    """Batches of pairs, shape (P, 2), whose 256-bit hashes differ in at most MAX_DISTANCE bits. Pairs may recur.

    Two such hashes agree on at least 4 of 16 bands, and each band in turn leads the sort.
    """
    raw = np.frombuffer(b"".join(dhashes), np.uint8).reshape(-1, 32)
    # Each band takes bits from all over the picture, so that an empty margin does not blank it.
    bits = (np.unpackbits(part, axis=1)[:, np.arange(256) * 101 % 256] for part in in_parts(raw, 2**16))
    spread = np.ascontiguousarray(np.concatenate([raw[:0], *(np.packbits(part, axis=1) for part in bits)]))
    for band in range(_BANDS):
        words = np.roll(spread, -2 * band, axis=1).view(">u8").astype(np.uint64)
        order = np.lexsort(words.T[::-1])
        words = words[order]
        for step in range(1, _HASH_REACH + 1):
            close = np.bitwise_count(words[step:] ^ words[:-step]).sum(axis=1) <= MAX_DISTANCE
            yield np.sort(np.stack([order[:-step][close], order[step:][close]], axis=1), axis=1)


def sharing_corners(keypoints: Sequence[Blob], scratch: Path | None = None) -> NDArray:
    """Pairs of pictures, shape (P, 2), that have several corners in common, all turned alike. Most votes come first."""
    if (count := len(keypoints)) > MAX_PICTURES:
        raise UserError(f"Copies are found among {MAX_PICTURES:,} pictures at most: set split.near_copies to false.")
    corners = DiskArray(scratch)
    for numbers in chunks(range(count), 512):
        corners.append(_corners_of([Sketch.read(bytes(keypoints[n])) for n in numbers], numbers, len(corners)))
    if not len(corners):
        return np.zeros((0, 2), int)
    # Whole numbers this small multiply exactly in float32, so every machine finds the same.
    tables = np.random.default_rng(0).integers(-100, 101, (_TABLES, DIMENSIONS, 32)).astype(np.float32)
    # The first plane says which way a corner faces. All are made to face one way, so that mirror images hash alike.
    tables[:, MIRROR > 0, 0] = 0
    # Votes are dealt out by their first picture. Most corners have an earlier match, so the first pictures get more.
    shares = np.arange(1, (buckets := 1 + len(corners) // _CORNERS_PER_BUCKET)) / buckets
    bounds = (count * (1 - np.sqrt(1 - shares))).astype(int) * count * _VOTES_PER_PAIR
    votes, adding = Buckets(bounds, np.int64, scratch), threading.Lock()

    def search(planes: NDArray) -> None:
        for found in _alike_corners(corners, planes, count, scratch):
            with adding:
                votes.add(found, found)

    with threadpool_limits(1, "blas"):
        list(ordered_map(search, tables, min(cores(), _MAX_THREADS)))
    pairs, counts = np.concatenate(list(map(_counted, votes)), axis=1)
    pairs = pairs[np.argsort(-counts, kind="stable")]
    first, second = np.divmod(pairs[np.sort(np.unique(pairs, return_index=True)[1])], count)
    return np.stack([first, second], axis=1)[first != second]


def _corners_of(sketches: Sequence[Sketch], owners: Sequence[int], start: int) -> NDArray:
    counts = [len(sketch.angles) for sketch in sketches]
    corners = np.zeros(sum(counts), _CORNER)
    corners["key"], corners["owner"] = start + np.arange(len(corners)), np.repeat(owners, counts)
    corners["pose"] = np.concatenate([each.angles | np.arange(len(each.angles)) << 9 for each in sketches])
    corners["descriptor"] = np.concatenate([sketch.descriptors for sketch in sketches])
    return corners


def _hashed(corners: NDArray, planes: NDArray) -> NDArray:
    """Changes them in place."""
    signs = np.stack([np.ones_like(MIRROR), MIRROR]).astype(np.float32)
    for start in range(0, len(corners), _CORNERS_AT_ONCE):
        part = corners[start : start + _CORNERS_AT_ONCE]
        values = part["descriptor"].astype(np.float32)
        flips = (values @ planes[:, 0] < 0).view(np.uint8)
        values *= signs.take(flips, axis=0)
        part["descriptor"] = values
        part["pose"] |= flips.astype(np.uint16) << 8
        part["key"] |= np.packbits(values @ planes > 0).view(">u4").astype(np.uint64) << 32
    return corners


def _alike_corners(corners: DiskArray, planes: NDArray, pictures: int, scratch: Path | None) -> Iterator[NDArray]:
    """The votes of one hash table: each corner is compared with the next in its order."""
    count = -(-len(corners) // _CORNERS_PER_BUCKET)
    keys = np.sort(_hashed(np.asarray(corners[:_CORNERS_PER_PART]), planes)["key"]) if count > 1 else np.zeros(0)
    buckets = Buckets(keys[np.arange(1, count) * len(keys) // count], _CORNER, scratch)
    for part in in_parts(corners, max(_CORNERS_PER_PART, 1024 * count)):
        buckets.add(_hashed(part, planes)["key"], part)
    last = np.zeros(0, _CORNER)
    for bucket in filter(len, buckets):
        # Within a bucket they are in the order of their numbers, and sorting is much faster than `argsort`.
        order = np.sort(bucket["key"] >> 32 << 32 | np.arange(len(bucket), dtype=np.uint64)) & 2**32 - 1
        found = [_votes(np.concatenate([last, bucket.take(order[:1])]), pictures)]
        for start in range(0, len(order), 4 * _CORNERS_AT_ONCE):
            found.append(_votes(bucket.take(order[start : start + 4 * _CORNERS_AT_ONCE + 1]), pictures))
        last = bucket.take(order[-1:])
        yield np.concatenate(found)


def _votes(ordered: NDArray, pictures: int) -> NDArray:
    values = ordered["descriptor"].astype(np.float32)
    rows = np.flatnonzero(np.einsum("ij,ij->i", values[1:], values[:-1]) > _MIN_COSINE * 127**2)
    numbers, owners, poses = ordered["key"] & 2**32 - 1, ordered["owner"].astype(np.int64), ordered["pose"]
    is_later = numbers[rows] > numbers[rows + 1]
    ours, theirs = rows + is_later, rows + ~is_later
    mirrored, angles = (poses[ours] ^ poses[theirs]) >> 8 & 1, poses.astype(np.uint8)
    # Bytes wrap round, as angles do. Quarter turns fall in the middle of a bin.
    turns = np.where(mirrored, angles[theirs] + angles[ours], angles[theirs] - angles[ours])
    pose = mirrored * _TURN_BINS + (turns + np.uint8(128 // _TURN_BINS)) // (256 // _TURN_BINS)
    ballots = (owners[ours] * pictures + owners[theirs]) * 2 * _TURN_BINS + pose
    return ballots * _PLACES + (poses[ours] >> 9 << 7 | poses[theirs] >> 9)


def _counted(votes: NDArray) -> NDArray:
    """Shape (2, P): pairs with enough votes for one pose, and how many. Two corners vote only once."""
    votes.sort()
    ballots = votes[np.diff(votes, prepend=-1) > 0] // _PLACES
    counts = np.diff(starts := np.flatnonzero(np.diff(ballots, prepend=-1)), append=len(ballots))
    return np.stack([ballots[starts] // (2 * _TURN_BINS), counts])[:, counts >= _MIN_VOTES]
