"""The one decoder. Training and prediction both see a file through `decode`."""

import io
import math
import warnings
from contextlib import AbstractContextManager, closing, nullcontext, suppress

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import AvifImagePlugin, Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TILELENGTH, TILEWIDTH, TiffImageFile

from vendimia.images import deep_colour, jpeg
from vendimia.images.levels import to_eight_bits_by_type
from vendimia.images.rendering import LATEST, PROFILE, Raw, Rendering, to_srgb
from vendimia.parallel import Quota, cores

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
UNKNOWN_FORMAT = "not a picture in a known format"
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError)

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
AvifImagePlugin.DEFAULT_MAX_THREADS = cores()  # Pillow counts the host's, whatever a container's limit
# glibc keeps freed blocks of up to 32 MiB for the thread that used them, and gives larger ones back.
Image.core.set_block_size(64 * 2**20)
warnings.filterwarnings("ignore", module="PIL")  # about odd metadata, and about a size that `decode` refuses

_memory = Quota(100)  # in per cent of those limits, for all of the process's threads


class Unreadable(Exception):
    """The message is the reason, fit to follow 'unreadable: '."""


def is_too_many_pixels(reason: str) -> bool:
    """Whether this reason of an `Unreadable` is a picture's size, and not its content."""
    return reason.startswith("more than ")


def decode(data: bytes, bound: int = BOUND, rendering: Rendering = LATEST) -> Image.Image:
    """An upright sRGB picture of at most `bound` pixels, whatever the file's name says."""
    return rendering(read(data, bound, rendering.version))


def read(data: bytes, bound: int = BOUND, version: int = LATEST.version) -> Raw:
    """The part of `decode` that is the same for every data set."""
    if not data:
        raise Unreadable("empty file")
    if len(data) > MAX_BYTES:
        raise Unreadable(TOO_LARGE)
    _percent(_gif_canvas(data), MAX_DECODED)
    try:
        return _opened(data, bound, version)
    except UnidentifiedImageError:
        raise Unreadable(UNKNOWN_FORMAT) from None
    except Image.DecompressionBombError:
        raise Unreadable(f"more than {MAX_PIXELS // 10**6} megapixels") from None
    except _DAMAGE as error:
        reason = f"damaged or truncated ({str(error).strip()})"
    if data.startswith(jpeg.START) and "file is truncated" in reason and (whole := _unterminated(data, bound, version)):
        return whole
    raise Unreadable(reason)


def _gif_canvas(data: bytes) -> int:
    """Pillow may fill a canvas of the size in the header as it opens a GIF."""
    return int.from_bytes(data[6:8], "little") * int.from_bytes(data[8:10], "little") if data.startswith(b"GIF8") else 0


def normalise(image: Image.Image, bound: int = BOUND, rendering: Rendering = LATEST) -> Image.Image:
    """Like `decode`, for a caller's PIL image, which is left as it is."""
    with _room_for(image) if image.format else nullcontext():  # one without a format is in memory already
        return rendering(_bounded(ImageOps.exif_transpose(image), bound, rendering.version))


def _opened(data: bytes, bound: int, version: int) -> Raw:
    if version > 1 and (size := deep_colour.size_of(data)):
        with _holding(max(size), _percent(math.prod(size), MAX_DECODED)):
            return _bounded_samples(deep_colour.samples(data), bound)
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    pixels = image.width * image.height
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError
    is_large_jpeg = isinstance(image, JpegImageFile) and pixels > BOUND
    buffered = _percent(pixels, MAX_MULTI_SCAN_JPEG) if is_large_jpeg and jpeg.is_multi_scan(data) else 0
    image.draft(None, _within(bound, image.size))  # JPEG decodes faster at a reduced size
    with _room_for(image, buffered), closing(image):
        ImageOps.exif_transpose(image, in_place=True)
        return _bounded(image, bound, version)


def _unterminated(data: bytes, bound: int, version: int) -> Image.Image | None:
    """A JPEG that lacks only its end marker: whatever bytes follow it, the picture is the same."""
    with suppress(OSError, SyntaxError, ValueError):
        if not jpeg.has_every_scan(data):
            return None
        # With the marker, libjpeg fills in missing rows. A progressive picture has none to show without it.
        data, marker = data.removesuffix(jpeg.END[:1]), jpeg.END if jpeg.is_multi_scan(data) else b""
        first, second = (_opened(data + filler * 32 + marker, bound, version) for filler in (b"\x00", b"\xaa"))
        if isinstance(first, Image.Image) and first == second:
            return first
    return None


