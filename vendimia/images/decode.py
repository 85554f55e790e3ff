"""The one decoder. Training and prediction both see a file through `decode`."""

import io
import math
import warnings
from contextlib import AbstractContextManager, closing, nullcontext

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TILELENGTH, TILEWIDTH, TiffImageFile

from vendimia.parallel import Quota

MAX_PIXELS = 250_000_000  # which only a picture that decodes at a reduced size can reach
# The megapixels that may be in memory at once. Each limit is about 1 GB at the format's worst.
MAX_DECODED = 65
MAX_DECODED_BY_FORMAT = {"WEBP": 50, "AVIF": 50}
MAX_MULTI_SCAN_JPEG = 110
MAX_SIDE = 1_000_000  # a row costs Pillow as much as several pixels
MAX_BYTES = 512 * 2**20
# Pictures are kept at this area at most. A bound on the longer side would leave a panorama a few
# pixels high.
BOUND = 448 * 448
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")
TOO_LARGE = f"larger than {MAX_BYTES // 2**20} MiB"

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
# glibc keeps freed blocks of up to 32 MiB for the thread that used them, and gives larger ones back.
Image.core.set_block_size(64 * 2**20)
warnings.filterwarnings("ignore", module="PIL")  # about odd metadata, and about a size that `decode` refuses

_memory = Quota(100)  # in per cent of those limits, for all of the process's threads


class Unreadable(Exception):
    """The message is the reason, fit to follow 'unreadable: '."""


def decode(data: bytes, bound: int = BOUND) -> Image.Image:
    """An upright RGB picture of at most `bound` pixels, whatever the file's name says."""
    if not data:
        raise Unreadable("empty file")
    if len(data) > MAX_BYTES:
        raise Unreadable(TOO_LARGE)
    if data.startswith(b"GIF8"):  # Pillow may fill a canvas of the size in the header as it opens one
        _percent(int.from_bytes(data[6:8], "little") * int.from_bytes(data[8:10], "little"), MAX_DECODED)
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        pixels = image.width * image.height
        if pixels > MAX_PIXELS:
            raise Image.DecompressionBombError
        is_large_jpeg = isinstance(image, JpegImageFile) and pixels > BOUND
        buffered = _percent(pixels, MAX_MULTI_SCAN_JPEG) if is_large_jpeg and _is_multi_scan(data) else 0
        image.draft(None, _within(bound, image.size))  # JPEG decodes faster at a reduced size
        with _room_for(image, buffered), closing(image):
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image, bound)
    except UnidentifiedImageError:
        raise Unreadable("not a picture in a known format") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"more than {MAX_PIXELS // 10**6} megapixels") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise Unreadable(f"damaged or truncated ({str(error).strip()})") from None


def normalise(image: Image.Image, bound: int = BOUND) -> Image.Image:
    """Like `decode`, for a caller's PIL image, which is left as it is."""
    with _room_for(image) if image.format else nullcontext():  # one without a format is in memory already
        return _to_rgb(ImageOps.exif_transpose(image), bound)


def _is_multi_scan(jpeg: bytes) -> bool:
    """Whether libjpeg will buffer the whole picture's coefficients, however small a size it decodes at."""
    # Unlike `Image.open`, which rewinds a camera's multi-picture file, this stops just past the first scan's header.
    image = JpegImageFile(stream := io.BytesIO(jpeg))
    has_every_channel = jpeg.startswith(b"\xff\xda", stream.tell() - 8 - 2 * image.layers)  # by that header's length
    return "progressive" in image.info or not has_every_channel


def _room_for(image: Image.Image, buffered: int = 0) -> AbstractContextManager[None]:
    """Refuse a picture that is too large to decode, or wait until other threads leave memory for it."""
    if max(image.size) > MAX_SIDE:
        raise Unreadable(f"more than {MAX_SIDE:,} pixels long")
    pixels = image.width * image.height
    if isinstance(image, TiffImageFile):  # a tile is decoded whole, even one that is larger than the picture
        tile = [image.tag_v2.get(side) for side in (TILEWIDTH, TILELENGTH)]
        pixels = max(pixels, math.prod(side for side in tile if isinstance(side, int)))
    percent = max(buffered, _percent(pixels, MAX_DECODED_BY_FORMAT.get(image.format or "", MAX_DECODED)))
    # Training's pictures are all under 1%, so its forked loaders never touch the quota's locks.
    return _memory.holding(percent) if percent else nullcontext()


def _percent(pixels: int, megapixels: int) -> int:
    """The share of a limit that a picture takes. Past the limit it is unreadable."""
    if pixels > megapixels * 10**6:
        raise Unreadable(f"more than {megapixels} megapixels")
    return pixels // (megapixels * 10**4)


def _to_rgb(image: Image.Image, bound: int) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode != mode:  # or `convert` would copy it at full size
        image = image.convert(mode)
    if image.width * image.height > bound:
        image = image.resize(_within(bound, image.size), Image.Resampling.BICUBIC, reducing_gap=3.0)
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, _backdrop(image)), image)
    image = image.convert("RGB")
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


def _within(bound: int, size: tuple[int, int]) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(bound / (size[0] * size[1])))
    width, height = (max(1, int(side * scale)) for side in size)
    return min(width, bound // height or 1), min(height, bound)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.nan_to_num(np.array(image, dtype=np.float32), copy=False)
    top = float(values.max())
    white = 65535 if image.mode.startswith("I;16") or top > 255 else 1 if image.mode == "F" and top <= 1 else 255
    values *= 255 / white
    values += 0.5
    return Image.fromarray(values.clip(0, 255, out=values).astype(np.uint8))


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
