"""An export as OpenCV's `dnn` module runs it."""

import cv2
import numpy as np
import pytest

from vendimia.models.engine import open_session

LOADS_EXPORTS = cv2.__version__ >= "5.1"


def assert_answers_as_onnx_runtime(file, images):
    """One network answers each picture in turn, as what it answered before must not matter."""
    if not LOADS_EXPORTS:
        return
    network, session = cv2.dnn.readNetFromONNX(str(file)), open_session(file.read_bytes())
    for pixels in (np.asarray(image)[None] for image in images):
        network.setInput(pixels)
        probabilities, unsure = network.forward(["probabilities", "unsure"])
        expected = session.run(None, {"pixels": pixels})
        assert probabilities == pytest.approx(expected[0], abs=0.01)
        assert unsure.ravel().tolist() == expected[1].tolist()