def _room_for(image: Image.Image, buffered: int = 0) -> AbstractContextManager[None]:
    """Refuse a picture that is too large to decode, or wait until other threads leave memory for it."""
    pixels = image.width * image.height
    if isinstance(image, TiffImageFile):  # a tile is decoded whole, even one that is larger than the picture
        tile = [image.tag_v2.get(side) for side in (TILEWIDTH, TILELENGTH)]
        pixels = max(pixels, math.prod(side for side in tile if isinstance(side, int)))
    percent = max(buffered, _percent(pixels, MAX_DECODED_BY_FORMAT.get(image.format or "", MAX_DECODED)))
    return _holding(max(image.size), percent)


def _holding(side: int, percent: int) -> AbstractContextManager[None]:
    if side > MAX_SIDE:
        raise Unreadable(f"more than {MAX_SIDE:,} pixels long")
    # Training's pictures are all under 1%, so its forked loaders never touch the quota's locks.
    return _memory.holding(percent) if percent else nullcontext()


def _percent(pixels: int, megapixels: int) -> int:
    """The share of a limit that a picture takes. Past the limit it is unreadable."""
    if pixels > megapixels * 10**6:
        raise Unreadable(f"more than {megapixels} megapixels")
    return pixels // (megapixels * 10**4)


def _bounded(image: Image.Image, bound: int, version: int) -> Raw:
    if image.mode.startswith(("I", "F")):
        if version > 1:
            return _bounded_samples(np.asarray(image), bound)
        image = Image.fromarray(to_eight_bits_by_type(np.asarray(image)))
    profile = image.info.get(PROFILE) if image.mode not in ("CMYK", "LAB") else None
    if image.mode == "CMYK":
        image = to_srgb(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode != mode:  # or `convert` would copy it at full size
        image = image.convert(mode)
    if image.width * image.height > bound:
        image = image.resize(_within(bound, image.size), Image.Resampling.BICUBIC, reducing_gap=3.0)
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, _backdrop(image)), image)
    image = image.convert("RGB")
    image.info = {PROFILE: profile} if isinstance(profile, bytes) else {}
    return image


def _bounded_samples(values: NDArray, bound: int) -> NDArray:
    kind = values.dtype.newbyteorder("=")
    if kind.kind == "f":
        values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
        kind = values.dtype
    if values.shape[0] * values.shape[1] > bound:
        import cv2  # slow to import

        resizable = values.astype(kind if kind.itemsize == 2 else np.float32, copy=False)
        values = cv2.resize(resizable, _within(bound, (values.shape[1], values.shape[0])), interpolation=cv2.INTER_AREA)
    return values.astype(kind, copy=False)


def storable(data: bytes, raw: Raw) -> bytes:
    """Bytes from which `restored` gives exactly `raw`: the file's own, unless the picture was shrunk or bloated."""
    buffer = io.BytesIO()
    if not isinstance(raw, Image.Image):
        np.save(buffer, raw)
        return buffer.getvalue()
    width, height = Image.open(io.BytesIO(data), formats=FORMATS).size
    if width * height <= BOUND and len(data) <= 4 * width * height + 4096:
        return data
    # Pillow refuses to read a PNG with a profile of over a megabyte.
    raw.save(buffer, "TIFF" if len(raw.info.get(PROFILE, b"")) > 2**19 else "PNG", compress_level=1)
    return buffer.getvalue()


def restored(stored: bytes) -> Raw:
    return np.load(io.BytesIO(stored)) if stored.startswith(np.lib.format.MAGIC_PREFIX) else read(stored)


def _within(bound: int, size: tuple[int, int]) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(bound / (size[0] * size[1])))
    width, height = (max(1, int(side * scale)) for side in size)
    return min(width, bound // height or 1), min(height, bound)


def _backdrop(image: Image.Image) -> str:
    """A colour against which the picture's opaque part shows."""
    brightness = np.asarray(image.convert("L"))
    opacity = np.asarray(image.getchannel("A"), dtype=np.float32)
    light, dark = (opacity[part].sum() / max(float(opacity.sum()), 1) for part in (brightness > 225, brightness < 40))
    if light < 0.25:
        return "white"
    return "black" if dark < 0.1 else "gray"
