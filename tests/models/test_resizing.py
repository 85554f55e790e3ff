import cv2
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.opencv import LOADS_EXPORTS
from vendimia.data.synthetic import draw_leaf
from vendimia.images.decode import normalise
from vendimia.models.engine import open_session
from vendimia.models.resizing import squaring
from vendimia.models.spec import BackboneSpec

FITS = {"pad": {}, "squash": {"max_aspect": 1}, "crop": {"fit": "crop"}}


def spec_for(fit):
    return BackboneSpec(architecture="any", size=64, mean=(0, 0, 0), std=(1, 1, 1), bound=200 * 200, **FITS[fit])


def in_onnx_runtime(graph, picture):
    return open_session(graph).run(None, {"picture": picture})[0]


def in_opencv(graph, picture):
    (network := cv2.dnn.readNetFromONNX(np.frombuffer(graph, np.uint8))).setInput(picture)
    return network.forward()


def gap(fit, image, run=in_onnx_runtime):
    spec, header = spec_for(fit), '<ir_version: 9, opset_import: ["" : 20]>'
    [square] = run(onnx.parser.parse_model(header + squaring(spec)).SerializeToString(), np.asarray(image))
    return np.abs(square.astype(int) - spec.square(normalise(image, spec.bound)))


@pytest.mark.parametrize("fit", FITS)
@given(width=st.integers(1, 500), height=st.integers(1, 500))
def test_the_graph_makes_the_square_that_predict_does(fit, width, height):
    width, height = (width, height) if fit != "crop" else (2 * width + 60, 2 * height + 60)
    limit = 2 if fit == "crop" else 0.1 if min(width, height) > 10 else 0.5  # a sliver's few values round alike
    assert gap(fit, draw_leaf("rot", width).resize((width, height))).mean() <= limit


@pytest.mark.skipif(not LOADS_EXPORTS, reason="older releases cannot load an export")
@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("size", [(512, 384), (100, 300), (40, 30)])
def test_opencv_makes_that_square_too(fit, size):
    assert gap(fit, draw_leaf("rot", 1).resize(size), in_opencv).mean() <= (2 if fit == "crop" else 0.5)


@pytest.mark.parametrize("fit", FITS)
def test_a_square_of_the_right_size_stays_as_it_is(fit):
    assert gap(fit, draw_leaf("rot", 1, 64)).max() == 0


@pytest.mark.parametrize("colours", [[0, 0], [255, 255], [0, 255]], ids=["on white", "on black", "on grey"])
def test_a_transparent_picture_gets_the_same_backdrop(colours):
    pixels = np.zeros((90, 120, 4), np.uint8)
    for part, colour in zip((pixels[20:40, 30:90], pixels[50:70, 30:90]), colours, strict=True):
        part[:] = colour, colour, colour, 200
    assert gap("pad", Image.fromarray(pixels)).max() <= 1
