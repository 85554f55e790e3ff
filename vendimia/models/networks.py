"""PyTorch modules around a backbone, and the cut between its frozen trunk and its tuned tail."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import fx, nn

from vendimia.errors import UserError
from vendimia.models import architectures
from vendimia.models.pooling import POOLINGS
from vendimia.models.quantising import dequantise
from vendimia.models.spec import BackboneSpec


class Normalise(nn.Module):
    """uint8 pictures (N, H, W, 3) to the backbone's floats, on whichever device they are."""

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        for name, values in (("mean", spec.mean), ("std", spec.std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(1, 3, 1, 1), persistent=False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std


class ToHalf(nn.Module):
    """A trunk's output is cached at half precision, so prediction rounds it the same way."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values.clamp(-65000, 65000).half()


class ToFloat(nn.Module):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values.float()


def build(spec: BackboneSpec) -> nn.Module:
    """The backbone, with random weights."""
    backbone = architectures.find(spec.architecture).build(spec.size)
    POOLINGS[spec.pooling](backbone, spec.architecture)
    return backbone.eval()


def restore(spec: BackboneSpec, weights: Path | bytes, tuned: Mapping[str, NDArray] | None = None) -> nn.Module:
    """From a safetensors file or its bytes."""
    backbone = build(spec)
    stored = safetensors.torch.load(weights) if isinstance(weights, bytes) else safetensors.torch.load_file(weights)
    changes = {key: torch.tensor(value) for key, value in (tuned or {}).items()}
    architectures.fill(backbone, {**dequantise(stored), **changes})
    return backbone.eval()


def serialise(weights: architectures.Weights) -> bytes:
    return bytes(safetensors.torch.save({key: value.cpu().contiguous().clone() for key, value in weights.items()}))


def last_layers(backbone: nn.Module, count: int | None) -> dict[str, nn.Module]:
    """The last `count` modules that have weights of their own (convolutions, dense layers, norms), or all."""
    layers = [(name, layer) for name, layer in backbone.named_modules() if list(layer.parameters(recurse=False))]
    return dict(layers[-count:] if count else layers)


def trunk_and_tail(spec: BackboneSpec, backbone: nn.Module) -> tuple[nn.Module, nn.Module]:
    """From pixels to what is cached, and from there to features. Both share the backbone's layers."""
    front, back = _cut(backbone, spec.tail_layers) if spec.tail_layers else (backbone, nn.Identity())
    return nn.Sequential(Normalise(spec), front, ToHalf()).eval(), nn.Sequential(ToFloat(), back).eval()


def _cut(backbone: nn.Module, count: int) -> tuple[nn.Module, nn.Module]:
    """Split at the last point before the tuned layers where the whole computation is one tensor."""
    backbone = nn.Sequential(backbone).eval()  # so that optional arguments keep their defaults while tracing
    tuned = last_layers(backbone, count)

    class Tracer(fx.Tracer):
        def is_leaf_module(self, module: nn.Module, path: str) -> bool:
            # Only a module with both frozen and tuned layers needs opening.
            return len({f"{path}.{name}" in tuned for name in last_layers(module, None)}) < 2

    try:
        graph = Tracer().trace(backbone)
    except Exception as error:
        raise UserError(f"This network cannot be cut for caching ({error}): remove 'views'.") from None
    nodes = list(graph.nodes)
    position = {node: index for index, node in enumerate(nodes)}
    cut, reach = 0, 0
    for index, node in enumerate(nodes):
        if _uses(node, tuned):
            break
        if reach <= index and node.op.startswith("call") and node.users:
            cut = index
        reach = max([reach, *(position[user] for user in node.users)])

    front, back = fx.Graph(), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in nodes[: cut + 1]:
        copies[node] = front.node_copy(node, copies.__getitem__)
    front.output(copies[nodes[cut]])
    copies = {nodes[cut]: back.placeholder("activations")}
    for node in nodes[cut + 1 :]:
        copies[node] = back.node_copy(node, copies.__getitem__)
    return fx.GraphModule(backbone, front), fx.GraphModule(backbone, back)


def _uses(node: fx.Node, layers: Mapping[str, nn.Module]) -> bool:
    if node.op == "get_attr":
        return str(node.target).rpartition(".")[0] in layers
    return node.op == "call_module" and any(f"{name}.".startswith(f"{node.target}.") for name in layers)
