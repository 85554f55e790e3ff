"""Oversampling: how many times an epoch shows each training picture."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vendimia.config.schema import Balance
from vendimia.data.records import OK, TRAIN, Example, SourceFile


def targets(counts: Mapping[str, int], settings: Balance) -> dict[str, int]:
    """For each minority class, the number of rows that it is raised to."""
    largest = max(counts.values())
    minorities = {label: n for label, n in counts.items() if n < settings.minority_below * largest}
    return {label: min(largest, n * settings.max_repeats) for label, n in minorities.items() if settings.oversample}


def oversample(rows: Sequence[SourceFile], settings: Balance, spark: Callable[[], Any]) -> list[SourceFile]:
    training = [row for row in rows if row.status == OK and row.split == TRAIN]
    raised = targets(Counter(row.label for row in training), settings)
    minority = [row for row in training if row.label in raised]
    repeats = _spread(spark(), minority, raised) if minority else {}
    return [
        replace(row, repeats=0 if row.status != OK else repeats.get(row.hash, 1) if row.split == TRAIN else 1)
        for row in rows
    ]


def _spread(spark: Any, rows: Sequence[SourceFile], raised: Mapping[str, int]) -> dict[str, int]:
    """Share each class's target evenly among its rows; the remainder goes by hash order."""
    import pyarrow as pa
    from pyspark.sql import Window
    from pyspark.sql import functions as sql

    table = pa.Table.from_pylist([{"hash": r.hash, "label": r.label, "target": raised[r.label]} for r in rows])
    same_class = Window.partitionBy("label")
    size, rank = sql.count("*").over(same_class), sql.row_number().over(same_class.orderBy("hash"))
    repeats = sql.floor(sql.col("target") / size) + (rank <= sql.col("target") % size).cast("long")
    return dict(spark.createDataFrame(table).select("hash", repeats).collect())


def examples_of(manifest: Sequence[SourceFile]) -> list[Example]:
    used = sorted((row for row in manifest if row.status == OK), key=lambda row: row.hash)
    first: dict[str, str] = {}
    return [
        # Named by hash, since a group's own name may come from a file name.
        Example(
            hash=r.hash, label=r.label, group=first.setdefault(r.group, r.hash[:12]), split=r.split, repeats=r.repeats
        )
        for r in used
    ]
