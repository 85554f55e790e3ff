"""A candidate's backbone and starting weights. Once the cache knows them, this needs no PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vendimia import storage
from vendimia.cache_keys import key_of
from vendimia.caching import mark_portable, mark_used, remembered
from vendimia.config.schema import Candidate, Filter
from vendimia.errors import TransientError, UserError
from vendimia.files import digest, file_hash, remove
from vendimia.images.decode import BOUND
from vendimia.images.preprocess import MAX_ASPECT
from vendimia.images.rendering import LATEST, Rendering
from vendimia.models.graph_cache import WeightsFile, graph_files
from vendimia.models.spec import BackboneSpec


def _defaults(name: str) -> dict[str, Any]:
    from vendimia.models import architectures

    found = architectures.find(name)
    return {"size": found.size, "mean": found.mean, "std": found.std, "has_weights": bool(found.download)}


def spec_of(
    candidate: Candidate, filters: Sequence[Filter] = (), rendering: Rendering = LATEST, *, cache: Path | None = None
) -> BackboneSpec:
    name = candidate.architecture
    note = cache and cache / "weights" / f"{digest(name, key_of('weights'))}.json"
    architecture = remembered(note, lambda: _defaults(name)) if note else _defaults(name)
    if candidate.starts_pretrained and not candidate.weights and not architecture["has_weights"]:
        raise UserError(f"'{name}' has no pretrained weights: set 'recipe' to scratch.")
    return BackboneSpec(
        architecture=name,
        size=candidate.size or architecture["size"],
        mean=architecture["mean"],
        std=architecture["std"],
        filters=list(filters),
        fit="crop" if candidate.fit == "crop" else "pad",
        bound=BOUND,
        max_aspect=1 if candidate.fit == "squash" else MAX_ASPECT,
        rendering=rendering,
        pooling=candidate.pooling,
        precision=candidate.precision,
        tail_layers=candidate.unfreeze if candidate.caches_activations else None,
    )


def as_member(member: Candidate, of: Candidate, cache: Path) -> Candidate:
    """All of a candidate's networks take the same square, so that a picture is fitted once."""
    return member.model_copy(update={"size": spec_of(of, cache=cache).size, "fit": of.fit})


def starting_weights(candidate: Candidate, seed: int, root: Path, cache: Path) -> WeightsFile:
    """They fill every layer of the backbone. A cache that has their graphs need not have the file."""
    spec = spec_of(candidate, cache=cache)
    file = root / Path(candidate.weights).expanduser() if candidate.weights else None
    origin = file_hash(file) if file else "download" if candidate.starts_pretrained else seed
    path = cache / "weights" / f"{digest(spec.architecture, spec.size, origin, key_of('weights'))}.safetensors"
    note = path.with_suffix(".json")

    def made() -> str:
        if not path.exists():
            from vendimia.training import pretrained

            storage.write(str(path), pretrained.serialised(spec, seed, file, is_pretrained=candidate.starts_pretrained))
        mark_used(path)
        return file_hash(path)

    def checked() -> Path:
        if made() != sha256:
            remove(note)
            raise TransientError(f"The weights of {spec.architecture} have changed since they were cached: run again.")
        return path

    return WeightsFile(sha256 := remembered(note, made), checked)


def frozen_graphs(spec: BackboneSpec, start: WeightsFile, cache: Path) -> dict[str, Path]:
    """These stay the same from one run to the next, so they are worth sharing."""
    files = graph_files(spec, start, {}, cache)
    for path in files.values():
        mark_portable(path)
    return files
