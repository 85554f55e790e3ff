"""Classify a heap's files: here on threads, or on Spark with the model loaded once per worker."""

import functools
import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vendimia import storage
from vendimia.data.spark import run_tasks
from vendimia.files import digest
from vendimia.images.decode import Unreadable
from vendimia.models.classifier import Classifier, content_of
from vendimia.parallel import chunks
from vendimia.sorting.journal import Decision
from vendimia.storage import Listed

FILES_PER_TASK = 64


def decide(model: Classifier, source: str, files: Sequence[Listed], threads: int | None = None) -> list[Decision]:
    hashes = []

    def contents() -> Iterator[bytes | Unreadable]:
        """Each file is read once, for its hash and for the model."""
        for file in files:
            content = content_of(storage.join(source, file.name))
            hashes.append(hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else "")
            yield content

    predictions = list(model.stream(contents(), threads))
    return [
        Decision(
            file=file.name,
            stamp=file.stamp,
            hash=content,
            label=prediction.label,
            confidence=round(prediction.confidence, 6),
            status=prediction.status,
            reason=prediction.reason,
        )
        for file, content, prediction in zip(files, hashes, predictions, strict=True)
    ]


@dataclass(frozen=True)
class Shipped:
    """Where executors find the bundle and its ONNX graphs: on a disk that they share, or on S3."""

    folder: str
    cache: str
    files: tuple[str, ...] = ()


def ship(model: Classifier, staging: str | None) -> Shipped:
    """The graphs are made here, once, so that no executor needs PyTorch."""
    engine, folder = model.engine, model.bundle.folder
    graphs = [engine.graph(part) for part in (("trunk", "tail") if engine.spec.tail_layers else ("trunk",))]
    if not staging:
        return Shipped(str(folder), str(engine.cache))
    remote = storage.join(staging, f"models/{model.bundle.card.identity}")
    files = {path.name: path for path in sorted(folder.iterdir())} | {f"graphs/{path.name}": path for path in graphs}
    for name, path in files.items():
        storage.copy_once(str(path), f"{remote}/{name}")
    return Shipped(remote, "", tuple(files))


@functools.lru_cache(maxsize=1)
def _loaded(shipped: Shipped) -> Classifier:
    if not storage.is_s3(shipped.folder):
        return Classifier(shipped.folder, Path(shipped.cache))
    with tempfile.TemporaryDirectory(prefix=f"vendimia-{digest(shipped.folder)}") as scratch:
        for name in shipped.files:
            storage.copy(f"{shipped.folder}/{name}", f"{scratch}/{name}")
        return Classifier(scratch, Path(scratch)).warm()


def _decide_on_executor(shipped: Shipped, source: str, files: list[Listed]) -> list[Decision]:
    return decide(_loaded(shipped), source, files, threads=1)


def decide_on_spark(spark: Any, shipped: Shipped, source: str, files: Sequence[Listed]) -> list[Decision]:
    parts = run_tasks(spark, partial(_decide_on_executor, shipped, source), list(chunks(files, FILES_PER_TASK)))
    return [decision for part in parts for decision in part]
