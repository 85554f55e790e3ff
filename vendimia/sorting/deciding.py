"""Classify a heap's files: here on threads, or on Spark with the model loaded once per worker."""

import functools
import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from vendimia import storage
from vendimia.data.spark import Shipped, executor_has_gpu, run_tasks
from vendimia.features.extraction import cache_of
from vendimia.images.decode import Unreadable
from vendimia.models.bundle import Bundle
from vendimia.models.classifier import Classifier, content_of
from vendimia.parallel import chunks
from vendimia.sorting.journal import Decision
from vendimia.storage import Listed

FILES_PER_TASK = 64


class CachedFeatures:
    """What a run's few-shot model has already made of its heap."""

    def __init__(self, model: Classifier, cache: Path) -> None:
        self._caches = {each: cache_of(each.engine, cache) for each in model.networks}
        try:
            self.hashes = set.intersection(*(each.stored() for each in self._caches.values()))
        except (OSError, sqlite3.OperationalError):  # the workspace may be read-only
            self.hashes = set()

    def __call__(self, network: Classifier, contents: Sequence[str]) -> Iterator[NDArray]:
        return self._caches[network].read(contents)


def decide(
    model: Classifier,
    source: str,
    files: Sequence[Listed],
    threads: int | None = None,
    cached: CachedFeatures | None = None,
) -> list[Decision]:
    hashes, seen = [], cached.hashes if cached else ()

    def contents() -> Iterator[bytes | Unreadable]:
        """Each file is read once, for its hash and for the model."""
        for file in files:
            content = content_of(storage.join(source, file.name))
            hashes.append(hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else "")
            if hashes[-1] not in seen:
                yield content

    fresh = iter(list(model.stream(contents(), threads)))
    known = iter(model.decide([content for content in hashes if content in seen], cached) if cached else ())
    predictions = [next(known if content in seen else fresh) for content in hashes]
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


@functools.lru_cache(maxsize=1)
def _loaded(shipped: Shipped, gpu: bool) -> Classifier:
    return Classifier(Bundle(dict(shipped)), gpu=gpu)


def _decide_on_executor(shipped: Shipped, source: str, gpu: bool, files: list[Listed]) -> list[Decision]:
    return decide(_loaded(shipped, gpu and executor_has_gpu()), source, files, threads=1)


def decide_on_spark(spark: Any, shipped: Shipped, source: str, files: Sequence[Listed], *, gpu: bool) -> list[Decision]:
    parts = run_tasks(spark, partial(_decide_on_executor, shipped, source, gpu), list(chunks(files, FILES_PER_TASK)))
    return [decision for part in parts for decision in part]
