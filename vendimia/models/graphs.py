"""PyTorch modules as ONNX graphs."""

import io
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
from torch import nn

OPSET = 20


def to_onnx(module: nn.Module, example: torch.Tensor, input_name: str, output_names: Sequence[str]) -> bytes:
    """The tracing exporter takes a second or two, where the newer one takes tens."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module.eval(),
            (example,),
            buffer,
            dynamo=False,
            opset_version=OPSET,
            input_names=[input_name],
            output_names=list(output_names),
        )
    return buffer.getvalue()


def quantise(graph: bytes, target: Path) -> None:
    """Run the matrix products in 8 bits. Convolutions gain nothing from it, and stay as they are."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    logging.disable(logging.WARNING)  # it advises a step that changes nothing here
    try:
        quantize_dynamic(
            onnx.load_from_string(graph),
            target,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,  # without it, sums overflow on processors that lack VNNI
            weight_type=QuantType.QInt8,
            extra_options={"MatMulConstBOnly": True},
        )
    finally:
        logging.disable(logging.NOTSET)
