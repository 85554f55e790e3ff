"""Every stage: what it runs, reads and writes, and where it may run. dvc.yaml and the flow's tasks come from here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from vendimia.layout import DatasetPaths

# DVC fills these in for each data set, or each candidate of one.
DATASET, CANDIDATE = "${item.dataset}", "${item.candidate}"


class Place(Enum):
    DRIVER = auto()  # the run's own process, which holds the Spark session
    WORKER = auto()  # one process for each GPU, or one with all the cores
    WORKER_OR_BATCH = auto()


@dataclass(frozen=True)
class Output:
    path: Path
    persist: bool = False  # the stage updates it, so DVC does not delete it first
    in_git: bool = False
    is_metrics: bool = False


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    function: str  # `module:function` in vendimia.stages, imported only where it runs
    place: Place
    per_candidate: bool = False
    reads: Callable[[DatasetPaths], Sequence[Path]] = lambda paths: ()
    writes: Callable[[DatasetPaths], Sequence[Output]] = lambda paths: ()
    settings: Sequence[str] = ()  # keys of params.yaml
    inputs: Sequence[str] = ()  # keys of inputs.json
    # Raise `version` when a change to the code changes the outputs. `caches` names entries of cache_keys.py that do.
    version: int = 1
    caches: Sequence[str] = ()


def _own(*keys: str) -> list[str]:
    return [f"datasets.{DATASET}.{key}" for key in keys]


_NAMES = ("classes", "few_shot", "rename")
INGEST = Stage(
    name="ingest",
    function="data:ingest",
    place=Place.DRIVER,
    settings=_own("source", "part", "layout", "columns", "group_pattern", *_NAMES),
    inputs=[f"sources.{DATASET}"],
    writes=lambda paths: [Output(paths.originals, persist=True), Output(paths.files, persist=True)],
)
PREPARE = Stage(
    name="prepare",
    function="data:prepare",
    place=Place.DRIVER,
    reads=lambda paths: [paths.originals],
    writes=lambda paths: [Output(paths.shards, persist=True)],
    caches=["shards"],
)
GROUP = Stage(
    name="group",
    function="grouping:group",
    place=Place.DRIVER,
    reads=lambda paths: [paths.files, paths.shards],
    settings=_own("split", "classes", "few_shot"),
    inputs=[f"group_network.{DATASET}"],
    writes=lambda paths: [Output(paths.links)],
    version=2,
    caches=["links"],
)
SPLIT = Stage(
    name="split",
    function="data:split",
    place=Place.DRIVER,
    reads=lambda paths: [paths.files, paths.shards, paths.links],
    version=4,
    settings=["seed", *_own("split", *_NAMES)],
    writes=lambda paths: [Output(paths.placed), Output(paths.ledger, persist=True, in_git=True)],
)
OVERSAMPLE = Stage(
    name="oversample",
    function="data:oversample",
    place=Place.DRIVER,
    reads=lambda paths: [paths.placed],
    settings=_own("balance"),
    version=3,
    writes=lambda paths: [Output(paths.manifest), Output(paths.examples)],
)
RACE = Stage(
    name="race",
    function="racing:race",
    place=Place.DRIVER,  # it hands `load` and `trial` to the workers
    reads=lambda paths: [paths.examples, paths.shards],
    settings=["seed", *_own("filters", "budget", "speed", "gpu_speed", "preset", "only")],
    inputs=[f"entrants.{DATASET}"],
    writes=lambda paths: [
        Output(paths.estimates),
        Output(paths.trials, persist=True),
        Output(paths.standings),
        Output(paths.orders),
    ],
    caches=["models"],
)
TRAIN = Stage(
    name="train",
    function="training:train",
    place=Place.WORKER_OR_BATCH,
    per_candidate=True,
    reads=lambda paths: [paths.examples, paths.shards, paths.order(CANDIDATE)],
    settings=["seed", f"candidates.{CANDIDATE}", *_own("filters", *_NAMES)],
    inputs=[f"weights.{CANDIDATE}"],
    writes=lambda paths: [Output(paths.candidate(CANDIDATE))],
    caches=["models"],
)
SELECT = Stage(
    name="select",
    function="selection:select",
    place=Place.WORKER,
    reads=lambda paths: [paths.candidates, paths.standings],
    settings=_own("unsure", "choice"),
    version=3,
    writes=lambda paths: [
        Output(paths.model),
        Output(paths.curves.parent, in_git=True),
        Output(paths.metrics, in_git=True, is_metrics=True),
    ],
)

# These two make up dvc.yaml, in the order in which they run.
DATA = (INGEST, PREPARE, GROUP, SPLIT, OVERSAMPLE)
MODELS = (RACE, TRAIN, SELECT)

# Steps that DVC does not record.
CHECK = Stage(name="check", function="training:check", place=Place.WORKER)
GRAPH = Stage(name="graph", function="training:grouping_graph", place=Place.WORKER)
FEATURES = Stage(name="features", function="training:grouping_features", place=Place.WORKER)
LOAD = Stage(name="load", function="training:load", place=Place.WORKER, per_candidate=True)
COSTS = Stage(name="costs", function="training:costs", place=Place.WORKER, per_candidate=True)
WEIGHTS = Stage(name="weights", function="training:weight_files", place=Place.WORKER, per_candidate=True)
TRIAL = Stage(name="trial", function="training:trial", place=Place.WORKER_OR_BATCH, per_candidate=True)
REPORT = Stage(name="report", function="reporting:report", place=Place.WORKER)

STEPS = (CHECK, GRAPH, FEATURES, LOAD, COSTS, WEIGHTS, TRIAL, REPORT)

BY_NAME = {stage.name: stage for stage in (*DATA, *MODELS, *STEPS)}
