"""A picture's sketch: corners whose descriptors survive turning, mirroring and rescaling, and a small grey copy.

The descriptors are multi-scale oriented patches (Brown, Szeliski and Winder 2005), cut down to their lowest cosine
frequencies. Unlike ORB's, those ignore blur, and mirroring only changes some of their signs.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 128  # coordinates are those of the picture scaled to this side's square in area
GREY_SCALE = 0.5  # of the grey copy, against those coordinates
_MAX_ASPECT = 4
_CORNERS_PER_LEVEL = (28, 26, 22, 16, 12, 8)
_LEVEL_STEP = 0.8
_PATCH, _PATCH_SPACING = 8, 2.0
_UNITS_PER_PIXEL = 64

_FREQUENCIES = np.array(
    [(u, v) for u in range(_PATCH) for v in range(_PATCH) if 0 < u * u + v * v <= 25 and u + v <= 6]
)
DIMENSIONS = len(_FREQUENCIES)
# A descriptor times this is the descriptor of the same corner in the mirrored picture.
MIRROR = np.where(_FREQUENCIES[:, 1] % 2, -1, 1).astype(np.int8)
CORNER = np.dtype([("place", "<u2", 2), ("angle", "u1"), ("descriptor", "i1", DIMENSIONS)])


@dataclass(frozen=True)
class Sketch:
    places: NDArray[np.float32]  # (K, 2), x and y
    angles: NDArray[np.uint8]  # (K,), in 256ths of a turn
    descriptors: NDArray[np.int8]  # (K, DIMENSIONS), each of length 127
    jpeg: bytes

    @classmethod
    def read(cls, data: bytes) -> "Sketch":
        corners = np.frombuffer(data, CORNER, count=data[0], offset=1)
        places = np.divide(corners["place"], _UNITS_PER_PIXEL, dtype=np.float32)
        return cls(places, corners["angle"], corners["descriptor"], data[1 + corners.nbytes :])

    def grey(self) -> NDArray[np.float32]:
        return cv2.imdecode(np.frombuffer(self.jpeg, np.uint8), cv2.IMREAD_GRAYSCALE).astype(np.float32)


def keypoints(image: Image.Image) -> bytes:
    """The bytes that `Sketch.read` takes."""
    stretch = math.sqrt(min(max(image.width / image.height, 1 / _MAX_ASPECT), _MAX_ASPECT))
    size = [2 * round(side / 2) for side in (SIDE * stretch, SIDE / stretch)]
    grey = np.asarray(image.convert("L").resize((size[0], size[1]), Image.Resampling.BILINEAR))
    levels = [_corners(grey, _LEVEL_STEP**level, count) for level, count in enumerate(_CORNERS_PER_LEVEL)]
    corners = np.concatenate(levels)
    small = cv2.resize(grey, None, fx=GREY_SCALE, fy=GREY_SCALE, interpolation=cv2.INTER_AREA)
    jpeg = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 90, cv2.IMWRITE_JPEG_OPTIMIZE, 1])[1]
    return bytes([len(corners)]) + corners.tobytes() + jpeg.tobytes()


def _corners(grey: NDArray[np.uint8], scale: float, count: int) -> NDArray:
    level = cv2.resize(grey.astype(np.float32), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    level = cv2.GaussianBlur(level, (0, 0), 1.2)
    inside = np.zeros(level.shape, np.uint8)
    inside[5:-5, 5:-5] = 1
    found = cv2.goodFeaturesToTrack(level, count, qualityLevel=0.005, minDistance=4, mask=inside, blockSize=3)
    if found is None:
        return np.zeros(0, CORNER)
    points = found.reshape(-1, 2) @ np.array([1, 1j])
    # Each patch is turned to face its centroid of brightness.
    angles = np.angle(_patches(level, points, np.zeros(len(points))) @ _CENTROID)
    descriptors = _patches(level, points, angles) @ _BASIS
    corners = np.zeros(len(points), CORNER)
    corners["place"] = ((found.reshape(-1, 2) + 0.5) / scale - 0.5) * _UNITS_PER_PIXEL
    corners["angle"] = np.rint(angles * 128 / np.pi) % 256
    corners["descriptor"] = np.rint(127 * descriptors / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-6))
    return corners


def _patches(level: NDArray[np.float32], points: NDArray, angles: NDArray) -> NDArray[np.float32]:
    """Shape (K, _PATCH²). Points are complex numbers, x + iy."""
    places = (points[:, None] + np.exp(1j * angles)[:, None] * _GRID).astype(np.complex64)
    where = places.view(np.float32).reshape(len(points), -1, 2)
    return cv2.remap(level, where, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _cosine_basis() -> NDArray:
    """Shape (_PATCH², DIMENSIONS). Higher frequencies are fainter in photos, so they are weighted up."""
    waves = np.cos(np.pi * np.arange(_PATCH)[:, None] * (np.arange(_PATCH) + 0.5) / _PATCH)
    basis = np.stack([np.outer(waves[v], waves[u]).ravel() for u, v in _FREQUENCIES], axis=1)
    return basis / np.linalg.norm(basis, axis=0) * np.hypot(*_FREQUENCIES.T) ** 1.5


_STEPS = (np.arange(_PATCH) - (_PATCH - 1) / 2) * _PATCH_SPACING
_GRID = (_STEPS + 1j * _STEPS[:, None]).ravel()
_CENTROID = _GRID * np.exp(-((np.abs(_GRID) / 6) ** 2))
_BASIS = _cosine_basis()
