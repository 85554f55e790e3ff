import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from tests.bench import command
from vendimia.config.schema import FILTER_NAMES, Filter
from vendimia.errors import UserError
from vendimia.images import filtering
from vendimia.images.filters import FILTERS, apply_filter

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
GREY = PIXELS @ [0.299, 0.587, 0.114]


def assert_filter(expected, name, **options):
    expected = np.clip(expected if expected.ndim == 3 else expected[..., None], 0, 255)
    assert np.abs(apply_filter(PIXELS, Filter(name=name, **options)) - expected).max() <= 0.51


def correlate(kernel):
    return ndimage.correlate(PIXELS.astype(float), np.array(kernel)[..., None], mode="constant")


def test_settings_and_code_list_the_same_filters():
    assert tuple(FILTERS) == FILTER_NAMES


@pytest.mark.parametrize("size", [3, 5, 18])
def test_window_filters(size):
    options = {"size": (size, size, 1), "mode": "constant"}
    assert_filter(ndimage.uniform_filter(PIXELS.astype(float), **options), "mean", size=size)
    assert_filter(ndimage.minimum_filter(PIXELS.astype(float), **options), "minimum", size=size)
    assert_filter(ndimage.maximum_filter(PIXELS.astype(float), **options), "maximum", size=size)


def test_the_studys_own_kernels():
    assert_filter(correlate(np.array([[1, 1, 1], [1, 2, 1], [1, 1, 1]]) / 10), "weighted-mean")
    assert_filter(correlate(np.outer([1, 2, 1], [1, 2, 1]) / 16), "gaussian")


def test_gaussian_with_a_sigma():
    expected = ndimage.gaussian_filter(PIXELS.astype(float), 2, radius=4, axes=(0, 1), mode="constant")
    assert_filter(expected, "gaussian", size=9, sigma=2)


@pytest.mark.parametrize("name", ["sobel", "prewitt", "roberts"])
def test_gradients(name):
    if name == "roberts":
        x, y = (ndimage.correlate(GREY, k, mode="constant") for k in ([[1, 0], [0, -1]], [[0, 1], [-1, 0]]))
    else:
        x, y = (getattr(ndimage, name)(GREY, axis, mode="constant") for axis in (1, 0))
    assert_filter(abs(x), f"{name}-x")
    assert_filter(abs(y), f"{name}-y")
    assert_filter(abs(x) + abs(y), name, magnitude="absolute")
    assert_filter(length := np.hypot(x, y), name)
    assert_filter((length - length.min()) / np.ptp(length) * 255, name, scale=True)


def test_laplacian():
    assert_filter(abs(ndimage.laplace(GREY, mode="constant")), "laplacian")


def test_noises_have_the_strength_asked_for_and_repeat():
    flat = np.full((200, 200, 3), 128, np.uint8)
    specks = apply_filter(flat, Filter(name="salt-and-pepper", amount=0.2))
    assert [(specks == value).mean() for value in (0, 128, 255)] == pytest.approx([0.1, 0.8, 0.1], abs=0.01)
    grain = apply_filter(flat, Filter(name="gaussian-noise", sigma=10))
    assert (grain.mean(), grain.std()) == pytest.approx((128, 10), abs=0.2)
    assert np.array_equal(grain, apply_filter(flat, Filter(name="gaussian-noise", sigma=10)))


def test_the_command_filters_a_file_and_makes_a_sheet(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "in.png")
    command("vendimia", "filter", "Mean", tmp_path / "in.png", tmp_path / "out.png")
    assert np.array_equal(Image.open(tmp_path / "out.png"), apply_filter(PIXELS, Filter(name="mean", size=3)))
    command("vendimia", "filter", "sheet", tmp_path / "in.png", tmp_path / "sheet.png")
    assert Image.open(tmp_path / "sheet.png").width > 6 * 256
    assert "did you mean 'sobel'" in command("vendimia", "filter", "sobol", "a", "b", ok=False).stderr


def test_a_folder_keeps_its_tree_and_nothing_is_overwritten(tmp_path):
    (tmp_path / "in/x").mkdir(parents=True)
    for name in ("x/a.png", "x/a.jpg"):
        Image.fromarray(PIXELS).save(tmp_path / "in" / name)
    (tmp_path / "in/notes.txt").write_text("text")
    arguments = (tmp_path / "in", tmp_path / "out", filtering.one_filter, Filter(name="sobel"))
    assert filtering.convert(*arguments) == 2
    assert sorted(path.name for path in (tmp_path / "out/x").iterdir()) == ["a.jpg.png", "a.png.png"]
    with pytest.raises(UserError, match="exists already"):
        filtering.convert(*arguments)
