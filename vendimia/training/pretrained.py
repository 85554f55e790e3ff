"""Build a backbone and fill it: with downloaded weights, a file's, or random ones."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from vendimia import progress
from vendimia.errors import TransientError, UserError, causes, describe, is_disk_full
from vendimia.models import architectures, networks
from vendimia.models.spec import BackboneSpec

TIMEOUT_SECONDS = 30


def serialised(spec: BackboneSpec, seed: int, file: Path | None, *, is_pretrained: bool) -> bytes:
    torch.manual_seed(seed)
    backbone = _built(spec)
    if is_pretrained:
        _load_pretrained(backbone, spec, file)
    return networks.serialise(backbone.state_dict())


def _built(spec: BackboneSpec) -> nn.Module:
    try:
        backbone = networks.build(spec)
        with torch.no_grad():
            backbone(torch.zeros(1, 3, spec.size, spec.size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(f"{spec.architecture} cannot take pictures of size {spec.size} ({describe(error)}).") from None
    return backbone


@contextmanager
def _socket_timeout() -> Iterator[None]:
    """torch.hub sets no timeout, so a stalled download would hold the workspace for ever."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)


def _load_pretrained(backbone: nn.Module, spec: BackboneSpec, file: Path | None) -> None:
    architecture = architectures.find(spec.architecture)
    try:
        if file:
            architectures.fill(backbone, architecture.adapt(architectures.read_weights(file), backbone))
        elif architecture.download:
            progress.say(f"Loading the weights of {spec.architecture}, which are downloaded on first use.")
            with _socket_timeout():
                architectures.fill(backbone, architecture.download(spec.size))
    except Exception as error:
        if is_disk_full(error):
            raise
        if file:
            raise UserError(f"{file} does not hold weights for {spec.architecture} ({describe(error)}).") from None
        raise TransientError(
            f"The weights of {spec.architecture} could not be downloaded ({describe(causes(error)[-1])[:120]}): "
            "check the network, or set 'weights' to a local file."
        ) from None
