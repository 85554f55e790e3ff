"""Classify a heap's files: here on threads, or on Spark with the model loaded once per worker."""

import functools
import hashlib
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from vendimia import storage
from vendimia.data.spark import Shipped, executor_has_gpu, run_tasks
from vendimia.errors import TransientError
from vendimia.features.extraction import cache_of
from vendimia.images.decode import Unreadable
from vendimia.models.bundle import Bundle
from vendimia.models.classifier import Classifier, Looked, Seen, content_of, unreadable
from vendimia.parallel import chunks, ordered_map
from vendimia.sorting.journal import Decision
from vendimia.storage import Listed

FILES_PER_TASK = 64


@dataclass(frozen=True)
class Decided:
    decisions: list[Decision]
    # What frozen networks made of the pictures, by the engine's key and the picture's hash.
    features: dict[str, dict[str, NDArray]] = field(default_factory=lambda: defaultdict(dict))

    def keep_features(self, cache: Path, forgotten: Set[str]) -> None:
        """For the next champion, which most often has the same networks."""
        for key, features in self.features.items():
            with suppress(OSError, sqlite3.OperationalError):  # the workspace may be read-only
                cache_of(key, cache).add(entry for entry in features.items() if entry[0] not in forgotten)


def _is_worth_keeping(network: Classifier) -> bool:
    """A GPU only approximates the features, and the next champion's tuned layers give others."""
    return network.bundle.is_frozen and not network.engine.spec.tail_layers and not network.gpu


def cached_hashes(network: Classifier, cache: Path) -> set[str]:
    if _is_worth_keeping(network) and (arrays := cache_of(network.engine.key, cache)).path.exists():
        with suppress(OSError, sqlite3.OperationalError):
            return arrays.stored()
    return set()


def _cached(network: Classifier, cache: Path | None, hashes: Iterable[str]) -> dict[str, NDArray]:
    return cache_of(network.engine.key, cache).found(hashes) if cache and _is_worth_keeping(network) else {}


def decide(
    model: Classifier, source: str, files: Sequence[Listed], threads: int | None = None, cache: Path | None = None
) -> Decided:
    """A picture is decoded only for a network whose features of it the cache lacks."""
    decided = Decided([])

    def look(file: Listed) -> tuple[str, Looked | None]:
        key, content = _read(source, file)
        return key, None if _cached(model.screen or model, cache, [key]) else model.look(content)

    hashes, looked = zip(*ordered_map(look, files, threads), strict=True)

    def seen(row: int) -> Seen:
        if not (found := looked[row]):
            key, content = _read(source, files[row])
            found = model.look(content) if key == hashes[row] else Unreadable()
        if isinstance(found, Unreadable):
            raise TransientError(f"{files[row].name} changed while it was being sorted.")
        return found

    def features(network: Classifier, rows: Sequence[int]) -> list[NDArray]:
        known = _cached(network, cache, (hashes[row] for row in rows))
        rest = [row for row in rows if hashes[row] not in known]
        found = model.features(network, list(map(seen, rest)), threads)
        new = dict(zip((hashes[row] for row in rest), found, strict=True))
        if new and _is_worth_keeping(network):
            decided.features[network.engine.key] |= new
        known |= new
        return [known[hashes[row]] for row in rows]

    readable = iter(
        model.decide([row for row, each in enumerate(looked) if not isinstance(each, Unreadable)], features)
    )
    for file, key, each in zip(files, hashes, looked, strict=True):
        prediction = unreadable(each) if isinstance(each, Unreadable) else next(readable)
        answer = {name: getattr(prediction, name) for name in ("label", "status", "reason")}
        confidence = round(prediction.confidence, 6)
        decided.decisions.append(Decision(file=file.name, stamp=file.stamp, hash=key, confidence=confidence, **answer))
    return decided


def _read(source: str, file: Listed) -> tuple[str, bytes | Unreadable]:
    """With its hash, if it can be read."""
    content = content_of(storage.join(source, file.name))
    return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else "", content


@functools.lru_cache(maxsize=1)
def _loaded(shipped: Shipped, gpu: bool) -> Classifier:
    return Classifier(Bundle(dict(shipped)), gpu=gpu)


def _decide_on_executor(shipped: Shipped, source: str, gpu: bool, files: list[Listed]) -> Decided:
    return decide(_loaded(shipped, gpu and executor_has_gpu()), source, files, threads=1)


def decide_on_spark(spark: Any, shipped: Shipped, source: str, files: Sequence[Listed], *, gpu: bool) -> list[Decided]:
    return run_tasks(spark, partial(_decide_on_executor, shipped, source, gpu), list(chunks(files, FILES_PER_TASK)))
