"""Count the work that one picture costs a backbone."""

from dataclasses import asdict
from pathlib import Path

from vendimia.cache_keys import key_of
from vendimia.caching import remembered
from vendimia.files import digest
from vendimia.models.spec import BackboneSpec
from vendimia.training.budget import Cost


def measure(spec: BackboneSpec, cache: Path) -> Cost:
    """Kept in the cache, as importing PyTorch and building a large network take seconds."""
    key = digest(spec.model_dump(exclude={"filters", "rendering"}), key_of("costs"))
    return Cost(**remembered(cache / "graphs" / f"{key}.json", lambda: asdict(_count(spec))))


def _count(spec: BackboneSpec) -> Cost:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from vendimia.models import networks

    backbone = networks.build(spec).requires_grad_(False)
    trunk, tail = networks.trunk_and_tail(spec, backbone)
    values: list[int] = []

    def count(layer: object, inputs: object, output: object) -> None:
        values.append(output.numel() if isinstance(output, torch.Tensor) else 0)

    for layer in networks.last_layers(backbone, None).values():
        layer.register_forward_hook(count)
    # The fused attention kernel is not counted on the CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as front:
        activations = trunk(torch.zeros(1, spec.size, spec.size, 3, dtype=torch.uint8))
    in_trunk = sum(values)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as back:
        tail(activations)
    products = front.get_flop_counts().get("Global", {}).get(torch.ops.aten.addmm, 0)
    return Cost(
        trunk_gflops=front.get_total_flops() / 1e9,
        tail_gflops=back.get_total_flops() / 1e9,
        int8_gflops=products / 1e9 if spec.precision == "int8" else 0,
        trunk_values=in_trunk,
        tail_values=sum(values) - in_trunk,
        weights=sum(weight.numel() for weight in backbone.parameters()),
    )
