"""What a version's classes are called today. data/naming.py has the rule."""

import json
from collections.abc import Callable, Collection

from ruamel.yaml import YAML

from vendimia.config.params import load_params
from vendimia.data.naming import Naming
from vendimia.layout import Workspace
from vendimia.stage_table import SPLIT
from vendimia.workspace.git import Git
from vendimia.workspace.registry import Version


def since(workspace: Workspace, name: str, version: Version, today: Collection[str]) -> Callable[[str], str]:
    """A function from a label, as this version has it, to its name now. `today` holds the present classes."""
    return naming_now(workspace, name).since(naming_at(workspace, name, version).renames, today)


def since_run(naming: Naming, name: str, lock: str, today: Collection[str]) -> Callable[[str], str]:
    """Like `since`, for the manifest that this text of dvc.lock records, which need not be a version's."""
    stages = YAML(typ="safe").load(lock)["stages"] if lock and naming.renames else {}
    settings = stages.get(f"{SPLIT.name}@{name}", {}).get("params", {}).get("params.yaml", {})
    return naming.since([settings.get(f"datasets.{name}.rename") or {}], today)


def naming_now(workspace: Workspace, name: str) -> Naming:
    return Naming.of(workspace, name, load_params(workspace.params).datasets.get(name))


def naming_at(workspace: Workspace, name: str, version: Version) -> Naming:
    """As the version's commit has it. One that was registered by hand may lack either file."""
    git = Git(workspace.root)
    params, inputs = (git.ask("show", f"{version.commit}:{file}") or "{}" for file in ("params.yaml", "inputs.json"))
    dataset = YAML(typ="safe").load(params).get("datasets", {}).get(name) or {}
    return Naming.recorded(json.loads(inputs), name, dataset.get("rename") or {})
