"""The one decoder. Training and prediction both see a file through `decode`."""

import io
import math
import warnings

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

MAX_PIXELS = 250_000_000
MAX_BYTES = 512 * 2**20
# Pictures are kept at this area at most. A bound on the longer side would leave a panorama a few
# pixels high.
BOUND = 448 * 448
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")
TOO_LARGE = f"larger than {MAX_BYTES // 2**20} MiB"

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module="PIL")  # about odd metadata, and about a size that `decode` refuses


class Unreadable(Exception):
    """The message is the reason, fit to follow 'unreadable: '."""


def decode(data: bytes, *, bounded: bool = True) -> Image.Image:
    """An upright RGB picture, by default within BOUND, whatever the file's name says."""
    if not data:
        raise Unreadable("empty file")
    if len(data) > MAX_BYTES:
        raise Unreadable(TOO_LARGE)
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if bounded:
            image.draft(None, _within_bound(image.size))  # JPEG decodes faster at a reduced size
        return normalise(image, bounded=bounded)
    except UnidentifiedImageError:
        raise Unreadable("not a picture in a known format") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"more than {MAX_PIXELS // 10**6} megapixels") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise Unreadable(f"damaged or truncated ({str(error).strip()})") from None


def normalise(image: Image.Image, *, bounded: bool = True) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if bounded and image.width * image.height > BOUND:
        image = image.resize(_within_bound(image.size), Image.Resampling.BICUBIC, reducing_gap=3.0)
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, _backdrop(image)), image).convert("RGB")
    image.info = {}
    return image


def storable(data: bytes, image: Image.Image) -> bytes:
    """Bytes that decode to exactly `image`: the file's own, unless the picture was shrunk or bloated."""
    width, height = Image.open(io.BytesIO(data), formats=FORMATS).size
    if width * height <= BOUND and len(data) <= 4 * width * height + 4096:
        return data
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _within_bound(size: tuple[int, int]) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(BOUND / (size[0] * size[1])))
    width, height = (max(1, int(side * scale)) for side in size)
    return min(width, BOUND // height or 1), min(height, BOUND)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    top = float(values.max())
    white = 65535 if image.mode.startswith("I;16") or top > 255 else 1 if image.mode == "F" and top <= 1 else 255
    return Image.fromarray(np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8))


def _through_profile(image: Image.Image) -> Image.Image:
    try:
        profile = io.BytesIO(image.info["icc_profile"])
        return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except ImageCms.PyCMSError:  # a broken profile does not make the pixels unreadable
        return image


def _backdrop(image: Image.Image) -> str:
    """A colour against which the picture's opaque part shows."""
    brightness = np.asarray(image.convert("L"))
    opacity = np.asarray(image.getchannel("A"), dtype=np.float32)
    light, dark = (opacity[part].sum() / max(opacity.sum(), 1) for part in (brightness > 225, brightness < 40))
    if light < 0.25:
        return "white"
    return "black" if dark < 0.1 else "gray"
