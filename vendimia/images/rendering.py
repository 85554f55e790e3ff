"""From a file's own values to the 8-bit sRGB that a network sees."""

import functools
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from vendimia.config.schema import Settings
from vendimia.images.levels import Range, to_eight_bits, to_eight_bits_by_type

# An upright, bounded picture: RGB with its profile in `info`, or samples of over 8 bits, shaped (H, W) or (H, W, 3).
Raw = Image.Image | NDArray
PROFILE = "icc_profile"


class Rendering(Settings):
    """A bundle keeps the one that it was trained with."""

    version: int = 2  # 1 ignores RGB and grey profiles, and scales deep pictures by their type
    levels: dict[str, Range] = {}

    def __call__(self, raw: Raw) -> Image.Image:
        if not isinstance(raw, Image.Image):
            values = to_eight_bits_by_type(raw) if self.version == 1 else to_eight_bits(raw, self.levels)
            return Image.fromarray(values).convert("RGB")
        image = to_srgb(raw) if self.version > 1 else raw
        image = image.copy() if image is raw and raw.info else image
        image.info = {}
        return image


LATEST = Rendering()


def to_srgb(image: Image.Image) -> Image.Image:
    transform = _transform(image.info[PROFILE]) if image.info.get(PROFILE) else None
    if transform is None or (transform.input_mode == "CMYK") != (image.mode == "CMYK"):
        return image
    if transform.input_mode == "L" and np.ptp(np.asarray(image), axis=2).any():  # a grey profile on a colour picture
        return image
    return transform.apply(image if image.mode == transform.input_mode else image.convert(transform.input_mode))


@functools.lru_cache(maxsize=32)
def _transform(data: bytes) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a broken profile, which does not make the pixels unreadable."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
        mode = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}[profile.profile.xcolor_space.strip()]
        if (profile.profile.profile_description or "").startswith("sRGB IEC"):
            return None
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):
        return None
