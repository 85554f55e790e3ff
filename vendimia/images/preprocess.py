"""From a decoded picture to the square of pixels that a network takes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from vendimia.config.schema import Filter

Pixels = NDArray[np.uint8]  # (height, width, 3)
MAX_ASPECT = 2


def pad(image: Image.Image, size: int, max_aspect: float = MAX_ASPECT) -> Pixels:
    """Show the whole picture, padded with its border's median colour. Past `max_aspect` it is squeezed."""
    width, height = (max(int(size / max_aspect), round(size * side / max(image.size))) for side in image.size)
    pixels = np.array(image.resize((width, height), Image.Resampling.BICUBIC))
    if width == height == size:
        return pixels
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    square = np.full((size, size, 3), np.median(border, axis=0), np.uint8)
    top, left = (size - height) // 2, (size - width) // 2
    square[top : top + height, left : left + width] = pixels
    return square


def crop(image: Image.Image, size: int) -> Pixels:
    """Show the largest square in the middle, and so a centred subject in more detail."""
    return np.array(ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC))


def filtered(pixels: Pixels, filters: Sequence[Filter]) -> Pixels:
    for spec in filters:
        from vendimia.images.filters import apply_filter  # OpenCV is slow to import, and seldom needed

        pixels = apply_filter(pixels, spec)
    return pixels
