"""Get the files of any registered version, from this clone's DVC cache or from the remote."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from ruamel.yaml import YAML

from vendimia.caching import cache_path
from vendimia.config.params import known_dataset, read_document
from vendimia.errors import TransientError, UserError
from vendimia.files import atomic, read_json
from vendimia.layout import STAGE_COMMAND, Workspace
from vendimia.workspace import dvc
from vendimia.workspace.git import Git, GitError
from vendimia.workspace.registry import Registry, Version

if TYPE_CHECKING:
    from vendimia.models.classifier import Classifier


def open_registry(workspace: Workspace, name: str) -> Registry:
    """A data set's versions stay usable after it has left params.yaml, and while that file has a mistake."""
    try:
        registry = Registry(workspace, name)
    except GitError as error:  # such as a workspace that is another user's, where Git says how to trust it
        raise UserError(f"Git cannot read the workspace: {error}") from None
    if not registry.versions:
        known_dataset(read_document(workspace.params).get("datasets") or {}, name)
    return registry


def resolve(workspace: Workspace, reference: str) -> tuple[str, Version]:
    name, _, wanted = reference.partition("@")
    return name, open_registry(workspace, name).find(wanted)


def open_model(workspace: Workspace, reference: str) -> Classifier:
    from vendimia.models.classifier import Classifier

    name, version = resolve(workspace, reference)
    return Classifier(model_folder(workspace, name, version), workspace.cache, version.version)


def model_folder(workspace: Workspace, name: str, version: Version) -> Path:
    return versioned(workspace, name, version, workspace.dataset(name).model)


def versioned(workspace: Workspace, name: str, version: Version, output: Path) -> Path:
    """A stage's output as it was in that version."""
    relative = workspace.relative(output)
    key = f"versions/{version.commit[:16]}-{relative.replace('/', '-')}"
    target = cache_path(key, workspace.state, workspace.cache)
    if not target.exists():
        # Placing it a second time would delete it under whoever placed it first.
        with FileLock(target.parent.with_suffix(".lock")):
            try:
                if not target.exists():
                    _place(workspace, _recorded_md5(workspace, version, relative), target)
            except (UserError, TransientError) as error:
                raise type(error)(f"{name}@{version.version} cannot be fetched: {error}") from None
    return target


def _recorded_md5(workspace: Workspace, version: Version, output: str) -> str:
    """Users' stages are passed over: they may have no outputs, or one with the same path under another `wdir`."""
    lock = YAML(typ="safe").load(Git(workspace.root).ask("show", f"{version.commit}:dvc.lock") or "stages: {}")
    ours = (stage for stage in lock["stages"].values() if str(stage["cmd"]).startswith(STAGE_COMMAND))
    if md5s := [out["md5"] for stage in ours for out in stage.get("outs", ()) if out["path"] == output]:
        return str(md5s[0])
    raise UserError(f"the dvc.lock of its commit does not record {output}.")


def _place(workspace: Workspace, md5: str, target: Path) -> None:
    with atomic(target) as draft:
        if not md5.endswith(".dir"):
            _link(dvc.cached(workspace, md5), draft)
            return
        draft.mkdir()
        for entry in read_json(dvc.cached(workspace, md5)):
            _link(dvc.cached(workspace, entry["md5"]), draft / Path(entry["relpath"]).name)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # DVC's cache may be on another disk
        shutil.copyfile(source, target)
