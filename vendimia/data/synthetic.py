"""Draw a small imbalanced data set, for the demo and for checks that need pictures."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from vendimia.files import atomic

DEMO = {"healthy": 36, "mildew": 110, "rot": 130, "scorch": 100}
_MARKS = {"healthy": None, "mildew": (235, 235, 225), "rot": (60, 35, 25), "scorch": (225, 140, 30)}


def draw_leaf(label: str, seed: int, size: int = 96) -> Image.Image:
    """A lobed leaf on uneven ground, spotted in its class's colour."""
    rng = np.random.default_rng([seed, *label.encode()])
    ground = Image.fromarray(rng.integers(110, 170, (6, 6, 1), np.uint8).repeat(3, axis=2))
    image = ground.resize((size, size), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    centre, radius, turn = rng.uniform(0.44, 0.56, 2) * size, rng.uniform(0.3, 0.38) * size, rng.uniform(0, 7)

    def point(angle: float, reach: float) -> tuple[float, float]:
        return centre[0] + radius * reach * math.cos(angle), centre[1] + radius * reach * math.sin(angle)

    outline = [point(angle, 1 + 0.16 * math.cos(5 * angle + turn)) for angle in np.linspace(0, 2 * math.pi, 80)]
    pen.polygon(outline, fill=tuple(rng.integers((40, 110, 30), (90, 170, 70)).tolist()))
    if colour := _MARKS.get(label, tuple(np.random.default_rng(list(label.encode())).integers(0, 256, 3).tolist())):
        for _ in range(rng.integers(4, 10)):
            pen.circle(point(rng.uniform(0, 7), rng.uniform(0.1, 0.7)), rng.uniform(0.03, 0.07) * size, colour)
    return image


def draw_set(folder: Path, counts: Mapping[str, int] = DEMO, first: int = 0) -> None:
    for label, count in counts.items():
        for number in range(first, first + count):
            with atomic(folder / label / f"leaf-{number:04}.jpg") as draft:
                draw_leaf(label, number).save(draft, "JPEG", quality=90)
