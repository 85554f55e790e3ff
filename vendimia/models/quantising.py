"""Dense layers in 8 bits, for ONNX Runtime. Convolutions gain nothing from it, and stay as they are."""

from typing import Any

import torch
from onnx import TensorProto
from torch import nn

from vendimia.models.architectures import Weights

# Weights take 7 bits: with 8, sums overflow on processors that lack VNNI.
LEVELS = 63


def quantise(trunk: nn.Module, backbone: nn.Module) -> Weights:
    """Replace the trunk's dense layers in place, for exporting. Returns the backbone's weights with theirs rounded."""
    names, weights = {layer: name for name, layer in backbone.named_modules()}, backbone.state_dict()
    for path, layer in list(trunk.named_modules()):
        if isinstance(layer, nn.Linear):
            trunk.set_submodule(path, rounded := Int8Linear(layer))
            del weights[f"{names[layer]}.weight"]
            weights |= rounded.state_dict(prefix=f"{names[layer]}.")
    return weights


def dequantise(weights: Weights) -> Weights:
    """Float weights for PyTorch, with the values that `quantise` rounded them to."""
    layers = [key.removesuffix(".levels") for key in weights if key.endswith(".levels")]
    return {**weights, **{f"{n}.weight": (weights[f"{n}.levels"] * weights[f"{n}.scale"]).T for n in layers}}


class Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        scale = weight.abs().amax(1).clamp(min=1e-12) / LEVELS
        self.register_buffer("levels", (weight / scale[:, None]).round().to(torch.int8).T.contiguous())
        self.register_buffer("scale", scale)
        self.bias = layer.bias
        # After a transformer's wide layer, a few tokens hold huge values, which would leave the rest a level or two.
        # Giving each token its own scale there removes four fifths of CLIP's error.
        self.narrows = layer.in_features > layer.out_features

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if self.narrows:
            peaks = values.abs().amax(-1, keepdim=True) + 1e-12
            product = _Product.apply(values / peaks, self.levels, self.scale) * peaks
        else:
            product = _Product.apply(values, self.levels, self.scale)
        return product if self.bias is None else product + self.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: torch.Tensor, levels: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return values @ levels.float() * scale

    @staticmethod
    def symbolic(graph: Any, values: Any, levels: Any, scale: Any) -> Any:
        steps, step, zero = graph.op("DynamicQuantizeLinear", values, outputs=3)
        sums = graph.op("Cast", graph.op("MatMulInteger", steps, levels, zero), to_i=TensorProto.FLOAT)
        shape = [*values.type().sizes()[:-1], *scale.type().sizes()]
        return graph.op("Mul", sums, graph.op("Mul", step, scale)).setType(values.type().with_sizes(shape))
