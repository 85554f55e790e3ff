"""Lay one picture over another: their corners propose an alignment, and their pixels say how well it fits."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from vendimia.images.keypoints import GREY_SCALE, MIRROR, SIDE, Sketch

MIN_POINTS = 8
_MIN_COSINE = 0.7
_TURN_TOLERANCE = 20  # in 256ths of a turn
_PLACE_TOLERANCE = 2.5
_MAX_ZOOM, _MAX_STRETCH = 3, 2
_MIN_OVERLAP = 0.25  # of each picture
_MIN_MOVE = 0.05  # of the side
_FINE, _COARSE = 0.8, 3.0  # the detail that is compared lies between Gaussian blurs of these widths
_ROUGH = (0.08, 0.4)  # a difference in this range may be due to the alignment
_BLACK, _MAX_FILL = 16, 0.15  # a grey level, and the share of the picture in one corner
_WINDOW = (7, 7)
_FLAT = 0.1  # a window with less than this share of the mean energy of detail has little say


@dataclass(frozen=True, kw_only=True)
class Match:
    """A difference is 0 where the detail is the same, whatever its contrast, and about 1 where it is unrelated."""

    points: int
    mirrored: bool
    moved: bool  # turned, shifted, zoomed or mirrored
    difference: float  # over all that both pictures show
    worst_difference: float  # in one small window


def match(first: bytes, second: bytes) -> Match | None:
    """The best fit of two results of `keypoints`, or None if they do not align."""
    a, b = map(Sketch.read, sorted((first, second)))
    if min(len(a.places), len(b.places)) < MIN_POINTS:
        return None
    fits = [fit for mirrored in (False, True) if (fit := _fit(a, b, mirrored))]
    return min(fits, key=lambda fit: fit.difference, default=None)


def _fit(a: Sketch, b: Sketch, mirrored: bool) -> Match | None:
    ours, theirs = _corresponding(a, b, mirrored)
    if len(ours) < MIN_POINTS:
        return None
    # OpenCV's RANSAC seeds its own generator, the same for every call.
    affine, inliers = cv2.estimateAffine2D(
        a.places[ours], b.places[theirs], ransacReprojThreshold=_PLACE_TOLERANCE, maxIters=200, refineIters=3
    )
    if affine is None or inliers.sum() < MIN_POINTS or not _is_plausible(affine[:, :2], mirrored):
        return None
    if abs(np.linalg.det(affine[:, :2])) < 1:  # enlarge the wider view, as shrinking the other would alias
        a, b, affine = b, a, cv2.invertAffineTransform(affine)
    wide, close, warp = a.grey(), b.grey(), _between_greys(affine)
    if (differences := _differences(wide, close, warp)) is None:
        return None
    if _ROUGH[0] < differences[0] < _ROUGH[1]:
        differences = min(differences, _differences(wide, close, _refined(wide, close, warp)) or differences)
    shifts = (affine - np.eye(2, 3)) @ np.array([[0, SIDE, 0, SIDE], [0, 0, SIDE, SIDE], [1, 1, 1, 1]])
    return Match(
        points=int(inliers.sum()),
        mirrored=mirrored,
        moved=bool(np.abs(shifts).max() > _MIN_MOVE * SIDE),
        difference=round(differences[0], 3),
        worst_difference=round(differences[1], 3),
    )


def _corresponding(a: Sketch, b: Sketch, mirrored: bool) -> tuple[NDArray, NDArray]:
    """Indices of the corners that are each other's best match, and that agree on how far the picture was turned."""
    others = b.descriptors * MIRROR if mirrored else b.descriptors
    products = a.descriptors.astype(np.float32) @ others.astype(np.float32).T
    ours, best = np.arange(len(products)), products.argmax(axis=1)
    ours = ours[(products.argmax(axis=0)[best] == ours) & (products[ours, best] > _MIN_COSINE * 127**2)]
    if len(ours):
        # Bytes wrap round, as angles do.
        turns = b.angles[best[ours]] + a.angles[ours] if mirrored else b.angles[best[ours]] - a.angles[ours]
        agree = turns[:, None] - turns + np.uint8(_TURN_TOLERANCE) <= 2 * _TURN_TOLERANCE
        ours = ours[agree[agree.sum(axis=1).argmax()]]
    return ours, best[ours]


