"""A candidate's starting weights: downloaded, read from a file, or random when it asks for that."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vendimia import progress
from vendimia.cache_keys import key_of
from vendimia.caching import mark_used
from vendimia.config.schema import Candidate, Filter
from vendimia.errors import TransientError, UserError, causes, describe, is_disk_full
from vendimia.files import atomic, digest, file_hash
from vendimia.images.decode import BOUND
from vendimia.images.preprocess import MAX_ASPECT
from vendimia.images.rendering import LATEST, Rendering
from vendimia.layout import Workspace
from vendimia.models import architectures, networks
from vendimia.models.graph_cache import graph_files
from vendimia.models.spec import BackboneSpec

TIMEOUT_SECONDS = 30


def spec_of(candidate: Candidate, filters: Sequence[Filter] = (), rendering: Rendering = LATEST) -> BackboneSpec:
    architecture = architectures.find(candidate.architecture)
    if candidate.starts_pretrained and not candidate.weights and not architecture.download:
        raise UserError(f"'{candidate.architecture}' has no pretrained weights: set 'recipe' to scratch.")
    return BackboneSpec(
        architecture=candidate.architecture,
        size=candidate.size or architecture.size,
        mean=architecture.mean,
        std=architecture.std,
        filters=list(filters),
        fit="crop" if candidate.fit == "crop" else "pad",
        bound=BOUND,
        max_aspect=1 if candidate.fit == "squash" else MAX_ASPECT,
        rendering=rendering,
        pooling=candidate.pooling,
        precision=candidate.precision,
        tail_layers=candidate.unfreeze if candidate.caches_activations else None,
    )


def as_member(member: Candidate, of: Candidate) -> Candidate:
    """All of a candidate's networks take the same square, so that a picture is fitted once."""
    return member.model_copy(update={"size": spec_of(of).size, "fit": of.fit})


def starting_weights(candidate: Candidate, seed: int, root: Path, cache: Path) -> Path:
    """A safetensors file in the cache that fills every layer of the backbone."""
    spec = spec_of(candidate)
    file = root / Path(candidate.weights).expanduser() if candidate.weights else None
    origin = file_hash(file) if file else "download" if candidate.starts_pretrained else seed
    key = digest(spec.architecture, spec.size, origin, key_of("weights"))
    path = cache / "weights" / f"{key}.safetensors"
    if not path.exists():
        torch.manual_seed(seed)
        backbone = _built(spec)
        if candidate.starts_pretrained:
            _load_pretrained(backbone, spec, file)
        with atomic(path) as draft:
            draft.write_bytes(networks.serialise(backbone.state_dict()))
    mark_used(path)
    return path


def grouping_network(workspace: Workspace) -> dict[str, Any]:
    """The presets' `mobilenet`, so that its features are computed once for grouping and for `quick`."""
    candidate = Candidate(architecture="mobilenetv3_large_100.ra_in1k", pooling="stages")
    try:
        weights = starting_weights(candidate, 0, workspace.root, workspace.cache)
    except TransientError as error:
        cause = str(error).rpartition(": check")[0]
        raise TransientError(f"{cause}: check the network, or group without them by split.network=false.") from None
    files = graph_files(spec := spec_of(candidate), weights, {}, workspace.cache)
    return {"spec": spec.model_dump(), "files": {name: str(path) for name, path in files.items()}}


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
            progress.say(f"Fetching the weights of {spec.architecture}.")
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
