"""A bundle: the files that decide a model's answers. docs/formats.md describes it."""

import fnmatch
import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from vendimia import storage
from vendimia.caching import cache_path, mark_used
from vendimia.config.schema import Settings
from vendimia.errors import UserError
from vendimia.files import digest, file_hash, write_json
from vendimia.listing import visible
from vendimia.models.centres import PATTERN, Centres
from vendimia.models.engine import WEIGHTS
from vendimia.models.graph_cache import WeightsFile, graph_files
from vendimia.models.head import CENTRES, NAMES
from vendimia.models.spec import BackboneSpec
from vendimia.models.stand_ins import FORGOTTEN, NOBODY, vouched_sha256
from vendimia.models.task import SingleLabel, Task
from vendimia.models.unlearning import PER_CENTRE, unlearnt

FORMAT = 3
CARD, HEAD = "bundle.json", "head.safetensors"
TUNED = "tuned."


class Thresholds(Settings):
    """A picture below any of these is unsure."""

    confidence: float
    support: float
    similarity: float

    def is_unfamiliar(self, support: Any, similarity: Any) -> Any:
        """Of numbers, or of arrays of NumPy or PyTorch. NaN stands for a measure that was not taken, and passes."""
        return (support < self.support) | (similarity < self.similarity)

    def doubts(self, confidence: Any, support: Any, similarity: Any) -> Any:
        return (confidence < self.confidence) | self.is_unfamiliar(support, similarity)


class Card(Settings):
    format: int = FORMAT
    classes: list[str]
    backbone: BackboneSpec
    temperature: float
    thresholds: Thresholds
    sha256: dict[str, str]
    lineage: dict[str, Any]


def short_hashes(hashes: Iterable[str]) -> NDArray[np.uint64]:
    return np.array([int(content[:16], 16) for content in hashes], np.uint64)


def read_head(data: bytes) -> dict[str, NDArray]:
    """The tensors in a head's file. Format 1 did not store the kernel's width."""
    return {"kernel.width": np.array(0.7), **safetensors.numpy.load(data)}


