"""PyTorch modules as ONNX graphs."""

import io
import warnings
from collections.abc import Sequence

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
