import contextlib
import io
import struct
import time
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from vendimia.config.schema import Candidate
from vendimia.data.synthetic import draw_leaf
from vendimia.images.decode import BOUND, Unreadable, decode, read, restored, storable
from vendimia.images.preprocess import pad
from vendimia.images.rendering import LATEST
from vendimia.training.weights import spec_of


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def gap(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF"])
def test_every_format_is_known_by_its_content(kind):
    leaf = draw_leaf("rot", 1)
    assert gap(decode(encoded(leaf, kind)), leaf) < 6


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_a_photo_taken_sideways_is_upright(kind):
    leaf = draw_leaf("rot", 1).resize((96, 64))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = decode(encoded(leaf.transpose(Image.Transpose.ROTATE_90), kind, exif=exif.tobytes()))
    assert upright.size == leaf.size
    assert gap(upright, leaf) < 6


@pytest.mark.parametrize("inks", [["black"], ["white"], ["black", "white"]])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_logo_on_transparency_stays_visible(inks, mode):
    logo = Image.new("RGBA", (60, 60), (0, 0, 0, 0) if inks[0] == "black" else (255, 255, 255, 0))
    for index, ink in enumerate(inks):
        ImageDraw.Draw(logo).rectangle((10 + 20 * index, 10, 29 + 20 * index, 50), ink)
    shown = np.asarray(decode(encoded(logo.convert(mode))).convert("L"), int)
    for index in range(len(inks)):
        assert abs(shown[30, 20 + 20 * index] - shown[2, 2]) > 100


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("CMYK", (9, 9), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("CMYK", (9, 9), (255, 0, 255, 0)), "TIFF", (0, 255, 0)),
        (Image.new("RGB", (9, 9), (0, 0, 255)).convert("P"), "PNG", (0, 0, 255)),
        (Image.new("L", (9, 9), 90), "JPEG", (90, 90, 90)),
        (Image.new("1", (9, 9), 1), "PNG", (255, 255, 255)),
        (Image.fromarray(np.full((9, 9), 32896, np.uint16)), "PNG", (128, 128, 128)),
        (Image.fromarray(np.full((9, 9), 16448, np.uint16)), "TIFF", (64, 64, 64)),
        (Image.fromarray(np.full((9, 9), 2048, np.uint16)), "TIFF", (128, 128, 128)),
        (Image.fromarray(np.full((9, 9), 0.5, np.float32)), "TIFF", (128, 128, 128)),
    ],
)
def test_colours_and_range(image, kind, colour):
    assert decode(encoded(image, kind)).getpixel((4, 4)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("size", [(6000, 200), (200, 6000)])
def test_a_subject_at_the_end_of_a_long_picture_is_kept(size):
    strip = Image.new("RGB", size, "white")
    strip.paste("red", (0, 0, 200, 200))
    pixels = pad(decode(encoded(strip)), 224)
    assert ((pixels[..., 0] > 200) & (pixels[..., 1] < 60)).sum() > 500


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not a picture"),
        *((encoded(draw_leaf("rot", 1), kind)[:-400], "truncated|not a picture") for kind in ("JPEG", "PNG", "HEIF")),
    ],
    ids=["empty", "page", "jpeg", "png", "heif"],
)
def test_a_bad_file_gives_its_reason_and_no_picture(data, reason):
    with pytest.raises(Unreadable, match=reason):
        decode(data)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("size", [(96, 96), (1500, 1000)])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(options, size):
    data = encoded(draw_leaf("rot", 1).resize(size), "JPEG", **options)
    assert decode(data[:-2]) == decode(data[:-1]) == decode(data)
    for cut in (len(data) // 2, data.rfind(b"\xff\xd1") if "restart_marker_rows" in options else len(data) // 4):
        with pytest.raises(Unreadable, match="truncated"):
            decode(data[:cut])


@pytest.mark.parametrize("progressive", [False, True])
def test_no_other_cut_of_a_jpeg_passes_with_other_pixels(progressive):
    data = encoded(draw_leaf("rot", 1, 48), "JPEG", progressive=progressive)
    for cut in range(len(data)):
        with contextlib.suppress(Unreadable):
            assert decode(data[:cut]) == decode(data)


@pytest.mark.parametrize("side", [16_000, 100_000])
def test_too_many_pixels_are_refused_before_decoding(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    data = encoded(Image.new("RGB", (1, 1)))
    started = time.monotonic()
    with pytest.raises(Unreadable, match="250 megapixels"):
        decode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert time.monotonic() - started < 2


@given(st.integers(1, 1300), st.integers(1, 700), st.sampled_from(["JPEG", "PNG"]))
def test_a_shard_holds_exactly_what_predict_decodes(width, height, kind):
    data = encoded(draw_leaf("rot", 2).resize((width, height)), kind, compress_level=1)
    image = decode(data)
    assert image.width * image.height <= BOUND
    assert np.array_equal(LATEST(restored(storable(data, read(data)))), image)


@given(
    st.sampled_from(["JPEG", "PNG", "GIF", "TIFF", "BMP", "WEBP"]),
    st.integers(0, 300),
    st.binary(min_size=1, max_size=3),
)
def test_a_corrupted_file_is_a_picture_or_unreadable(kind, at, noise):
    data = bytearray(encoded(draw_leaf("rot", 1, 24), kind))
    data[at : at + len(noise)] = noise
    try:
        mode = decode(bytes(data)).mode
    except Unreadable:
        mode = "RGB"
    assert mode == "RGB"


def test_squashing_fills_the_square():
    strip = Image.new("RGB", (90, 30), "white")
    strip.paste("red", (0, 0, 30, 30))
    square = spec_of(Candidate(architecture="logo-cnn", pretrained=False, size=30, fit="squash")).square(strip)
    assert (square[:, :8] == (255, 0, 0)).all()
    assert (square[:, 12:] == 255).all()
