"""The description of a backbone and of the way a picture reaches it."""

from collections.abc import Callable

from PIL import Image

from vendimia.config.schema import Filter, Settings
from vendimia.images.preprocess import FITS, Pixels, filtered


class BackboneSpec(Settings):
    architecture: str
    size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    filters: list[Filter] = []
    fit: str = "pad"
    pooling: str = "own"
    precision: str = "fp32"
    # Set when the last layers were tuned on cached activations: they run as a second graph, the tail.
    tail_layers: int | None = None

    def pixels(self, image: Image.Image, augment: Callable[[Pixels], Pixels] | None = None) -> Pixels:
        """The one way from a decoded picture to a network's input."""
        return self.finish(self.square(image), augment)

    def square(self, image: Image.Image) -> Pixels:
        return FITS[self.fit](image, self.size)

    def finish(self, square: Pixels, augment: Callable[[Pixels], Pixels] | None = None) -> Pixels:
        return filtered(augment(square) if augment else square, self.filters)
