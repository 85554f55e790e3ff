"""A training job on a machine that shares only S3 with the flow.

The flow leaves a description and the inputs under a folder on S3. The job rebuilds a minimal
workspace from them, runs the stage, uploads its output, and writes `outcome.json` last.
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
from vendimia.files import atomic, digest, file_hash, write_json
from vendimia.layout import Workspace
from vendimia.parallel import ordered_map
from vendimia.stages import run_stage

WEIGHTS = "start"  # a folder, with a file for each role
RELEASE = f"{__version__} {version_of('models')}"


def send(workspace: Workspace, params: Params, name: str, key: str, weights: Mapping[str, str], staging: str) -> str:
    """Upload what the job needs and S3 lacks. Returns the job's folder, which is named after all its inputs."""
    paths = workspace.dataset(name)
    inputs = [paths.examples, paths.order(key), *sorted(paths.shards.glob("*.parquet"))]
    files = {workspace.relative(path): path for path in inputs}
    files |= {f"{WEIGHTS}/{role}": Path(path) for role, path in weights.items()}

    def upload(path: Path) -> str:
        url = storage.join(staging, f"inputs/{file_hash(path)}")
        storage.copy_once(str(path), url)
        return url

    dataset = params.datasets[name].model_dump(include={"filters"}) | {"source": "-", "only": [key]}
    keys = filter(None, (key, params.candidates[key].screen, params.candidates[key].partner))
    description = {
        "name": name,
        "candidate": key,
        "code": RELEASE,
        "params": {
            "seed": params.seed,
            "datasets": {name: dataset},
            "candidates": {
                each: params.candidates[each].model_dump(exclude_unset=True, exclude={"refines"}) for each in keys
            },
        },
        "files": dict(zip(files, ordered_map(upload, files.values(), threads=4), strict=True)),
    }
    folder = storage.join(staging, f"jobs/{digest(description)}")
    storage.write(f"{folder}/job.json", json.dumps(description).encode())
    return folder


def outcome(folder: str) -> dict[str, Any]:
    """What the job last reported: its `files`, an `error`, or nothing."""
    url = f"{folder}/outcome.json"
    return dict(json.loads(storage.read(url))) if storage.exists(url) else {}


def receive(folder: str, output: Path) -> None:
    with atomic(output) as draft:
        _download({name: f"{folder}/output/{name}" for name in outcome(folder)["files"]}, draft)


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
    run_stage(workspace, "train", job["name"], job["candidate"], **handed)
    output = workspace.dataset(job["name"]).candidate(job["candidate"])
    names = [entry.name for entry in storage.walk(str(output))]
    for name in names:
        storage.copy(str(output / name), f"{folder}/output/{name}")
    return {"files": names}


def _log(event: progress.Event) -> None:
    if event.done == event.total:
        print(event.text + (" done" if event.total else ""), flush=True)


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
