"""Distinct pictures with detail all over, and the edits that people make to such pictures."""

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps


def scene(seed, size=160):
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(40, 216, (9, 9, 3), np.uint8)).resize((size, size), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    for _ in range(50):
        corners = (rng.random(2) + rng.uniform(-0.13, 0.13, (3, 2))) * size
        pen.polygon(corners.ravel().tolist(), tuple((rng.integers(40, 216) + rng.integers(-25, 26, 3)).tolist()))
    return image


EDITS = {
    "mirrored": ImageOps.mirror,
    "flipped": ImageOps.flip,
    "turned": lambda image: image.rotate(127, Image.Resampling.BICUBIC),
    "cropped": lambda image: ImageEnhance.Brightness(image.crop((30, 10, 150, 130))).enhance(1.2),
    "cropped and turned": lambda image: image.crop((15, 15, 145, 145)).rotate(20, Image.Resampling.BICUBIC),
    "sheared": lambda image: image.transform(image.size, Image.Transform.AFFINE, (1, 0.2, -16, 0, 1, 0)),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1.5)),
    "recoloured": lambda image: Image.merge("RGB", image.split()[::-1]),
}