def _is_plausible(linear: NDArray, mirrored: bool) -> bool:
    if not np.isfinite(linear).all() or (np.linalg.det(linear) < 0) != mirrored:
        return False
    large, small = np.linalg.svd(linear, compute_uv=False)
    return bool(small > 1 / _MAX_ZOOM and large < min(_MAX_ZOOM, _MAX_STRETCH * small))


def _between_greys(affine: NDArray) -> NDArray:
    linear = affine[:, :2]
    centring = (1 / GREY_SCALE - 1) / 2  # where the grey copy's first pixel lies
    return np.column_stack([linear, (affine[:, 2] + (linear.sum(axis=1) - 1) * centring) * GREY_SCALE])


def _refined(wide: NDArray, close: NDArray, warp: NDArray) -> NDArray:
    """Align the pixels themselves (Evangelidis and Psarakis 2008): bunched corners fit the rest only roughly."""
    start = cv2.invertAffineTransform(warp).astype(np.float32)
    try:
        _, inverse = cv2.findTransformECC(
            close, wide, start, cv2.MOTION_AFFINE, (cv2.TERM_CRITERIA_COUNT, 4, 0), None, 3
        )
    except cv2.error:  # it diverged
        return warp
    return cv2.invertAffineTransform(inverse)


def _differences(wide: NDArray, close: NDArray, warp: NDArray) -> tuple[float, float] | None:
    """The mean and the worst local difference in detail, or None if the pictures overlap too little."""
    size = close.shape[::-1]
    inside = cv2.warpAffine(_shown(wide), warp, size, flags=cv2.INTER_NEAREST) * _shown(close)
    inside = cv2.erode(inside, None, borderValue=0)
    if inside.sum() <= _MIN_OVERLAP * max(close.size, wide.size * abs(np.linalg.det(warp[:, :2]))):
        return None
    layers = cv2.merge(
        [cv2.warpAffine(wide, warp, size, borderMode=cv2.BORDER_REPLICATE) * inside, close * inside, inside]
    )
    # Dividing by the blurred mask keeps what lies outside the overlap out of it.
    fine, coarse = (cv2.GaussianBlur(layers, (0, 0), width) for width in (_FINE, _COARSE))
    x, y = ((fine[..., k] / (fine[..., 2] + 1e-6) - coarse[..., k] / (coarse[..., 2] + 1e-6)) * inside for k in (0, 1))
    shared = inside > 0
    if min(contrasts := (x[shared].std(), y[shared].std())) < 0.1:
        return None
    x, y = x / contrasts[0], y / contrasts[1]
    error, energy = (cv2.blur(values, _WINDOW)[shared] for values in ((x - y) ** 2, x**2 + y**2))
    local = error / (energy + _FLAT)
    return float(local.sum() / (energy / (energy + _FLAT)).sum()), float(local.max())


def _shown(grey: NDArray) -> NDArray[np.float32]:
    """1, but 0 on and beside the black wedges that turning a picture leaves in its corners."""
    rows, columns = [0, 0, -1, -1], [0, -1, 0, -1]
    if (grey[rows, columns] > _BLACK).all():
        return np.ones_like(grey)
    _, regions = cv2.connectedComponents((grey <= _BLACK).astype(np.uint8))
    is_fill = np.zeros(regions.max() + 1, bool)
    is_fill[regions[rows, columns]] = True
    is_fill &= np.bincount(regions.ravel()) < _MAX_FILL * grey.size
    is_fill[0] = False  # all that is not black
    return cv2.erode((~is_fill[regions]).astype(np.float32), None)
