"""The packages of infra/serving.Dockerfile, in a fresh environment. No Docker engine is needed."""

import shutil
import sys

import httpx
import pytest

import vendimia
from tests import bench
from tests.bench import ROOT, command
from vendimia.layout import Workspace


@pytest.mark.drill
def test_a_small_environment_serves_a_fresh_clone_from_s3_with_a_filter(workspace, leaves, bucket, tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    for name in (line[1:].rstrip("/") for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copyfile)(ROOT / name, source / name)
    command(sys.executable, "-m", "venv", venv)
    wanted = "--constraint", source / "constraints.txt", "--requirement", source / "infra/serving.txt"
    command(venv / "bin/pip", "install", "--no-compile", *wanted)
    command(venv / "bin/pip", "install", "--no-deps", source)
    size = sum(file.lstat().st_size for file in venv.rglob("*"))
    print(f"The environment has {size / 1e6:.0f} MB.")
    assert size < 600e6
    assert not [name for name in ("torch", "pyspark", "prefect") if list(venv.glob(f"lib/*/site-packages/{name}"))]

    bench.run_here(workspace, "filters=[mean]")
    command("git", "init", "--bare", "--initial-branch=main", tmp_path / "origin")
    bench.git(workspace, "remote", "add", "origin", tmp_path / "origin")
    command("dvc", "remote", "add", "-d", "store", f"{bucket}/dvc", cwd=workspace.root)
    bench.git(workspace, "commit", "-m", "Add a remote", ".dvc/config")
    bench.vendimia(workspace, "promote", "leaves", "v2")
    command("git", "clone", tmp_path / "origin", tmp_path / "clone")
    clone, file, path = Workspace.at(tmp_path / "clone"), next(leaves.glob("rot/*")), f"{venv}/bin:/usr/bin:/bin"
    with bench.serving(clone, "serve", "leaves", "--collect", PATH=path) as server:
        answer = httpx.post(f"{server.url}predict", files={"file": file.read_bytes()}, trust_env=False).json()
        assert httpx.get(f"{server.url}static/serve.js", trust_env=False).status_code == 200
        assert "v2.0.0" in bench.vendimia(clone, "status", PATH=path).stdout
    [expected] = vendimia.load("leaves", workspace.root).predict(file)
    assert (answer["version"], answer["predictions"][0]["confidence"]) == ("v2.0.0", round(expected.confidence, 6))
    assert "Traceback" not in server.said
