"""Pass pictures through a trunk in Spark's executors, on their GPUs where they have them."""

import functools
import secrets
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vendimia import progress, storage
from vendimia.data import spark
from vendimia.data.shards import Pictures, subset_of
from vendimia.data.spark import Shipped, Site
from vendimia.features.extraction import CachedViews, View, activations_of
from vendimia.models.engine import WEIGHTS, Engine, engine_for
from vendimia.models.spec import BackboneSpec
from vendimia.parallel import chunks, ordered_map

VIEWS_PER_TASK = 64
TASKS_PER_SLOT = 16  # in one Spark job. A kill loses that job's work, and slots idle as it ends
MAX_RESULT_BYTES = 2**28  # of a job, as they pass through the driver together

Task = tuple[list[View], list[Path]]  # with the shards that hold their pictures


@dataclass(frozen=True)
class Cluster:
    site: Site
    in_driver: Callable[[Callable[[], None]], None]  # calls a function in the process that holds the session

    def fill(
        self,
        spec: BackboneSpec,
        files: Mapping[str, Path],
        pictures: Pictures,
        cached: CachedViews,
        views: list[View],
        title: str,
    ) -> bool:
        """With its first three arguments given, an `offload` for `Features`."""
        if not self.site.repays(len(views), len(pictures)):
            return False
        ordered = sorted(views, key=lambda view: pictures.shard(view[0]))
        tasks = [(part, sorted({pictures.shard(key) for key, _ in part})) for part in chunks(ordered, VIEWS_PER_TASK)]
        self.in_driver(partial(_run, self.site, spec, files, cached, tasks, title))
        return True


def _run(
    site: Site, spec: BackboneSpec, files: Mapping[str, Path], cached: CachedViews, tasks: Sequence[Task], title: str
) -> None:
    # The cache's files are named after their content.
    shipped = site.ship({name: str(path) for name, path in files.items()}, f"graphs/{files[WEIGHTS].stem}")
    work = partial(_on_executor, spec.model_dump_json(), shipped, cached.seed, not cached.is_exact)
    session, total = site.session(), sum(len(views) for views, _ in tasks)
    start, done, limit = 0, 0, 1 if spec.tail_layers else len(tasks)
    while start < len(tasks):
        slots = spark.slots(session)
        part = tasks[start : start + max(slots, min(TASKS_PER_SLOT * slots, limit))]
        progress.emit(progress.Event(title, done, total))
        located = list(ordered_map(partial(_located, site.staging), part, threads=8))
        try:
            results = spark.run_tasks(session, work, located)
        finally:
            for _, [staged] in located if site.staging else ():
                storage.delete(staged)
        for (views, _), (suffix, activations) in zip(part, results, strict=True):
            cached.add(views, activations, suffix)
            done += len(views)
        start, limit = start + len(part), MAX_RESULT_BYTES // results[0][1].nbytes
    progress.emit(progress.Event(title, total, total))


def _located(staging: str | None, task: Task) -> tuple[list[View], list[str]]:
    """Executors that share no disk get a shard with just the task's pictures."""
    views, shards = task
    if not staging:
        return views, list(map(str, shards))
    staged = storage.join(staging, f"{secrets.token_hex(10)}.parquet")
    storage.write(staged, subset_of(shards, list(dict.fromkeys(content for content, _ in views))))
    return views, [staged]


def _on_executor(
    spec: str, files: Shipped, seed: int, may_use_gpu: bool, task: tuple[list[View], list[str]]
) -> tuple[str, NDArray]:
    views, locations = task
    engine = _loaded(spec, files, may_use_gpu and spark.executor_has_gpu())
    with tempfile.TemporaryDirectory(prefix="vendimia-") as scratch:
        shards = [Path(scratch, each.rpartition("/")[2]) if storage.is_url(each) else Path(each) for each in locations]
        for location, shard in zip(locations, shards, strict=True):
            storage.copy_once(location, str(shard))
        return engine.suffix, np.stack(list(activations_of(engine, Pictures(shards), views, seed)))


@functools.lru_cache(maxsize=1)
def _loaded(spec: str, files: Shipped, gpu: bool) -> Engine:
    """Spark keeps its Python workers between tasks."""
    locations = dict(files)
    return engine_for(BackboneSpec.model_validate_json(spec), lambda name: storage.read(locations[name]), {}, gpu=gpu)
