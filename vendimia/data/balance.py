"""Oversampling: how many times an epoch shows each training picture. A class's size is its `group_weights`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vendimia.config.schema import Balance
from vendimia.data.records import HEAP, OK, TRAIN, Example, SourceFile


def group_weights(groups: ArrayLike) -> NDArray:
    """Each picture's weight, (N,), such that no group weighs more than one of the median size. A burst is one."""
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return np.minimum(1, np.quantile(sizes, 0.5, method="lower") / sizes)[members]


def targets(counts: Mapping[str, float], settings: Balance) -> dict[str, float]:
    """For each minority class, the size that it is raised to."""
    largest = max(counts.values())
    minorities = {label: n for label, n in counts.items() if n < settings.minority_below * largest}
    return {label: min(largest, n * settings.max_repeats) for label, n in minorities.items() if settings.oversample}


def oversample(rows: Sequence[SourceFile], settings: Balance, spark: Callable[[], Any]) -> list[SourceFile]:
    training = sorted((row for row in rows if row.status == OK and row.split == TRAIN), key=lambda row: row.hash)
    sizes: dict[str, float] = defaultdict(float)
    first: dict[tuple[str, str], SourceFile] = {}
    for row, weight in zip(training, group_weights([row.group for row in training]), strict=True):
        sizes[row.label] += weight
        first.setdefault((row.label, row.group), row)
    groups = Counter(label for label, _ in first)
    raised = {label: round(size / sizes[label] * groups[label]) for label, size in targets(sizes, settings).items()}
    first = {key: row for key, row in first.items() if row.label in raised}
    spread = _spread(spark(), list(first.values()), raised) if raised else {}
    repeats = {key: spread[row.hash] for key, row in first.items()}
    return [
        replace(
            row, repeats=0 if row.status != OK else repeats.get((row.label, row.group), 1) if row.split == TRAIN else 1
        )
        for row in rows
    ]


def _spread(spark: Any, rows: Sequence[SourceFile], raised: Mapping[str, int]) -> dict[str, int]:
    """Share each class's target evenly among these rows, one for each group; the remainder goes by hash order."""
    import pyarrow as pa
    from pyspark.sql import Window
    from pyspark.sql import functions as sql

    table = pa.Table.from_pylist([{"hash": r.hash, "label": r.label, "target": raised[r.label]} for r in rows])
    same_class = Window.partitionBy("label")
    size, rank = sql.count("*").over(same_class), sql.row_number().over(same_class.orderBy("hash"))
    repeats = sql.floor(sql.col("target") / size) + (rank <= sql.col("target") % size).cast("long")
    return dict(spark.createDataFrame(table).select("hash", repeats).collect())


def examples_of(manifest: Sequence[SourceFile]) -> list[Example]:
    used = sorted(
        (row for row in manifest if row.status == OK or row.split == HEAP), key=lambda row: (row.hash, row.split)
    )
    first: dict[str, str] = {}
    return [
        # Named by hash, since a group's own name may come from a file name.
        Example(
            hash=r.hash,
            label=r.label,
            group=first.setdefault(r.group, r.hash[:12]),
            split=r.split,
            repeats=r.repeats,
            labelled_by=r.labelled_by,
            drawn=r.drawn,
        )
        for r in used
    ]
