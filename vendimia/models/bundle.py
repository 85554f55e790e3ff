"""A bundle: the folder that holds all that prediction needs. docs/formats.md describes it."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from vendimia.config.schema import Settings
from vendimia.errors import UserError
from vendimia.files import digest, file_hash, read_json, write_json
from vendimia.models.centres import PATTERN, Centres
from vendimia.models.engine import Engine
from vendimia.models.spec import BackboneSpec

FORMAT = 1
CARD, BACKBONE, HEAD, CENTRES = "bundle.json", "backbone.safetensors", "head.safetensors", "kernel.centres"
TUNED = "tuned."


class Thresholds(Settings):
    """A picture below any of these is unsure."""

    confidence: float
    support: float
    similarity: float

    def doubts(self, confidence: Any, support: Any, similarity: Any) -> Any:
        return (confidence < self.confidence) | (support < self.support) | (similarity < self.similarity)


class Card(Settings):
    format: int = FORMAT
    classes: list[str]
    backbone: BackboneSpec
    temperature: float
    thresholds: Thresholds
    sha256: dict[str, str]
    lineage: dict[str, Any]

    @property
    def identity(self) -> str:
        """Equal for two bundles that predict alike."""
        return digest(self.model_dump(exclude={"lineage"}))


def short_hashes(hashes: Iterable[str]) -> NDArray[np.uint64]:
    return np.array([int(content[:16], 16) for content in hashes], np.uint64)


@dataclass(frozen=True)
class Bundle:
    folder: Path

    @cached_property
    def card(self) -> Card:
        stored = read_json(self.folder / CARD)
        if stored["format"] != FORMAT:
            raise UserError(f"The model in {self.folder} has format {stored['format']}: upgrade Vendimia to use it.")
        return Card.model_validate(stored)

    @cached_property
    def tensors(self) -> dict[str, NDArray]:
        try:
            centres = Centres.read(self.folder)
        except (SafetensorError, KeyError, ValueError):
            raise _damaged(self.folder / PATTERN) from None
        if centres.sha256 != self.card.sha256[CENTRES]:
            raise _damaged(self.folder / PATTERN)
        return {**safetensors.numpy.load_file(self.checked(HEAD)), CENTRES: centres.values}

    @property
    def tuned(self) -> dict[str, NDArray]:
        return {key.removeprefix(TUNED): value for key, value in self.tensors.items() if key.startswith(TUNED)}

    @property
    def is_frozen(self) -> bool:
        """Whether the trunk is still the one that training started from, as other versions' may be."""
        return bool(self.card.lineage["base_weights"]["sha256"] == self.card.sha256[BACKBONE])

    def checked(self, name: str) -> Path:
        if file_hash(self.folder / name) != self.card.sha256[name]:
            raise _damaged(self.folder / name)
        return self.folder / name

    def engine(self, cache: Path) -> Engine:
        return Engine(self.card.backbone, self.checked(BACKBONE), cache, self.tuned, self.card.sha256[BACKBONE])

    def trained_on(self, hashes: Iterable[str]) -> NDArray[np.bool_]:
        return np.isin(short_hashes(hashes), self.tensors["trained"])


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged: delete its folder so that it is fetched again.")


def write_bundle(
    folder: Path, weights: Path, tensors: Mapping[str, NDArray], centres: Centres, shards: Sequence[str], **card: Any
) -> Bundle:
    """The backbone has its own file so that, while it is frozen, DVC stores it once for all versions."""
    folder.mkdir(parents=True)
    shutil.copyfile(weights, folder / BACKBONE)
    (folder / HEAD).write_bytes(safetensors.numpy.save({k: np.array(v, order="C") for k, v in tensors.items()}))
    centres.write(folder, shards)
    hashes = {name: file_hash(folder / name) for name in (BACKBONE, HEAD)} | {CENTRES: centres.sha256}
    write_json(folder / CARD, Card(sha256=hashes, **card).model_dump())
    return Bundle(folder)
