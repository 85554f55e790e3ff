"""The stages of dvc.yaml. Each is a plain function of settings and paths, and touches neither Git nor DVC."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vendimia.config.params import known_dataset, load_params
from vendimia.config.schema import Dataset, Params, suggestion
from vendimia.errors import UserError
from vendimia.layout import DatasetPaths, Workspace

# Each stage's module is imported only when it runs: a GPU box has no Spark, and ingest needs no PyTorch.
MODULES = {
    **dict.fromkeys(("ingest", "prepare", "split", "oversample"), "data"),
    **dict.fromkeys(("check", "fetch", "train"), "training"),
    **dict.fromkeys(("plan", "trial", "refine", "race"), "racing"),
    "select": "selection",
    "report": "reporting",
}


@dataclass(frozen=True)
class Context:
    workspace: Workspace
    params: Params
    name: str
    # A job on another machine is handed its starting weights, and keeps its checkpoints on S3.
    weights: Path | None = None
    checkpoints: str | None = None

    @property
    def dataset(self) -> Dataset:
        return self.params.datasets[self.name]

    @property
    def paths(self) -> DatasetPaths:
        return self.workspace.dataset(self.name)


def run_stage(workspace: Workspace, stage: str, name: str, *candidate: str, **remote: Any) -> Any:
    if stage not in MODULES:
        raise UserError(f"'{stage}' is not a stage; {suggestion(stage, MODULES)}")
    params = load_params(workspace.params)
    context = Context(workspace, params, known_dataset(params.datasets, name), **remote)
    if candidate and candidate[0] not in params.entrants(name):
        raise UserError("dvc.yaml names other candidates than params.yaml: run `vendimia sync` to rewrite it.")
    return getattr(importlib.import_module(f"{__name__}.{MODULES[stage]}"), stage)(context, *candidate)
