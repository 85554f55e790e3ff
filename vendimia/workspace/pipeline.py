"""Write dvc.yaml from the table of stages and params.yaml.

DVC's templates cannot nest, so they cannot say "each candidate of each data set" themselves. What is
written out is the list that each stage runs for.
"""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap

from vendimia.cache_keys import version_of
from vendimia.config.params import dump, inline, read_document
from vendimia.config.schema import Params
from vendimia.data.sources import is_remote
from vendimia.errors import UserError
from vendimia.files import digest
from vendimia.layout import STAGE_COMMAND, DatasetPaths, Workspace
from vendimia.stage_table import CANDIDATE, DATA, DATASET, INGEST, MODELS, Output, Stage

HEADER = "# Written from params.yaml by `vendimia run` and `vendimia sync`. Stages that you add are kept.\n"
# The name of the ingest stage where DVC cannot watch the source. Vendimia then notes its changes in inputs.json.
DOWNLOAD = "download"
RETIRED = {"plan", "trial", "refine"}  # stages that release 0.1.0 wrote


def code_versions() -> dict[str, str]:
    """For inputs.json, so that a stage runs again after a release that changes its outputs."""
    return {stage.name: digest(stage.version, list(map(version_of, stage.caches))) for stage in (*DATA, *MODELS)}


def targets(stage: Stage, params: Params, inputs: dict[str, Any], name: str) -> dict[str, dict[str, str]]:
    """A data set's entries in dvc.yaml for this stage: each one's `kind@key`, and the item that it runs for."""
    if stage.per_candidate:
        return {f"{stage.name}@{name}-{key}": {"dataset": name, "candidate": key} for key in params.entrants(name)}
    if stage is not INGEST:
        return {f"{stage.name}@{name}": {"dataset": name}}
    source = params.datasets[name].source
    if is_remote(source) or not inputs["sources"][name].get("hashable", True):
        return {f"{DOWNLOAD}@{name}": {"dataset": name}}
    return {f"{stage.name}@{name}": {"dataset": name, "source": str(Path(source).expanduser()).replace("${", r"\${")}}


def render(workspace: Workspace, params: Params, inputs: dict[str, Any]) -> str:
    """The text of dvc.yaml, with any stages, plots and artifacts that the user added to it."""
    stages: dict[str, Any] = {}
    for stage in (*DATA, *MODELS):
        for name in params.datasets:
            for target, item in targets(stage, params, inputs, name).items():
                kind, _, key = target.partition("@")
                entry = stages.setdefault(kind, {"foreach": {}, "do": _definition(stage, watched="source" in item)})
                entry["foreach"][key] = inline(item)

    path = workspace.root / "dvc.yaml"
    before = read_document(path) if path.exists() else {}
    reserved = {DOWNLOAD, *(stage.name for stage in (*DATA, *MODELS))}
    generated = {key for key, stage in before.get("stages", {}).items() if key in reserved | RETIRED and is_ours(stage)}
    users = {key: stage for key, stage in before.get("stages", {}).items() if key not in generated}
    if taken := sorted(users.keys() & reserved):
        raise UserError(f"dvc.yaml has a stage of yours called '{taken[0]}', a name that Vendimia needs: rename it.")
    plots = [plot for name in params.datasets for plot in _plots(name)]
    plots += [p for p in before.get("plots", []) if not re.search(r"plots/[\w-]+/(curves|confusion)\.csv", str(p))]
    # A removed data set's versions are still in the registry, and can be fetched from their own commits.
    artifacts = {name: inline(_artifact(name)) for name in params.datasets}
    artifacts |= {key: value for key, value in before.get("artifacts", {}).items() if value != _artifact(key)}
    document = CommentedMap(stages=stages | users, plots=plots, artifacts=artifacts)
    document.update({key: value for key, value in before.items() if key not in document})
    return HEADER + dump(document)


def _definition(stage: Stage, *, watched: bool) -> dict[str, Any]:
    paths = DatasetPaths(Path(), DATASET)
    definition = {
        "cmd": f"{STAGE_COMMAND}{stage.name} {DATASET}" + (f" {CANDIDATE}" if stage.per_candidate else ""),
        "deps": ["${item.source}"] if watched else [path.as_posix() for path in stage.reads(paths)],
        "params": [*stage.settings, {"inputs.json": inline([f"code.{stage.name}", *stage.inputs])}],
        "outs": [_output(each) for each in stage.writes(paths) if not each.is_metrics],
        "metrics": [_output(each) for each in stage.writes(paths) if each.is_metrics],
    }
    return {key: value for key, value in definition.items() if value}


def _output(output: Output) -> Any:
    flags = ({"cache": False} if output.in_git else {}) | ({"persist": True} if output.persist else {})
    return {output.path.as_posix(): inline(flags)} if flags else output.path.as_posix()


def is_ours(stage: Any) -> bool:
    """Whether Vendimia wrote this stage of dvc.yaml."""
    return STAGE_COMMAND in str(stage.get("do", {}).get("cmd"))


def _artifact(name: str) -> dict[str, str]:
    return {"path": f"models/{name}", "type": "model"}


def _plots(name: str) -> list[dict[str, Any]]:
    curves, confusion = f"plots/{name}/curves.csv", f"plots/{name}/confusion.csv"
    plots = {
        f"{name}-accuracy": {"x": "step", "y": {curves: ["train_accuracy", "val_accuracy"]}},
        f"{name}-loss": {"x": "step", "y": {curves: ["train_loss", "val_loss"]}},
        f"{name}-confusion": {"template": "confusion", "x": "predicted", "y": {confusion: "actual"}},
    }
    return [{key: inline(plot)} for key, plot in plots.items()]
