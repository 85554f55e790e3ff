"""A few numbers that tell whether two pictures are nearly the same, and from which neither can be drawn again.

They are random projections of a thumbnail, so the distance between two sketches estimates that between the thumbnails
(Johnson and Lindenstrauss, 1984). Sketches are stored in the log of answers: a change here needs a new format there.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vendimia.images.preprocess import Pixels

_PROJECTIONS = 16
LENGTH = _PROJECTIONS + 1  # the last number is the thumbnail's contrast
_SIDE, _STEPS = 16, 4  # the thumbnail's side, and the steps that a sketch has to one level of brightness
_VALUES = _SIDE * _SIDE * 3
# Thumbnails are near-identical if their root mean square difference is within what rounding does, in levels of 0 to
# 255, and a share of their contrast. That is about 6 levels for a photo, where other photos of its class are 13 away.
_ROUNDING, _SHARE_OF_CONTRAST = 2, 0.1
# From a hash, as NumPy's generators do not promise the same numbers in every release.
_BITS = np.unpackbits(np.frombuffer(hashlib.shake_128(b"sketch").digest(_PROJECTIONS * _VALUES // 8), np.uint8))
_SIGNS = 2 * _BITS.reshape(_PROJECTIONS, _VALUES).astype(np.int32) - 1


def sketch_of(square: Pixels) -> bytes:
    """The sketch of the square of pixels that a network takes."""
    thumbnail = np.asarray(Image.fromarray(square).resize((_SIDE, _SIDE), Image.Resampling.BOX))
    numbers = np.append(_SIGNS @ thumbnail.ravel() / _VALUES**0.5, (thumbnail - thumbnail.mean((0, 1))).std())
    return (numbers * _STEPS).round().astype("<i2").tobytes()


def numbers_of(sketches: bytes) -> NDArray:
    """Sketches that were joined end to end, as an array of shape (N, LENGTH)."""
    return np.frombuffer(sketches, "<i2").reshape(-1, LENGTH).astype(np.float32) / _STEPS


def near_copy(sketch: NDArray, others: NDArray) -> int | None:
    """The row of `others` (N, LENGTH) that is nearest to the sketch, if that is of a near-identical picture."""
    gaps = others[:, :-1] - sketch[:-1]
    distances = np.sqrt(np.einsum("ij,ij->i", gaps, gaps) / _PROJECTIONS)
    is_near = distances.min(initial=np.inf) <= _ROUNDING + _SHARE_OF_CONTRAST * sketch[-1]
    return int(distances.argmin()) if is_near else None
