"""Write dvc.yaml from params.yaml.

DVC's templates cannot nest, so they cannot say "each candidate of each data set" themselves. The
stages are fixed; what is written out is the list that each one runs for.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap

from vendimia.config.params import dump, inline, read_document
from vendimia.config.schema import Params
from vendimia.data import SHARD_CODE
from vendimia.data.sources import is_remote
from vendimia.errors import UserError
from vendimia.layout import STAGE_COMMAND, Workspace
from vendimia.training import TRAINING_CODE

TEMPLATE = Path(__file__).with_name("stages.yaml")
# The modules that each group of stages runs. inputs.json holds their digests.
CODE = {
    "ingest": tuple(f"data/{m}.py" for m in ("ingest", "scan", "sources", "layouts", "label_csv", "names", "archives")),
    "prepare": ("data/prepare.py", *SHARD_CODE),
    "split": ("data/split.py", "data/duplicates.py", "data/ledger.py", "data/balance.py"),
    "race": ("evaluation/race.py", "training/budget.py", "stages/racing.py", "stages/training.py"),
    "train": TRAINING_CODE,
    "select": ("evaluation/selection.py", "stages/selection.py"),
}


def render(workspace: Workspace, params: Params, inputs: dict[str, Any]) -> str:
    """The text of dvc.yaml, with any stages, plots and artifacts that the user added to it."""
    document = read_document(TEMPLATE)
    listed = members(params, inputs)
    ours = set(document["stages"])
    for kind in ours:
        if listed[kind]:
            document["stages"][kind].insert(0, "foreach", {key: inline(item) for key, item in listed[kind].items()})
        else:
            del document["stages"][kind]
    document["plots"] = [plot for name in params.datasets for plot in _plots(name)]
    document["artifacts"] = CommentedMap({name: inline(_artifact(name)) for name in params.datasets})

    path = workspace.root / "dvc.yaml"
    before = read_document(path) if path.exists() else {}
    for kind in ours & before.get("stages", {}).keys():
        if not is_ours(before["stages"][kind]):
            raise UserError(f"dvc.yaml has a stage of yours called '{kind}', a name that Vendimia needs: rename it.")
    document["stages"].update({key: stage for key, stage in before.get("stages", {}).items() if key not in ours})
    document["plots"] += [
        plot for plot in before.get("plots", []) if not re.search(r"plots/[\w-]+/(curves|confusion)\.csv", str(plot))
    ]
    # A removed data set's versions are still in the registry, and can be fetched from their own commits.
    for key, artifact in before.get("artifacts", {}).items():
        if artifact != _artifact(key):
            document["artifacts"][key] = artifact
    document.update({key: value for key, value in before.items() if key not in document})
    return dump(document)


def is_ours(stage: Any) -> bool:
    """Whether Vendimia wrote this stage of dvc.yaml."""
    return STAGE_COMMAND in str(stage.get("do", {}).get("cmd"))


def _artifact(name: str) -> dict[str, str]:
    return {"path": f"models/{name}", "type": "model"}


def members(params: Params, inputs: dict[str, Any]) -> dict[str, dict[str, dict[str, str]]]:
    """For each kind of stage, what follows the @ in its names, and the item that it runs for."""
    datasets = {name: {"dataset": name} for name in params.datasets}
    watched = {
        name: {"dataset": name, "source": str(Path(dataset.source).expanduser()).replace("${", r"\${")}
        for name, dataset in params.datasets.items()
        if not is_remote(dataset.source) and inputs["sources"][name].get("hashable", True)
    }

    def jobs(candidates: Callable[[str], list[str]]) -> dict[str, dict[str, str]]:
        return {f"{name}-{key}": {"dataset": name, "candidate": key} for name in datasets for key in candidates(name)}

    return {
        "ingest": watched,
        "download": {name: item for name, item in datasets.items() if name not in watched},
        **dict.fromkeys(("prepare", "split", "oversample", "plan", "race", "select"), datasets),
        "trial": jobs(params.racers),
        "refine": jobs(params.refinements),
        "train": jobs(params.entrants),
    }


def _plots(name: str) -> list[dict[str, Any]]:
    curves, confusion = f"plots/{name}/curves.csv", f"plots/{name}/confusion.csv"
    plots = {
        f"{name}-accuracy": {"x": "step", "y": {curves: ["train_accuracy", "val_accuracy"]}},
        f"{name}-loss": {"x": "step", "y": {curves: ["train_loss", "val_loss"]}},
        f"{name}-confusion": {"template": "confusion", "x": "predicted", "y": {confusion: "actual"}},
    }
    return [{key: inline(plot)} for key, plot in plots.items()]
