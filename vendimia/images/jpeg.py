"""What a JPEG's scan headers tell."""

import io
import re

from PIL.JpegImagePlugin import JpegImageFile

START, END = b"\xff\xd8", b"\xff\xd9"
_SCAN = b"\xff\xda"
# The number of channels, their tables, the first and last coefficient, and the bit positions.
_SCAN_HEADER = re.compile(b"|".join(_SCAN + b"..(\\x%02x).{%d}(.)(.)(.)" % (n, 2 * n) for n in (1, 2, 3, 4)), re.DOTALL)


def _past_first_header(jpeg: bytes) -> tuple[JpegImageFile, int]:
    # Unlike `Image.open`, which rewinds a camera's multi-picture file, this stops just past the first scan's header.
    return JpegImageFile(stream := io.BytesIO(jpeg)), stream.tell()


def is_multi_scan(jpeg: bytes) -> bool:
    """Whether libjpeg will buffer the whole picture's coefficients, however small a size it decodes at."""
    image, position = _past_first_header(jpeg)
    has_every_channel = jpeg.startswith(_SCAN, position - 8 - 2 * image.layers)  # by that header's length
    return "progressive" in image.info or not has_every_channel


def has_every_scan(jpeg: bytes) -> bool:
    """Whether the scans that have begun reach the last bit of each channel's 64 coefficients."""
    image, position = _past_first_header(jpeg)
    headers = _SCAN_HEADER.finditer(jpeg, jpeg.rindex(_SCAN, 0, position))
    scans = (b"".join(filter(None, header.groups())) for header in headers)
    return sum(n * (last - first + 1) for n, first, last, bits in scans if not bits & 0x0F) >= 64 * image.layers
