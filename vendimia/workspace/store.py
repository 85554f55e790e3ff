"""Get the files of any registered version, from this clone's DVC cache or from the remote."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ruamel.yaml import YAML

from vendimia.config.params import known_dataset, peek
from vendimia.errors import TransientError, UserError
from vendimia.files import read_json
from vendimia.layout import STAGE_COMMAND, Workspace
from vendimia.workspace import dvc
from vendimia.workspace.git import Git, GitError
from vendimia.workspace.registry import Registry, Version

if TYPE_CHECKING:
    from vendimia.models.bundle import Bundle
    from vendimia.models.classifier import Classifier


def open_registry(workspace: Workspace, name: str) -> Registry:
    """A data set's versions stay usable after it has left params.yaml, and while that file has a mistake."""
    try:
        registry = Registry(workspace, name)
    except GitError as error:  # such as a workspace that is another user's, where Git says how to trust it
        raise UserError(f"Git cannot read the workspace: {error}") from None
    if not registry.versions:
        known_dataset(peek(workspace.params).get("datasets") or {}, name)
    return registry


def resolve(workspace: Workspace, reference: str) -> tuple[str, Version]:
    name, _, wanted = reference.partition("@")
    return name, open_registry(workspace, name).find(wanted)


def open_model(workspace: Workspace, reference: str, *, gpu: bool = False, lazy: bool = False) -> Classifier:
    from vendimia.models.classifier import Classifier

    name, version = resolve(workspace, reference)
    return Classifier(bundle(workspace, name, version), workspace.cache, version.version, gpu=gpu, lazy=lazy)


def bundle(workspace: Workspace, name: str, version: Version) -> Bundle:
    from vendimia.models.bundle import Bundle

    files = versioned_folder(workspace, name, version, workspace.dataset(name).model)
    return Bundle({key: str(path) for key, path in files.items()})


def versioned(workspace: Workspace, name: str, version: Version, output: Path) -> Path:
    """Where DVC's cache has a stage's output of that version. For a folder, that is its listing."""
    with _fetching(workspace, name, version):
        return dvc.cached(workspace, recorded_md5(workspace, version, output))


def versioned_folder(
    workspace: Workspace, name: str, version: Version, output: Path, only: str = ""
) -> dict[str, Path]:
    listing = [each for each in read_json(versioned(workspace, name, version, output)) if only in ("", each["relpath"])]
    return {entry["relpath"]: fetched(workspace, name, version, entry["md5"]) for entry in listing}


def fetched(workspace: Workspace, name: str, version: Version, md5: str) -> Path:
    with _fetching(workspace, name, version):
        return dvc.cached(workspace, md5)


@contextmanager
def _fetching(workspace: Workspace, name: str, version: Version) -> Iterator[None]:
    try:
        yield
    except (UserError, TransientError) as error:
        message = f"{name}@{version.version} cannot be fetched: {error}"
        if workspace.forgotten.exists():
            message += (
                " If `forget` of release 0.2.0 deleted its files, name another version, as in "
                f"`vendimia promote {name} VERSION`."
            )
        raise type(error)(message) from None


def recorded_md5(workspace: Workspace, version: Version, output: Path) -> str:
    """The hash under which DVC keeps a stage's output of that version."""
    lock = Git(workspace.root).ask("show", f"{version.commit}:dvc.lock") or "stages: {}"
    if md5 := recorded_outputs(lock).get(path := workspace.relative(output)):
        return md5
    raise UserError(f"the dvc.lock of its commit does not record {path}.")


@functools.lru_cache(maxsize=4)
def recorded_outputs(lock: str) -> dict[str, str]:
    """Each one's hash. Users' stages are passed over: they may have one with the same path under another `wdir`."""
    stages = YAML(typ="safe").load(lock)["stages"].values()
    ours = [stage for stage in stages if str(stage["cmd"]).startswith(STAGE_COMMAND)]
    return {out["path"]: str(out["md5"]) for stage in reversed(ours) for out in stage.get("outs", ())}
