"""The description of a backbone and of the way a picture reaches it."""

from collections.abc import Callable
from typing import Literal

from PIL import Image

from vendimia.config.schema import Filter, Settings
from vendimia.images.preprocess import Pixels, crop, filtered, pad
from vendimia.images.rendering import Rendering

OPEN_CLIP_FILE, VOCABULARY = "open_clip_model.safetensors", "text.token_embedding.weight"
# Weights that come from the repository with both towers, which more mirrors have. The text tower reads classes' names.
OPEN_CLIP = {"vit_base_patch16_siglip_224.v2_webli": "timm/ViT-B-16-SigLIP2"}


class BackboneSpec(Settings):
    architecture: str
    size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    filters: list[Filter] = []
    fit: Literal["pad", "crop"] = "pad"
    # Bundles of format 1 do not store these three, so the defaults must never change.
    bound: int = 448 * 448  # the largest area of a decoded picture
    max_aspect: float = 2.0  # `pad` squeezes a longer picture
    rendering: Rendering = Rendering(version=1)
    pooling: str = "own"
    precision: str = "fp32"
    # Set when the last layers were tuned on cached activations: they run as a second graph, the tail.
    tail_layers: int | None = None

    def pooled(self, width: int) -> int:
        """How many values at the front of an embedding of this width are the backbone's own pooled output."""
        return width // 3 if self.pooling == "layers" else width

    def pixels(self, image: Image.Image, augment: Callable[[Pixels], Pixels] | None = None) -> Pixels:
        """The one way from a decoded picture to a network's input."""
        return self.finish(self.square(image), augment)

    def square(self, image: Image.Image) -> Pixels:
        return crop(image, self.size) if self.fit == "crop" else pad(image, self.size, self.max_aspect)

    def finish(self, square: Pixels, augment: Callable[[Pixels], Pixels] | None = None) -> Pixels:
        return filtered(augment(square) if augment else square, self.filters)
