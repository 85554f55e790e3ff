"""PyTorch modules as ONNX graphs."""

import hashlib
import io
import json
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import onnx
import torch
from numpy.typing import NDArray
from onnx.external_data_helper import ExternalDataInfo, set_external_data, uses_external_data
from torch import nn

from vendimia.models import networks, quantising
from vendimia.models.engine import TAIL, TRUNK, WEIGHTS
from vendimia.models.spec import BackboneSpec

OPSET = 20
MIN_EXTERNAL_BYTES = 1024


def export_backbone(
    spec: BackboneSpec, weights: Path, tuned: Mapping[str, NDArray], wanted: Collection[str], *, fold: bool
) -> Iterator[tuple[str, bytes]]:
    """The wanted ones of an engine's files, each with its name."""
    backbone = networks.restore(spec, weights).requires_grad_(False)
    trunk, tail = networks.trunk_and_tail(spec, backbone)
    pixels = torch.zeros(1, spec.size, spec.size, 3, dtype=torch.uint8)
    if {TRUNK, WEIGHTS} & set(wanted):
        stored = networks.serialise(
            quantising.quantise(trunk, backbone) if spec.precision == "int8" else backbone.state_dict()
        )
        graph = _with_external_data(to_onnx(trunk, {"pixels": pixels}, ["activations"], fold=fold), stored)
        yield from ((name, data) for name, data in ((WEIGHTS, stored), (TRUNK, graph)) if name in wanted)
    if TAIL in wanted:
        backbone.load_state_dict({key: torch.tensor(value) for key, value in tuned.items()}, strict=False)
        yield TAIL, to_onnx(tail, {"activations": trunk(pixels)}, ["features"], fold=fold)


def to_onnx(
    module: nn.Module, inputs: Mapping[str, torch.Tensor], output_names: Sequence[str], *, fold: bool = False
) -> bytes:
    """The tracing exporter takes a second or two, where the newer one takes tens.

    Unless it may `fold` constants, the graph's tensors are the module's own. ONNX Runtime then folds them as it loads.
    """
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            buffer,
            dynamo=False,
            do_constant_folding=fold,
            opset_version=OPSET,
            input_names=list(inputs),
            output_names=list(output_names),
        )
    return buffer.getvalue()


def _with_external_data(graph: bytes, weights: bytes) -> bytes:
    """Replace each tensor that a safetensors file holds too with its place in that file."""
    start = 8 + int.from_bytes(weights[:8], "little")
    spans = [entry["data_offsets"] for entry in json.loads(weights[8:start]).values()]
    places = {hashlib.sha256(memoryview(weights)[start + a : start + b]).digest(): (start + a, b - a) for a, b in spans}
    model = onnx.load_from_string(graph)
    for tensor in model.graph.initializer:
        place = places.get(hashlib.sha256(tensor.raw_data).digest())
        if place and place[1] >= MIN_EXTERNAL_BYTES:
            set_external_data(tensor, WEIGHTS, *place)
            tensor.ClearField("raw_data")
    onnx.helper.set_model_props(model, {"tensors_sha256": hashlib.sha256(b"".join(places)).hexdigest()})
    return bytes(model.SerializeToString())


def with_own_data(graph: bytes, weights: bytes) -> onnx.ModelProto:
    """Undo `_with_external_data`."""
    model = onnx.load_from_string(graph)
    for tensor in filter(uses_external_data, model.graph.initializer):
        place = ExternalDataInfo(tensor)
        tensor.raw_data, tensor.data_location = weights[place.offset : place.offset + place.length], tensor.DEFAULT
        tensor.ClearField("external_data")
    model.ClearField("metadata_props")
    return model
