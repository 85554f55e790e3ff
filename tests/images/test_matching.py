import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from PIL.ExifTags import IFD, Base

from tests.scenes import EDITS, scene
from vendimia.images.capture import Capture, capture_of
from vendimia.images.keypoints import keypoints
from vendimia.images.matching import match


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_copy_fits_its_original(edit):
    original, copy = keypoints(scene(1)), keypoints(EDITS[edit](scene(1)))
    fit = match(original, copy)
    assert fit.difference < 0.1
    assert fit.mirrored == (edit in ("mirrored", "flipped"))
    assert fit.moved == (edit not in ("blurred", "recoloured"))
    assert match(copy, original) == fit


def test_a_shared_emblem_aligns_but_does_not_fit():
    pictures = [scene(1), scene(2)]
    for picture in pictures:
        picture.paste(scene(3).resize((110, 110)), (25, 25))
    assert match(*map(keypoints, pictures)).difference > 0.2


@given(st.sampled_from([1, 2, 9, 300]), st.sampled_from([1, 5, 64, 900]), st.sampled_from([1, 256]))
def test_any_picture_has_a_small_sketch(width, height, levels):
    noise = np.random.default_rng(0).integers(0, levels, (height, width, 3), np.uint8)
    image = Image.fromarray(noise)
    assert len(keypoints(image)) < 7000
    match(keypoints(image), keypoints(ImageOps.mirror(image)))
    assert match(keypoints(image), keypoints(scene(1))) is None


def photo(kind="JPEG", taken="1970:01:02 00:00:01"):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif.update({Base.Make: "Acme\0", Base.Model: "One "})
    exif[IFD.Exif] = {Base.DateTimeOriginal: taken, Base.SubsecTimeOriginal: "25"}
    Image.new("RGB", (16, 16)).save(buffer, kind, exif=exif.tobytes())
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_the_capture_time_and_camera_are_read(kind):
    assert capture_of(photo(kind)) == Capture(86401.25, "Acme One")


def test_missing_or_damaged_metadata_is_no_capture():
    for data in (b"", b"text", photo()[:60], photo(taken="0000:00:00 00:00:00"), photo(taken="")):
        assert capture_of(data) is None
