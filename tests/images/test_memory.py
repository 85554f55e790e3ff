"""What a large picture may cost."""

import io
import re
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.bench import command
from vendimia.data.synthetic import draw_leaf
from vendimia.images.decode import Unreadable, decode, normalise

PEAK = """
import re, sys
from pathlib import Path
from vendimia.images.decode import Unreadable, decode
from vendimia.parallel import ordered_map

def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) // 1000

def outcome(data):
    try:
        return decode(data).getpixel((0, 0))
    except Unreadable as reason:
        return str(reason)

data, threads, before = Path(sys.argv[1]).read_bytes(), int(sys.argv[2]), megabytes("VmRSS")
print(*set(ordered_map(outcome, [data] * threads, threads)), megabytes("VmHWM") - before, sep="|")
"""


def peak(tmp_path, data, threads):
    """The first pixel or the refusal, and the megabytes that it took to decode the file on each thread at once."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    (tmp_path / "picture").write_bytes(data)
    outcome, megabytes = command(sys.executable, "-c", PEAK, tmp_path / "picture", threads).stdout.split("|")
    return outcome, int(megabytes)


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def black_png(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    packer, row = zlib.compressobj(1), bytes(1 + 3 * width)
    pixels = b"".join(packer.compress(row) for _ in range(height)) + packer.flush()
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def claiming(kind, width, height, **options):
    """A small picture whose header says that it is large."""
    data = encoded(Image.new("RGB", (101, 103)), kind, **options)
    if kind == "WEBP":
        return data[:21] + struct.pack("<I", width - 1 | height - 1 << 14) + data[25:]
    if kind == "PPM":
        return data.replace(b"101 103", b"%d %d" % (width, height))
    if kind == "TIFF":
        for tag, old, new in ((256, 101, width), (257, 103, height)):
            data = data.replace(struct.pack("<HHII", tag, 4, 1, old), struct.pack("<HHII", tag, 4, 1, new))
        return data
    layout, order = {"JPEG": (">HH", -1), "GIF": ("<HH", 1), "BMP": ("<II", 1)}.get(kind, (">II", 1))
    data = data.replace(struct.pack(layout, *(101, 103)[::order]), struct.pack(layout, *(width, height)[::order]))
    return data[:29] + struct.pack(">I", zlib.crc32(data[12:29])) + data[33:] if kind == "PNG" else data


@pytest.mark.parametrize(
    ("kind", "options", "side", "limit"),
    [
        *((kind, {}, 8100, 65) for kind in ("PNG", "GIF", "BMP", "TIFF", "PPM")),
        ("WEBP", {"lossless": True}, 7100, 50),
        ("AVIF", {}, 7100, 50),
        ("JPEG", {"progressive": True}, 10_500, 110),
    ],
)
def test_each_format_is_refused_by_its_header_just_past_its_limit(kind, options, side, limit):
    with pytest.raises(Unreadable, match=f"^more than {limit} megapixels$"):
        decode(claiming(kind, side, side, **options))


def test_a_heic_is_refused_past_its_limit():
    data = encoded(Image.new("RGB", (128, 64)), "HEIF").replace(
        struct.pack(">II", 128, 64), struct.pack(">II", 9000, 8000)
    )
    with pytest.raises(Unreadable, match="65 megapixels"):
        decode(data)


def test_a_jpeg_with_a_scan_for_each_channel_costs_as_much_as_a_progressive_one():
    data = claiming("JPEG", 10_500, 10_500)
    one_channel = re.sub(rb"\xff\xda\x00\x0c\x03(..)....", b"\xff\xda\x00\x08\x01\\1", data, flags=re.S)
    with pytest.raises(Unreadable, match="110 megapixels"):
        decode(one_channel)


def test_a_long_strip_and_a_huge_tile_are_refused():
    with pytest.raises(Unreadable, match="1,000,000 pixels long"):
        decode(claiming("PNG", 1, 60_000_000))
    tiff = encoded(Image.new("RGB", (16, 16)), "TIFF", tiffinfo={65_000: 20_000, 65_001: 20_000})
    for spare, tile_side in ((65_000, 322), (65_001, 323)):  # Pillow will not write those tags
        tiff = tiff.replace(struct.pack("<H", spare), struct.pack("<H", tile_side))
    with pytest.raises(Unreadable, match="65 megapixels"):
        decode(tiff)


def test_a_pil_image_that_is_yet_to_be_decoded_has_the_same_limit():
    with pytest.raises(Unreadable, match="65 megapixels"):
        normalise(Image.open(io.BytesIO(claiming("PNG", 8100, 8100))))


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_refusing_249_megapixels_costs_nothing(tmp_path, kind):
    outcome, megabytes = peak(tmp_path, claiming(kind, 15_780, 15_780, disposal=2), threads=1)
    assert outcome == "more than 65 megapixels"
    assert megabytes < 30


def test_four_threads_with_large_pictures_take_the_memory_of_one(tmp_path):
    outcome, megabytes = peak(tmp_path, black_png(8000, 6250), threads=4)
    assert outcome == "(0, 0, 0)"
    assert megabytes < 300  # 200 for the pixels


@pytest.mark.parametrize("previews", [0, 1])
def test_a_cameras_200_megapixel_jpeg_is_read_cheaply(tmp_path, previews):
    photo, others = Image.new("L", (16_320, 12_240), 90), [Image.new("L", (160, 120))] * previews
    outcome, megabytes = peak(tmp_path, encoded(photo, "MPO", save_all=True, append_images=others), threads=1)
    assert outcome == "(90, 90, 90)"
    assert megabytes < 60


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("mode", ["RGB", "P", "L"])
def test_saving_memory_changes_no_pixel(mode, orientation):
    """Registered models depend on these very steps."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(draw_leaf("rot", 1).resize((2800, 700)).convert(mode), "PNG", exif=exif, compress_level=1)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    expected = upright.resize((224, 896) if orientation == 6 else (896, 224), Image.Resampling.BICUBIC, reducing_gap=3)
    assert np.array_equal(decode(data), expected)
