"""As many distinct pictures as a benchmark needs: each is four quarters of real pictures of its class."""

import random
from pathlib import Path

from common import Row
from PIL import Image

from vendimia.parallel import ordered_map

TILE, SOURCES = 96, 4000
CORNERS = [(x, y) for x in (0, TILE) for y in (0, TILE)]


class Mosaics:
    def __init__(self, rows: list[Row], classes: int | None = None) -> None:
        """With `classes`, the pictures are dealt out to so many made-up ones."""
        self._tiles: dict[str, list[Image.Image]] = {}
        self._labels = []
        for number, row in enumerate(random.Random(0).sample(rows, min(len(rows), SOURCES))):
            with Image.open(row["file"]) as picture:
                square = picture.convert("RGB").resize((2 * TILE, 2 * TILE))
            self._labels.append(label := f"kind-{number % classes:04}" if classes else row["label"])
            self._tiles.setdefault(label, []).extend(square.crop((x, y, x + TILE, y + TILE)) for x, y in CORNERS)

    def write(self, folder: Path, numbers: range) -> Path:
        """As class folders. The same number always gives the same picture."""

        def write_one(number: int) -> None:
            draw, label = random.Random(number), self._labels[number % len(self._labels)]
            mosaic = Image.new("RGB", (2 * TILE, 2 * TILE))
            for corner in CORNERS:
                mosaic.paste(draw.choice(self._tiles[label]).transpose(draw.choice(list(Image.Transpose))), corner)
            mosaic.save(folder / label / f"IMG_{number}.jpg", quality=85)

        for label in self._tiles:
            (folder / label).mkdir(parents=True, exist_ok=True)
        list(ordered_map(write_one, numbers))
        return folder
