"""Backbones: the studies' own networks, any timm model, and any `torchvision:` model.

A backbone maps a normalised picture to a vector of features. It has no classifier.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn

from vendimia.config.schema import suggestion
from vendimia.errors import UserError
from vendimia.models.spec import OPEN_CLIP, OPEN_CLIP_FILE

Weights = Mapping[str, torch.Tensor]
TORCHVISION = "torchvision:"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    build: Callable[[int], nn.Module]  # at an input size, with random weights
    size: int
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    download: Callable[[int], Weights] | None = None
    # Turns a file's weights, which may be in their publisher's naming, into this network's.
    adapt: Callable[[Weights, nn.Module], Weights] = lambda weights, network: weights


def _grape_cnn(size: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    return nn.Sequential(*block(3, 8), nn.MaxPool2d(2), *block(8, 16), nn.MaxPool2d(2), *block(16, 32), nn.Flatten())


def _logo_cnn(size: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)]

    return nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 64), nn.Flatten())


OWN = {
    "grape-cnn": Architecture(build=_grape_cnn, size=256),
    "logo-cnn": Architecture(build=_logo_cnn, size=96),
}


def find(name: str) -> Architecture:
    if name in OWN:
        return OWN[name]
    if name.startswith(TORCHVISION):
        return _torchvision(name.removeprefix(TORCHVISION))
    return _timm(name)


def _timm(name: str) -> Architecture:
    base = name.partition(".")[0]
    if not timm.is_model(base):
        known = [*OWN, *timm.list_models()]
        close = suggestion(base, known)
        advice = close if close.endswith("?") else "name a timm model, or torchvision:NAME."
        raise UserError(f"'{name}' is not an architecture; {advice}")
    try:
        config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        raise UserError(
            f"timm has no weights '{name}'; {suggestion(name, timm.list_pretrained(f'{base}.*'))}"
        ) from None
    module = sys.modules[timm.models.model_entrypoint(base).__module__]
    overlay = None
    if name.endswith(".openai") or name in OPEN_CLIP:  # these hold the safetensors file under OpenCLIP's name
        overlay = {"hf_hub_id": OPEN_CLIP.get(name, config.hf_hub_id), "hf_hub_filename": OPEN_CLIP_FILE}

    def create(size: int, **options: object) -> nn.Module:
        sized = {"img_size": size} if config.fixed_input_size and size != config.input_size[-1] else {}
        return timm.create_model(name, **sized, **options)

    return Architecture(
        build=partial(create, num_classes=0),
        size=config.input_size[-1],
        mean=config.mean,
        std=config.std,
        # With its classifier still on, timm checks that the download fills every layer.
        download=(lambda size: create(size, pretrained=True, pretrained_cfg_overlay=overlay).state_dict())
        if config.has_weights
        else None,
        adapt=getattr(module, "checkpoint_filter_fn", Architecture.adapt),
    )


def _torchvision(name: str) -> Architecture:
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise UserError(f"torchvision has no classifier '{name}'; {suggestion(name, known)}")
    weights = torchvision.models.get_model_weights(name).DEFAULT
    transform = weights.transforms()
    # These two were trained on inputs in [-1, 1], which transform_input makes of ImageNet-normalised
    # ones. Their auxiliary heads only served the first training, and would turn the output into a tuple.
    options = {"aux_logits": False, "transform_input": True, "init_weights": False}

    def build(size: int) -> nn.Module:
        network = torchvision.models.get_model(name, **(options if name in ("googlenet", "inception_v3") else {}))
        if linear := [path for path, layer in network.named_modules() if isinstance(layer, nn.Linear)]:
            network.set_submodule(linear[-1], nn.Identity())
        return network

    return Architecture(
        build=build,
        size=transform.crop_size[0],
        mean=tuple(transform.mean),
        std=tuple(transform.std),
        download=lambda size: torchvision.models.get_model(name, weights=weights, progress=False).state_dict(),
    )


def read_weights(file: Path) -> Weights:
    """A safetensors file, or a PyTorch state dict read without running pickled code."""
    return timm.models.load_state_dict(str(file), weights_only=True)


def fill(network: nn.Module, weights: Weights) -> None:
    """Load weights for every layer, or fail. Extra ones, such as a classifier's, are left aside."""
    missing = network.load_state_dict(weights, strict=False).missing_keys
    if missing := [key for key in missing if not key.endswith("num_batches_tracked")]:
        raise ValueError(f"{len(missing)} tensors are missing, such as {missing[0]}")