@dataclass(frozen=True)
class Bundle:
    files: Mapping[str, str]  # each file's location, by its name: a version's files are read where DVC keeps them

    @classmethod
    def at(cls, folder: Path) -> Self:
        return cls({path.name: str(path) for path in visible(folder)})

    @cached_property
    def _stored(self) -> dict[str, Any]:
        stored = json.loads(storage.read(self._location(CARD)))
        if stored["format"] > FORMAT:
            raise UserError(f"The model {self.files[CARD]} has format {stored['format']}: upgrade Vendimia to use it.")
        return dict(stored)

    @cached_property
    def card(self) -> Card:
        return Card.model_validate(self._stored)

    @property
    def identity(self) -> str:
        """Equal for two bundles that predict alike."""
        return digest({key: value for key, value in self._stored.items() if key != "lineage"})

    @cached_property
    def centres(self) -> Centres:
        parts = [self.read(name) for name in fnmatch.filter(self.files, PATTERN)]
        if parts:
            centres = Centres.read(parts)
            if centres.sha256 == self.card.sha256[CENTRES]:
                return centres
            if len(centres.forgotten) and len(centres.hashes) == len(self._head["kernel.weights"]):
                return centres  # the checksum of all the vectors no longer holds, but each file's own does
        raise UserError(f"The model lacks some of its {PATTERN} files, or has another model's.")

    @cached_property
    def _head(self) -> dict[str, NDArray]:
        return read_head(self.read(HEAD))

    @cached_property
    def tensors(self) -> dict[str, NDArray]:
        """The head's, with the kernel's centres, less those of forgotten pictures."""
        head, centres = self._head, self.centres
        if not np.isin(centres.forgotten, head.get(FORGOTTEN, NOBODY)).all():  # an erasure has yet to reach the head
            head = unlearnt(head, centres, NOBODY)
        tensors = {CENTRES: centres.values, **head}
        if FORGOTTEN not in head:
            return tensors
        if not (remains := ~np.isin(centres.hashes, head[FORGOTTEN])).any():
            raise UserError("All the pictures that this model learnt from have been forgotten: use another version.")
        return tensors | {key: tensors[key][remains] for key in (CENTRES, *PER_CENTRE) if key in tensors}

    @property
    def task(self) -> Task:
        return SingleLabel(self.card.classes)

    @property
    def is_few_shot(self) -> bool:
        return NAMES in self.tensors

    @property
    def has_none_column(self) -> bool:
        """Whether its head scores `none of these` beside its classes, as a few-shot model of format 2 does."""
        return self.is_few_shot and self.card.format == 2

    @property
    def tuned(self) -> dict[str, NDArray]:
        return {key.removeprefix(TUNED): value for key, value in self.tensors.items() if key.startswith(TUNED)}

    @property
    def is_frozen(self) -> bool:
        """Whether the trunk is still the one that training started from, which other versions may share."""
        return bool(self.card.lineage["settings"]["recipe"] == "head" or self.card.backbone.tail_layers)

    def member(self, role: str) -> "Bundle | None":
        """A screen or partner is a bundle too, with its role in front of each file's name."""
        if (card := f"{role}.{CARD}") not in self.card.sha256:
            return None
        self.read(card)
        return Bundle({name.removeprefix(f"{role}."): at for name, at in self.files.items() if name.startswith(role)})

    def read(self, name: str) -> bytes:
        data = storage.read(self._location(name))
        expected = self.card.sha256.get(name) or name.removeprefix("centres-").removesuffix(".safetensors")
        if not vouched_sha256(data).startswith(expected):
            raise UserError(
                f"{self.files[name]} is damaged: restore it or, if the DVC remote has it, delete it to fetch it again."
            )
        return data

    def trained_on(self, hashes: Iterable[str]) -> NDArray[np.bool_]:
        return np.isin(short_hashes(hashes), self.tensors["trained"])

    def migrated(self, cache: Path | None) -> "Bundle":
        """Ready to predict. Format 1 has no graphs, so they are made from its weights and kept in the cache."""
        if self.card.format > 1:
            return self
        self.read(WEIGHTS)
        cache = cache or Path(os.environ.get("VENDIMIA_CACHE") or Path.home() / ".cache/vendimia")
        # Folded as release 0.1.0 folded them, since ONNX Runtime's folding rounds differently.
        weights = WeightsFile.at(Path(self.files[WEIGHTS]))
        made = graph_files(self.card.backbone, weights, self.tuned, cache, fold=True)
        hashes = self.card.sha256 | {name: file_hash(path) for name, path in made.items()}
        card = self.card.model_dump() | {"format": 2, "sha256": hashes}
        write_json(path := cache_path(f"graphs/{digest(card)}.json", cache), card)
        mark_used(path)
        return Bundle({**self.files, **{name: str(each) for name, each in made.items()}, CARD: str(path)})

    def _location(self, name: str) -> str:
        if name not in self.files:
            raise UserError(f"The model has no {name}: name the whole folder of a bundle.")
        return self.files[name]


def write_bundle(
    folder: Path,
    graphs: Mapping[str, Path],
    tensors: Mapping[str, NDArray],
    centres: Centres,
    shards: Sequence[str],
    **card: Any,
) -> None:
    """The backbone has its own files so that, while it is frozen, DVC stores it once for all versions."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, path in graphs.items():
        shutil.copyfile(path, folder / name)
    (folder / HEAD).write_bytes(safetensors.numpy.save({k: np.array(v, order="C") for k, v in tensors.items()}))
    centres.write(folder, shards)
    members = sorted(path.name for path in visible(folder, f"*.{CARD}"))
    hashes = {name: file_hash(folder / name) for name in (*graphs, HEAD, *members)} | {CENTRES: centres.sha256}
    write_json(folder / CARD, Card(sha256=hashes, **card).model_dump())


def add_member(folder: Path, role: str, member: Path) -> None:
    """Move a bundle into the folder where `write_bundle` will write another."""
    for path in visible(member):
        path.rename(folder / f"{role}.{path.name}")
    shutil.rmtree(member)
