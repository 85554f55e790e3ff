"""A trial or a training job on a machine that shares only S3 with the flow.

The flow leaves a description and the inputs under a folder on S3. The job rebuilds a minimal
workspace from them, runs the step, uploads its output, and writes `outcome.json` last.
Features pass both ways through a shared cache beside the jobs' folders.
"""

import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vendimia import __version__, progress, storage
from vendimia.cache_keys import version_of
from vendimia.config.schema import Params
from vendimia.errors import UserError
from vendimia.files import atomic, digest, file_hash, read_json, write_json
from vendimia.layout import Workspace
from vendimia.listing import visible
from vendimia.parallel import ordered_map
from vendimia.stage_table import TRAIN, Stage
from vendimia.stages import run_stage
from vendimia.workspace import shared_cache

WEIGHTS = "start"  # a folder, with a file for each role
RELEASE = f"{__version__} {version_of('models')}"


def send(
    workspace: Workspace, params: Params, step: Stage, name: str, key: str, weights: Mapping[str, str], staging: str
) -> str:
    """Upload what the job needs and S3 lacks. Returns the job's folder, which is named after all its inputs."""
    paths = workspace.dataset(name)
    inputs = [paths.examples, *visible(paths.shards, "*.parquet")]
    if step is TRAIN:
        inputs.append(paths.order(key))
    files = {workspace.relative(path): path for path in inputs}
    files |= {f"{WEIGHTS}/{role}": Path(path) for role, path in weights.items()}

    def upload(path: Path) -> str:
        url = storage.join(staging, f"inputs/{file_hash(path)}")
        storage.copy_once(str(path), url)
        return url

    dataset = params.datasets[name].model_dump(include={"filters"}) | {"source": "-", "only": [key]}
    description = {
        "step": step.name,
        "name": name,
        "candidate": key,
        "code": RELEASE,
        "params": {
            "seed": params.seed,
            "datasets": {name: dataset},
            "candidates": {
                each: params.candidates[each].model_dump(exclude_unset=True) for each in _named_by(params, key)
            },
        },
        "files": dict(zip(files, ordered_map(upload, files.values(), threads=4), strict=True)),
    }
    folder = storage.join(staging, f"jobs/{digest(description)}")
    storage.write(f"{folder}/job.json", json.dumps(description).encode())
    _push_features(workspace, folder, name)
    return folder


def _named_by(params: Params, key: str) -> list[str]:
    """The candidate and those that its settings lead to. A change to any other must not make it a new job."""
    keys = [key]
    for each in keys:
        candidate = params.candidates[each]
        keys += sorted({candidate.refines or key, candidate.screen or key, candidate.partner or key} - set(keys))
    return keys


def _jobs(folder: str) -> str:
    return folder.rpartition("/")[0]


def _features(workspace: Workspace, folder: str) -> shared_cache.SharedCache:
    return shared_cache.at(workspace, _jobs(folder))


def _push_features(workspace: Workspace, folder: str, name: str) -> None:
    with shared_cache.optional("updated", _jobs(folder)):
        _features(workspace, folder).push(name, shared_cache.pictures_of(workspace, name))


def outcome(folder: str) -> dict[str, Any]:
    """What the job last reported: its `files` and `result`, an `error`, or nothing."""
    url = f"{folder}/outcome.json"
    return dict(json.loads(storage.read(url))) if storage.exists(url) else {}


def receive(workspace: Workspace, folder: str, name: str, key: str) -> Any:
    """Fetch a job's output, if it has one, and return its result."""
    if (reported := outcome(folder))["files"]:
        with atomic(workspace.dataset(name).candidate(key)) as draft:
            _download({file: f"{folder}/output/{file}" for file in reported["files"]}, draft)
    # This machine keeps them for when the staged copies expire, and for the gate.
    with shared_cache.optional("read", _jobs(folder)):
        _features(workspace, folder).pull(name, [key], any_cpu=True)
    for note, files in reported["portable"].items():
        write_json(workspace.portable(name) / Path(note).name, files)
    return reported["result"]


def _download(files: Mapping[str, str], root: Path) -> None:
    for name in files:
        if not (root / name).resolve().is_relative_to(root.resolve()):
            raise UserError(f"The job names the file '{name}', which is outside its folder.")
    list(ordered_map(lambda name: storage.copy(files[name], str(root / name)), files, threads=4))


def _run(folder: str, workspace: Workspace) -> dict[str, Any]:
    job = json.loads(storage.read(f"{folder}/job.json"))
    if job["code"] != RELEASE:
        raise UserError("The job's image holds another version of Vendimia than the flow: build and push it again.")
    _download(job["files"], workspace.root)
    write_json(workspace.params, job["params"])
    weights = {path.name: path for path in (workspace.root / WEIGHTS).iterdir()}
    handed = {"weights": weights, "checkpoints": f"{folder}/checkpoints"}
    name, key = job["name"], job["candidate"]
    with shared_cache.optional("read", _jobs(folder)):
        _features(workspace, folder).pull(name, [key], any_cpu=True)
    result = run_stage(workspace, job["step"], name, key, **handed)
    _push_features(workspace, folder, name)
    output = workspace.dataset(name).candidate(key)
    files = [entry.name for entry in storage.listing(str(output))]
    for file in files:
        storage.copy(str(output / file), f"{folder}/output/{file}")
    portable = {note.name: read_json(note) for note in visible(workspace.portable(name))}
    return {"files": files, "result": result, "portable": portable}


def _log(event: progress.Event) -> None:
    if event.done == event.total:
        print(event.text + (f": {event.total:,} done" if event.total else ""), flush=True)


def main(folder: str) -> int:
    from vendimia.stages.worker import failure

    with tempfile.TemporaryDirectory() as scratch, progress.listening(_log):
        try:
            result = _run(folder, Workspace.at(scratch))
        except Exception as error:
            result = failure(error)
            print(result["error"], flush=True)
    storage.write(f"{folder}/outcome.json", json.dumps(result).encode())
    return int("error" in result)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
