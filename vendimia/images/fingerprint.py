"""Perceptual fingerprints, for finding near-copies."""

import numpy as np
from PIL import Image

THUMBNAIL_SIDE = 24


def difference_hash(image: Image.Image) -> bytes:
    """256 bits: whether brightness rises to the right, on a 16×16 grid."""
    grey = np.asarray(image.convert("L").resize((17, 16), Image.Resampling.LANCZOS))
    return np.packbits(grey[:, 1:] > grey[:, :-1]).tobytes()


def thumbnail(image: Image.Image) -> bytes:
    return image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX).tobytes()


def look_alike(first: bytes, second: bytes, *, closely: bool = False) -> bool:
    """Confirm a hash match on colour thumbnails: small marks on a plain ground all hash alike.

    `closely` allows no local difference either, such as a watermark, or another mark on the same backdrop.
    """
    a, b = (np.frombuffer(side, np.uint8).reshape(-1, 3).astype(np.float32) for side in (first, second))
    if np.abs(a - b).mean() > 12 or (closely and np.abs(a - b).max() > 24):
        return False
    a, b = a - a.mean(axis=0), b - b.mean(axis=0)
    return bool(((a - b) ** 2).sum() <= 0.1 * ((a**2).sum() + (b**2).sum()))
