import hashlib
import io
import struct
import zipfile

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms

import vendimia
from tests import bench
from tests.images.test_decode import encoded, gap
from vendimia.data.manifest import describe_levels
from vendimia.data.records import SourceFile
from vendimia.data.shards import Pictures, shard_of
from vendimia.data.synthetic import draw_leaf
from vendimia.images.decode import decode
from vendimia.images.rendering import Rendering
from vendimia.layout import Workspace

LEAF = np.asarray(draw_leaf("rot", 1))


def deep(values, suffix=".tiff"):
    return cv2.imencode(suffix, values[..., ::-1] if values.ndim == 3 else values, [cv2.IMWRITE_TIFF_COMPRESSION, 1])[
        1
    ].tobytes()


def in_shard(folder, files):
    with zipfile.ZipFile(pack := io.BytesIO(), "w") as archive:
        for number, data in enumerate(files):
            archive.writestr(str(number), data)
    (folder / f"{hashlib.sha256(pack.getvalue()).hexdigest()}.parquet").write_bytes(shard_of(pack.getvalue()))
    return Pictures.at(folder)


@pytest.mark.parametrize("size", [96, 700])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [
        *((np.uint16, 2**bits, suffix) for bits, suffix in [(10, ".png"), (12, ".tiff"), (14, ".png"), (16, ".tiff")]),
        *((np.float32, white, ".tiff") for white in (1.02, 255, 4095)),
        (np.float64, 1, ".tiff"),
    ],
)
def test_a_data_set_shares_one_white_so_a_dark_picture_stays_dark(tmp_path, size, mode, dtype, white, suffix):
    bright = np.array(Image.fromarray(LEAF).convert(mode).resize((size, size)))
    bright[:9] = 255
    originals = [bright, bright // 6]
    files = [deep((each * (white / 256)).astype(dtype), suffix) for each in originals]
    pictures = in_shard(tmp_path, files)
    for number, original in enumerate(originals):
        assert gap(pictures[str(number)], decode(encoded(Image.fromarray(original)))) < 4
        assert pictures[str(number)] == decode(files[number], rendering=pictures.rendering)


def test_a_stray_picture_and_hot_pixels_do_not_darken_the_rest(tmp_path):
    grey = LEAF[..., 1].astype(np.uint16) * 16
    grey[0, 0] = 65535
    files = [deep(grey + n % 9) for n in range(140)] + [deep(np.full((9, 9), 60000 + n, np.uint16)) for n in range(3)]
    pictures = in_shard(tmp_path, files)
    assert pictures.rendering.levels == {"integer": (0, 4096)}
    [said] = describe_levels([SourceFile(file=f"{n}.tif", hash=str(n)) for n in range(143)], pictures)
    assert "0 as black and 4,096 as white. 3 are far brighter, such as 142.tif." in said


def test_no_data_marks_and_offsets_leave_the_pictures_their_contrast(tmp_path):
    kelvin = [293 + LEAF[..., 1].astype(np.float32) / 16 + n / 100 for n in range(12)]
    for values in kelvin[:5]:
        values[:9] = -9999
    assert np.ptp(in_shard(tmp_path, list(map(deep, kelvin)))["11"]) > np.ptp(LEAF[..., 1]) / 2


def test_negative_values_are_kept_apart(tmp_path):
    pictures = in_shard(tmp_path, [deep(np.full((9, 9), value, np.float32)) for value in (-1, -0.5, 1)])
    assert [pictures[str(n)].getpixel((0, 0))[0] for n in range(3)] == [0, 64, 255]


def swapped_profile():
    """sRGB with its red and blue primaries exchanged, under another name."""
    data = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return data.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("side", [9, 900])
def test_a_colour_profile_counts_except_for_models_that_were_trained_without(tmp_path, kind, side):
    data = encoded(Image.new("RGB", (side, side), (200, 90, 20)), kind, icc_profile=swapped_profile())
    pictures = in_shard(tmp_path, [data])
    for rendering, colour in [(Rendering(), (20, 90, 200)), (Rendering(version=1), (200, 90, 20))]:
        assert decode(data, rendering=rendering).getpixel((4, 4)) == pytest.approx(colour, abs=3)
        assert pictures.rendered("0", rendering) == decode(data, rendering=rendering)


def test_a_broken_profile_is_ignored():
    assert decode(encoded(Image.new("RGB", (9, 9), "red"), icc_profile=struct.pack(">I", 9) * 40)).getpixel((0, 0)) == (
        255,
        0,
        0,
    )


@pytest.mark.parametrize(("values", "level"), [(np.uint16(4095), 16), (np.float32(1.02), 1), (np.float32(0.5), 128)])
def test_released_models_see_deep_pictures_as_they_did(values, level):
    data = deep(np.full((9, 9), values))
    assert decode(data, rendering=Rendering(version=1)).getpixel((0, 0)) == (level,) * 3


def test_a_model_tells_12_bit_pictures_apart_by_brightness_alone(tmp_path):
    rng = np.random.default_rng(0)
    for label, top in (("dark", 1000), ("bright", 4000)):
        (tmp_path / "in" / label).mkdir(parents=True)
        for number in range(20):
            values = cv2.resize(rng.integers(top // 2, top, (6, 6), np.uint16), (40, 40))
            (tmp_path / "in" / label / f"{number}.tif").write_bytes(deep(values))
    bench.run_here(Workspace.at(tmp_path / "ws"), *bench.TINY, source=str(tmp_path / "in"), name="d", only="tiny")
    files, model = sorted(tmp_path.glob("in/*/*")), vendimia.load("d", tmp_path / "ws")
    assert [each.label for each in model.predict(files)] == [file.parent.name for file in files]
    assert model.predict(Image.open(files[-1])) == model.predict(files[-1])
