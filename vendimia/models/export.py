"""A bundle as one ONNX file, from a square of pixels to probabilities and the unsure flag."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import compose
from torch import nn

from vendimia.data.synthetic import DEMO, draw_leaf
from vendimia.errors import UserError
from vendimia.files import atomic
from vendimia.models import graphs, networks
from vendimia.models.bundle import Bundle
from vendimia.models.classifier import Classifier
from vendimia.models.engine import TRUNK, WEIGHTS, open_session
from vendimia.models.head import Head, softmax

FORMAT = 1
TOLERANCE = 5e-3


class Decision(nn.Module):
    """From features to the probabilities, and whether they fall short of the thresholds."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self.head, self.card = Head(bundle.tensors, torch), bundle.card

    def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits, support, similarity = self.head(features)
        probabilities = softmax(logits / self.card.temperature, torch)
        return probabilities, self.card.thresholds.doubts(probabilities.amax(1), support, similarity)


def export(model: Classifier, target: Path) -> float:
    """Write the file only if it agrees with the PyTorch model. Returns the largest gap in a probability."""
    bundle, spec, weights = model.bundle, model.engine.spec, model.bundle.read(WEIGHTS)
    trunk, tail = networks.trunk_and_tail(spec, networks.restore(spec, weights, bundle.tuned))
    rest = nn.Sequential(tail, Decision(bundle)).eval()
    pictures = [draw_leaf(label, seed, spec.size) for label in DEMO for seed in (0, 1)]
    inputs = [torch.from_numpy(spec.pixels(picture)[None]) for picture in pictures]
    with torch.no_grad():
        expected = np.concatenate([rest(trunk(pixels))[0].numpy() for pixels in inputs])
        ending = graphs.to_onnx(rest, trunk(inputs[0]), "cached", ["probabilities", "unsure"])

    gap = 0.0
    if spec.precision == "int8":
        # PyTorch does not round the activations. Check a graph that does not either, and the result against `predict`.
        unrounded = onnx.load_from_string(graphs.to_onnx(trunk, inputs[0], "pixels", ["activations"]))
        gap = _gap(_joined(unrounded, ending), inputs, expected)
        expected = np.array([list(each.probabilities.values()) for each in model.predict(pictures)])
    whole = _joined(graphs.with_own_data(bundle.read(TRUNK), weights), ending)
    gap = max(gap, _gap(whole, inputs, expected))
    if not gap <= TOLERANCE:
        raise UserError(f"The ONNX graph's probabilities differ from the model's by {gap:.2g}, so it was not written.")
    settings = {
        "format": FORMAT,
        "classes": model.classes,
        "preprocessing": spec.model_dump(
            include={"bound", "size", "fit", "max_aspect", "mean", "std", "filters", "rendering"}
        ),
        "temperature": bundle.card.temperature,
        "thresholds": bundle.card.thresholds.model_dump(),
    }
    onnx.helper.set_model_props(whole, {key: json.dumps(value) for key, value in settings.items()})
    with atomic(target) as draft:
        draft.write_bytes(whole.SerializeToString())
    return gap


def _joined(first: onnx.ModelProto, ending: bytes) -> onnx.ModelProto:
    second = compose.add_prefix(onnx.load_from_string(ending), "head/", rename_outputs=False)
    second.ir_version = first.ir_version
    return compose.merge_models(first, second, io_map=[("activations", "head/cached")])


def _gap(graph: onnx.ModelProto, inputs: Sequence[torch.Tensor], expected: NDArray) -> float:
    session = open_session(graph.SerializeToString())
    found = np.concatenate([session.run(["probabilities"], {"pixels": pixels.numpy()})[0] for pixels in inputs])
    return float(np.abs(found - expected).max())
