"""Oversampling: how many times an epoch shows each training picture. A class's size is its `group_weights`."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vendimia.config.schema import Balance
from vendimia.data.records import HEAP, OK, SAVED, TRAIN, Example, SourceFile
from vendimia.data.spark import run_tasks
from vendimia.parallel import chunks

CLASSES_PER_TASK = 64


def group_weights(groups: ArrayLike) -> NDArray:
    """Each picture's weight, (N,), such that no group weighs more than one of the median size. A burst is one."""
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return np.minimum(1, statistics.median_low(sizes.tolist() or [1]) / sizes)[members]


def targets(counts: Mapping[str, float], settings: Balance) -> dict[str, float]:
    """For each minority class, the size that it is raised to."""
    largest = max(counts.values(), default=0)
    minorities = {label: n for label, n in counts.items() if n < settings.minority_below * largest}
    return {label: min(largest, n * settings.max_repeats) for label, n in minorities.items() if settings.oversample}


def oversample(rows: Sequence[SourceFile], settings: Balance, spark: Any = None) -> None:
    """Set each row's repeats. Given a session, the classes are dealt out to its executors."""
    training = sorted((row for row in rows if row.status == OK and row.split == TRAIN), key=lambda row: row.hash)
    sizes: dict[str, float] = defaultdict(float)
    groups: dict[str, dict[str, None]] = defaultdict(dict)  # each class's, in the order of their first hashes
    for row, weight in zip(training, group_weights([row.group for row in training]), strict=True):
        sizes[row.label] += weight
        groups[row.label][row.group] = None
    raised = [
        (label, list(groups[label]), round(size / sizes[label] * len(groups[label])))
        for label, size in targets(sizes, settings).items()
    ]
    parts = run_tasks(spark if raised else None, _spread, list(chunks(raised, CLASSES_PER_TASK)))
    repeats = {key: count for part in parts for key, count in part.items()}
    for row in rows:
        row.repeats = 0 if row.status != OK else repeats.get((row.label, row.group), 1) if row.split == TRAIN else 1


def _spread(classes: Sequence[tuple[str, list[str], int]]) -> dict[tuple[str, str], int]:
    """Share each class's target evenly among its groups. The first ones take the remainder."""
    return {
        (label, group): target // len(groups) + (rank < target % len(groups))
        for label, groups, target in classes
        for rank, group in enumerate(groups)
    }


def examples_of(manifest: Sequence[SourceFile]) -> list[Example]:
    used = sorted(
        (row for row in manifest if row.status == OK or row.split == HEAP), key=lambda row: (row.hash, row.split)
    )
    # A group is named by its first hash, since its own name may come from a file name. A saved set has no say in that.
    names: dict[str, str] = {}
    for row in sorted(used, key=lambda row: row.labelled_by == SAVED):
        names.setdefault(row.group, row.hash[:12])
    return [
        Example(
            hash=r.hash,
            label=r.label,
            group=names[r.group],
            split=r.split,
            repeats=r.repeats,
            labelled_by=r.labelled_by,
            drawn=r.drawn,
        )
        for r in used
    ]
