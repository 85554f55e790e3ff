"""Classify a heap's files: here on threads, or on Spark with the model loaded once per worker."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from numpy.typing import NDArray

from vendimia import storage
from vendimia.data.spark import Shipped, executor_has_gpu, run_tasks
from vendimia.errors import TransientError
from vendimia.images.decode import Unreadable
from vendimia.models.bundle import Bundle
from vendimia.models.classifier import Classifier, Looked, Seen, content_of
from vendimia.models.model import Network
from vendimia.parallel import chunks, ordered_map
from vendimia.sorting.journal import Decision
from vendimia.sorting.kept import ByHash, KeptFeatures, is_worth_keeping
from vendimia.storage import Listed

FILES_PER_TASK = 64


@dataclass(frozen=True)
class Decided:
    decisions: list[Decision] = field(default_factory=list)
    features: dict[str, ByHash] = field(default_factory=dict)  # the new ones that are worth keeping, by engine


def decide(
    model: Classifier,
    source: str,
    files: Sequence[Listed],
    threads: int | None = None,
    kept: KeptFeatures | None = None,
) -> Decided:
    """A picture is decoded only for a network whose features of it were not kept."""

    def look(file: Listed) -> tuple[str, Looked | None]:
        key, content = _read(source, file)
        return key, None if kept and kept.found(model.first, [key]) else model.look(content)

    hashes, looked = map(list, zip(*ordered_map(look, files, threads), strict=True))
    decided = Decided()

    def seen(row: int) -> Seen:
        if not looked[row]:
            key, content = _read(source, files[row])
            looked[row] = model.look(content) if key == hashes[row] else Unreadable()
        if isinstance(found := looked[row], Unreadable):
            raise TransientError(f"{files[row].name} changed while it was being sorted.")
        return found

    def features(network: Network, rows: Sequence[int]) -> list[NDArray]:
        known = kept.found(network, [hashes[row] for row in rows]) if kept else {}
        rest = [row for row in rows if hashes[row] not in known]
        found = model.features(network, list(ordered_map(seen, rest, threads)), threads)
        known |= (new := dict(zip((hashes[row] for row in rest), found, strict=True)))
        if kept and is_worth_keeping(network):
            decided.features[network.engine.key] = new
        return [known[hashes[row]] for row in rows]

    items = [each if isinstance(each, Unreadable) else row for row, each in enumerate(looked)]
    for file, key, prediction in zip(files, hashes, model.decide(items, features), strict=True):
        answer = {name: getattr(prediction, name) for name in ("label", "status", "reason")}
        confidence = round(prediction.confidence, 4)
        decided.decisions.append(Decision(file=file.name, stamp=file.stamp, hash=key, confidence=confidence, **answer))
    return decided


def _read(source: str, file: Listed) -> tuple[str, bytes | Unreadable]:
    """With its hash, if it can be read."""
    content = content_of(storage.join(source, file.name))
    return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else "", content


@functools.lru_cache(maxsize=1)
def _loaded(shipped: Shipped, gpu: bool) -> Classifier:
    return Classifier(Bundle(dict(shipped)), gpu=gpu)


def _decide_on_executor(
    shipped: Shipped, source: str, gpu: bool, kept: KeptFeatures | None, files: list[Listed]
) -> Decided:
    return decide(_loaded(shipped, gpu and executor_has_gpu()), source, files, threads=1, kept=kept)


def decide_on_spark(
    spark: Any, shipped: Shipped, source: str, files: Sequence[Listed], *, gpu: bool, kept: KeptFeatures | None
) -> list[Decided]:
    work = partial(_decide_on_executor, shipped, source, gpu, kept)
    return run_tasks(spark, work, list(chunks(files, FILES_PER_TASK)))
