"""When a photo was taken, and with which camera."""

import io
from dataclasses import dataclass
from datetime import UTC, datetime

from PIL import Image
from PIL.ExifTags import IFD, Base

from vendimia.images.decode import FORMATS

_WITH_EXIF = tuple(name for name in FORMATS if name not in ("GIF", "BMP", "PPM"))


@dataclass(frozen=True)
class Capture:
    time: float  # seconds since 1970 by the camera's clock
    camera: str  # make, model and serial number, as far as they are given


def capture_of(data: bytes) -> Capture | None:
    """From the file's EXIF, without decoding its pixels."""
    try:
        with Image.open(io.BytesIO(data), formats=_WITH_EXIF) as image:
            # PNG's own `getexif` decodes the whole picture, in case there is metadata after it.
            exif = Image.Image.getexif(image)
            tags = {**exif, **exif.get_ifd(IFD.Exif)}
        taken = datetime.strptime(_text(tags[Base.DateTimeOriginal])[:19], "%Y:%m:%d %H:%M:%S").replace(tzinfo=UTC)
    except Exception:  # damaged metadata raises nearly anything, and is as good as none
        return None
    fraction = _text(tags.get(Base.SubsecTimeOriginal, ""))
    names = (_text(tags.get(tag, "")) for tag in (Base.Make, Base.Model, Base.BodySerialNumber))
    return Capture(
        taken.timestamp() + float(f"0.{fraction}" if fraction.isdecimal() else 0), " ".join(filter(None, names))
    )


def _text(value: object) -> str:
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return "".join(filter(str.isprintable, text)).strip()
