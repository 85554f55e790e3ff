"""Colour PNG and TIFF with more than 8 bits a sample, which Pillow cuts to their high byte or cannot open."""

import io
import math
import struct

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

_PNG_RGB_16 = b"\x10\x02"  # the header's bit depth and colour type


def size_of(data: bytes) -> tuple[int, int] | None:
    """The size that decoding takes, or None for any other picture.

    One with transparency or a colour profile is a finished picture that fills its type's range, and is left to Pillow.
    """
    if data.startswith(b"\x89PNG") and data[24:26] == _PNG_RGB_16:
        image = Image.open(io.BytesIO(data), formats=["PNG"])
        return None if image.has_transparency_data or "icc_profile" in image.info else image.size
    if not data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return None
    try:
        tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if data[2] == 43 else 8])
        (stream := io.BytesIO(data)).seek(tags.next)
        tags.load(stream)
        bits, is_float = tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,)), 3 in tags.get(TiffImagePlugin.SAMPLEFORMAT, ())
        is_plain_rgb = tags.get(TiffImagePlugin.SAMPLESPERPIXEL) == 3 and TiffImagePlugin.ICCPROFILE not in tags
        if not (is_plain_rgb and bits[0] > 8) and not (is_float and (len(bits) > 1 or bits[0] == 64)):
            return None
        whole = int(tags[TiffImagePlugin.IMAGEWIDTH]), int(tags[TiffImagePlugin.IMAGELENGTH])
        tile = int(tags.get(TiffImagePlugin.TILEWIDTH, 0)), int(tags.get(TiffImagePlugin.TILELENGTH, 0))
    except (KeyError, TypeError, IndexError, OverflowError, struct.error):  # Pillow will say what is wrong with it
        return None
    width, height = max(whole, tile, key=math.prod)
    return width, height * max(1, sum(bits) // 48)  # wider samples count as more pixels


def samples(data: bytes) -> NDArray:
    """Upright, with shape (H, W, 3) in RGB order, or (H, W)."""
    import cv2  # slow to import

    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    except cv2.error as error:
        raise OSError(error.err) from None
    if values is None:
        raise OSError("its samples cannot be decoded")
    return values[..., 2::-1] if values.ndim == 3 else values
