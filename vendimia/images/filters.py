"""The grape study's filters: cross-correlation with zero padding, on OpenCV."""

import zlib
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray

from vendimia.config.schema import Filter

Pixels = NDArray[np.uint8]
Values = NDArray[np.float32]

# The kernels for x and y.
GRADIENTS = {
    "roberts": ([[1, 0], [0, -1]], [[0, 1], [-1, 0]]),
    "sobel": ([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]], [[-1, -2, -1], [0, 0, 0], [1, 2, 1]]),
    "prewitt": ([[-1, 0, 1]] * 3, [[-1, -1, -1], [0, 0, 0], [1, 1, 1]]),
}
LAPLACIAN = [[0, 1, 0], [1, -4, 1], [0, 1, 0]]


def _correlate(values: Values, kernel: object) -> Values:
    return cv2.filter2D(values, -1, np.asarray(kernel, np.float32), borderType=cv2.BORDER_CONSTANT)


def _smooth(values: Values, weights: NDArray[np.float64]) -> Values:
    return _correlate(values, weights / weights.sum())


def _mean(values: Values, spec: Filter) -> Values:
    return _smooth(values, np.ones((spec.size, spec.size)))


def _weighted_mean(values: Values, spec: Filter) -> Values:
    weights = np.ones((spec.size, spec.size))
    weights[spec.size // 2, spec.size // 2] = 2
    return _smooth(values, weights)


def _gaussian(values: Values, spec: Filter) -> Values:
    # Without a sigma, OpenCV derives one from the size, and gives [1 2 1]/4 at size 3.
    line = cv2.getGaussianKernel(spec.size, spec.sigma or 0)
    return _smooth(values, line @ line.T)


def _extreme(operation: Callable[..., Values], values: Values, spec: Filter) -> Values:
    window = np.ones((spec.size, spec.size), np.uint8)
    return operation(values, window, borderType=cv2.BORDER_CONSTANT, borderValue=(0, 0, 0))


def _edges(kernels: list[object], values: Values, spec: Filter) -> Values:
    grey = cv2.cvtColor(values, cv2.COLOR_RGB2GRAY)
    responses = [_correlate(grey, kernel) for kernel in kernels]
    strength = np.linalg.norm(responses, ord=2 if spec.magnitude == "euclidean" else 1, axis=0)
    if spec.scale:
        strength = cv2.normalize(strength, None, 0, 255, cv2.NORM_MINMAX)
    return np.dstack([strength] * 3)


def _generator(values: Values, spec: Filter) -> np.random.Generator:
    """Seeded by the picture, so that training and prediction add the same noise to it."""
    return np.random.default_rng([spec.seed, zlib.crc32(values.tobytes())])


def _salt_and_pepper(values: Values, spec: Filter) -> Values:
    draw = _generator(values, spec).random((*values.shape[:2], 1))
    return np.where(draw < spec.amount / 2, 0, np.where(draw < spec.amount, 255, values))


def _gaussian_noise(values: Values, spec: Filter) -> Values:
    return values + _generator(values, spec).normal(0, spec.sigma or 25, values.shape).astype(np.float32)


FILTERS: dict[str, Callable[[Values, Filter], Values]] = {
    "mean": _mean,
    "weighted-mean": _weighted_mean,
    "gaussian": _gaussian,
    "minimum": partial(_extreme, cv2.erode),
    "maximum": partial(_extreme, cv2.dilate),
    **{
        name + suffix: partial(_edges, kernels)
        for name, (x, y) in GRADIENTS.items()
        for suffix, kernels in (("", list[object]([x, y])), ("-x", list[object]([x])), ("-y", list[object]([y])))
    },
    "laplacian": partial(_edges, [LAPLACIAN]),
    "salt-and-pepper": _salt_and_pepper,
    "gaussian-noise": _gaussian_noise,
}


def apply_filter(pixels: Pixels, spec: Filter) -> Pixels:
    """Filter an RGB picture. Edge filters return their grey result in all three channels."""
    return np.clip(np.rint(FILTERS[spec.name](pixels.astype(np.float32), spec)), 0, 255).astype(np.uint8)
