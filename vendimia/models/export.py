"""A bundle as one ONNX file, from a batch of pictures of any size to probabilities and the unsure flag."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import ModelProto, compose, helper
from torch import nn

from vendimia.data.synthetic import DEMO, draw_leaf
from vendimia.errors import UserError
from vendimia.files import atomic
from vendimia.models import graphs, networks
from vendimia.models.classifier import Classifier
from vendimia.models.engine import TRUNK, WEIGHTS, open_session
from vendimia.models.head import Head
from vendimia.models.model import Blend, Cascade, Model
from vendimia.models.resizing import in_batches

FORMAT = 2
TOLERANCE = 5e-3
OUTPUTS = ("probabilities", "unsure")


class Decision(nn.Module):
    """From the activations of a blend's networks to the probabilities, whether they fall short, and the hesitation."""

    def __init__(self, blend: Blend, tails: Sequence[nn.Module], min_confidence: float) -> None:
        super().__init__()
        self.heads = [Head.read(each.bundle.tensors, torch) for each in blend.networks]
        self.blend, self.tails, self.min_confidence = blend, nn.ModuleList(tails), min_confidence

    def forward(self, *activations: torch.Tensor) -> tuple[torch.Tensor, ...]:
        parts = zip(self.heads, self.tails, activations, strict=True)
        answers = self.blend.answers([head(tail(x), xp=torch) for head, tail, x in parts], torch)
        doubts = answers.fall_short(self.blend.networks[0].bundle.card.thresholds)
        return answers.probabilities, doubts, answers.confidence < self.min_confidence


def export(model: Classifier, target: Path) -> float:
    """Write the file only if it agrees with PyTorch and with `predict`. Returns the largest gap in a probability."""
    bundle, spec = model.bundle, model.bundle.card.backbone
    pictures = [draw_leaf(label, seed, spec.size) for label in DEMO for seed in (0, 1)]
    inputs = [torch.from_numpy(spec.pixels(picture)[None]) for picture in pictures]
    whole, gap = _graph(model.model, inputs, bundle.card.thresholds.confidence)
    del whole.graph.output[len(OUTPUTS) :]
    whole = in_batches(whole, spec)
    predicted = np.array([list(each.probabilities.values()) for each in model.predict(pictures)])
    gap = max(gap, _gap(whole, inputs, predicted))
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
    helper.set_model_props(whole, {key: json.dumps(value) for key, value in settings.items()})
    with atomic(target) as draft:
        draft.write_bytes(whole.SerializeToString())
    return gap


def _graph(model: Model, inputs: Sequence[torch.Tensor], min_confidence: float) -> tuple[ModelProto, float]:
    """A model's graph, and how far it is from PyTorch on these inputs."""
    if isinstance(model, Cascade):
        parts, gaps = zip(*(_graph(each, inputs, min_confidence) for each in (model.screen, model.broad)), strict=True)
        return _cascade(*parts), max(gaps)
    bundles = [each.bundle for each in model.networks]
    backbones = [networks.restore(each.card.backbone, each.read(WEIGHTS), each.tuned) for each in bundles]
    trunks, tails = zip(*map(networks.trunk_and_tail, (b.card.backbone for b in bundles), backbones), strict=True)
    decision = Decision(model, tails, min_confidence).eval()
    with torch.no_grad():
        activations = [[trunk(pixels) for trunk in trunks] for pixels in inputs]
        expected = np.concatenate([decision(*each)[0].numpy() for each in activations])
    example = {f"{number}/activations": value for number, value in enumerate(activations[0])}
    ending = graphs.to_onnx(decision, example, [*OUTPUTS, "hesitates"])
    stored = [graphs.with_own_data(each.read(TRUNK), each.read(WEIGHTS)) for each in bundles]
    # PyTorch does not round an int8 layer's activations, so it is compared with a graph that does not either.
    unrounded = [
        onnx.load_from_string(graphs.to_onnx(trunk, {"pixels": inputs[0]}, ["activations"]))
        if bundle.card.backbone.precision == "int8"
        else graph
        for bundle, trunk, graph in zip(bundles, trunks, stored, strict=True)
    ]
    gap = _gap(_joined(unrounded, ending), inputs, expected)
    return _joined(stored, ending), gap


def _joined(trunks: Sequence[ModelProto], ending: bytes) -> ModelProto:
    last = onnx.load_from_string(ending)
    parts = [_prefixed(trunk, f"{number}/") for number, trunk in enumerate(trunks)] + [last.graph]
    nodes, tensors = [n for part in parts for n in part.node], [t for part in parts for t in part.initializer]
    last.graph.CopyFrom(helper.make_graph(nodes, "model", trunks[0].graph.input, last.graph.output, tensors))
    return last


def _cascade(screen: ModelProto, broad: ModelProto) -> ModelProto:
    """The broad graph runs only for a picture that the screen doubts."""
    first, second = _prefixed(screen, "screen/"), _prefixed(broad, "broad/")
    passed = _branch("passed", second.output[: len(OUTPUTS)], second.node, second.initializer)
    kept = _branch("kept", [first.output[0], first.output[2]], [], [])
    choice = helper.make_node("If", ["screen/unsure"], OUTPUTS, then_branch=passed, else_branch=kept)
    graph = helper.make_graph(
        [*first.node, choice], "model", screen.graph.input, screen.graph.output, first.initializer
    )
    return helper.make_model(graph, ir_version=screen.ir_version, opset_imports=screen.opset_import)


def _branch(
    name: str,
    results: Sequence[onnx.ValueInfoProto],
    nodes: Sequence[onnx.NodeProto],
    tensors: Sequence[onnx.TensorProto],
) -> onnx.GraphProto:
    """One side of an `If`, whose outputs are copies of `results`.

    Without the copy, OpenCV 5.1 gives the right probabilities only the first time that it takes the branch.
    """
    outputs = [helper.make_value_info(f"{name}/{each.name}", each.type) for each in results]
    copies = [
        helper.make_node("Cast", [result.name], [output.name], to=result.type.tensor_type.elem_type)
        for result, output in zip(results, outputs, strict=True)
    ]
    return helper.make_graph([*nodes, *copies], name, [], outputs, tensors)


def _prefixed(model: ModelProto, prefix: str) -> onnx.GraphProto:
    """With every name but the input's changed, so that graphs can stand side by side."""
    return compose.add_prefix_graph(model.graph, prefix, rename_inputs=False)


def _gap(graph: ModelProto, inputs: Sequence[torch.Tensor], expected: NDArray) -> float:
    session = open_session(graph.SerializeToString())
    found = np.concatenate([session.run(["probabilities"], {"pixels": pixels.numpy()})[0] for pixels in inputs])
    return float(np.abs(found - expected).max())
