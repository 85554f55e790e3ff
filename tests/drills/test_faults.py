"""Kills, a full disk, a stopped S3, and racing clones."""

import contextlib
import json
import os
import shutil
import subprocess
import time
import uuid

import psutil
import pytest

from tests import bench, servers
from tests.bench import LEARNER, TINY, command, git, sets, stages_of, start, vendimia, wait_for
from vendimia import storage
from vendimia.layout import Workspace

RUN = ("--name", "leaves", "--only", "tiny,learner", *sets(*TINY, *LEARNER))
# Git's reference-transaction hook kills the run while it holds a ref's lock, or just after the write.
IN_GIT = ["prepared refs/heads/main", "committed refs/heads/main", "prepared @v1", "committed @v1", "prepared #prod"]
ON_FILE = [
    "data/leaves/originals/*.zip",
    ".vendimia/dvc.lock.before",
    "data/leaves/shards/*.parquet",
    "ledgers/leaves.csv",
    ".vendimia/checkpoints/*/*/*.pt",
    "runs/leaves/candidates/tiny/result.json",
    "models/leaves",
    "reports/leaves/index.html",
]
BY_CLOCK = [0.03, 0.1, 0.2, 0.3, 0.45, 0.6, 0.72]  # shares of an unbroken run's processor time


def marked(mark):
    """The living processes that descend from the command that was given this mark."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] if process.environ().get("DRILL_MARK") == mark else []
    return found


def worked(run):
    """Processor seconds so far: unlike the clock, they do not stretch on a busy machine."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root := psutil.Process(run.pid), *root.children(recursive=True)]:
            total += sum(process.cpu_times()[:4])
    return total


def own_environment(folder):
    return {"PREFECT_HOME": str(folder / "prefect"), "DRILL_MARK": uuid.uuid4().hex}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, leaves):
    workspace = Workspace(tmp_path_factory.mktemp("unbroken"))
    run, seconds = start(workspace, "run", leaves, *RUN), 0
    while run.poll() is None:
        seconds = max(seconds, worked(run))
        time.sleep(0.2)
    assert run.returncode == 0, run.stdout.read()
    return workspace, seconds


def candidates(workspace):
    return {
        path.parent.parent.name: json.loads(path.read_text())["sha256"]
        for path in workspace.root.glob("runs/*/*/*/bundle/*.json")
    }


@pytest.mark.parametrize("moment", [*IN_GIT, *ON_FILE, *BY_CLOCK])
def test_sigkill_then_the_same_command(unbroken, leaves, tmp_path, moment):
    workspace, env = Workspace(tmp_path / "ws"), own_environment(tmp_path)
    if moment in IN_GIT:
        phase, ref = moment.split()
        (hook := tmp_path / "reference-transaction").write_text(
            f'#!/bin/sh\n[ "$1" = {phase} ] && grep -q "{ref}" && kill -9 0\nexit 0\n'
        )
        hook.chmod(0o755)
        run = start(
            workspace,
            "run",
            leaves,
            *RUN,
            **env,
            GIT_CONFIG_COUNT="1",
            GIT_CONFIG_KEY_0="core.hooksPath",
            GIT_CONFIG_VALUE_0=str(tmp_path),
        )
    else:
        run = start(workspace, "run", leaves, *RUN, **env)
        reached = (
            (lambda: any(workspace.root.glob(moment)))
            if moment in ON_FILE
            else (lambda: worked(run) > moment * unbroken[1])
        )
        wait_for(lambda: run.poll() is not None or reached(), seconds=600, pause=0.02 if moment in ON_FILE else 0.2)
        run.kill()  # only the main process: its children must notice by themselves
    assert run.wait() == -9, run.stdout.read()
    wait_for(lambda: not marked(env["DRILL_MARK"]), seconds=60, pause=0.5)

    vendimia(workspace, "run", leaves, *RUN, **env)
    assert stages_of(workspace) == [("v1.0.0", "prod")]
    assert bench.weights(workspace) == bench.weights(unbroken[0])
    assert candidates(workspace) == candidates(unbroken[0]) != {}
    assert git(workspace, "status", "--porcelain") == ""
    wait_for(lambda: not marked(env["DRILL_MARK"]), seconds=10, pause=0.5)


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
@pytest.mark.parametrize("spare", [0, 250_000])
def test_a_full_disk(trained, leaves, tmp_path, prefect_api, spare):
    (disk := tmp_path / "disk").mkdir()
    command("mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk)
    try:
        workspace = Workspace(shutil.copytree(trained.root, disk / "ws"))
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - spare))
        run = ("run", "--only", "learner", *sets(*LEARNER))
        assert (
            "The disk is full"
            in vendimia(workspace, *run, ok=False, PREFECT_API_URL=prefect_api).stderr.splitlines()[-1]
        )
        assert ",rot," in vendimia(workspace, "predict", "leaves", leaves / "rot/leaf-0000.jpg").stdout
        assert "disk" in vendimia(workspace, "status", ok=False).stdout
        (disk / "filler").unlink()
        vendimia(workspace, *run, PREFECT_API_URL=prefect_api)
        assert [version["winner"] for version in bench.versions(workspace)] == ["tiny", "learner"]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture
def shared(workspace, s3, tmp_path, prefect_api, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_api)
    git(workspace, "init", "--bare", "--initial-branch=main", tmp_path / "origin")
    git(workspace, "remote", "add", "origin", tmp_path / "origin")
    command("dvc", "remote", "add", "-d", "store", f"{s3}/dvc", cwd=workspace.root)
    vendimia(workspace, "run")
    return workspace


def clone(tmp_path, name):
    command("git", "clone", tmp_path / "origin", tmp_path / name)
    return Workspace(tmp_path / name)


def test_s3_stops_during_a_push(shared, seaweed, s3, leaves, tmp_path):
    run = start(shared, "run", "--set", "seed=1", AWS_MAX_ATTEMPTS="1")
    next(line for line in run.stdout if line.startswith("Pushing"))
    seaweed.stop()
    said = run.stdout.read()
    assert run.wait() == 1
    assert f"Error: Could not push to the DVC remote 'store' at {s3}/dvc" in said
    assert git(Workspace(tmp_path / "origin"), "tag", "--list", "*@*") == "leaves@v1.0.0"
    assert ",rot," in vendimia(shared, "predict", "leaves", leaves / "rot/leaf-0000.jpg").stdout

    seaweed.start()

    def readable():
        with contextlib.suppress(Exception):
            return storage.read(f"{s3}/ready")

    wait_for(readable, pause=1)
    vendimia(shared, "run")
    fresh = clone(tmp_path, "fresh")
    assert ",rot," in vendimia(fresh, "predict", "leaves@v2", leaves / "rot/leaf-0000.jpg").stdout
    everything = git(shared, "log", "--all", "-p") + said + shared.dataset("leaves").report.read_text()
    everything += "".join(path.read_text() for path in (shared.state / "logs").iterdir())
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in everything


def test_two_clones_race_to_register(shared, tmp_path):
    clones = {shared: "seed=1", clone(tmp_path, "other"): "tiny.size=24"}
    for workspace in clones:
        (workspace.root / "notes.txt").write_text("staged")
        git(workspace, "add", "notes.txt")
        (workspace.root / "notes.txt").write_text("edited")
    runs = {workspace: start(workspace, "run", "--set", change) for workspace, change in clones.items()}
    said = {workspace: run.communicate()[0] for workspace, run in runs.items()}
    assert [run.returncode for run in runs.values()] == [0, 0], said
    [loser] = [workspace for workspace in runs if "leaves@v2.0.0 is now v3.0.0" in said[workspace]]
    assert "leaves: v3.0.0 (tiny)" in said[loser]
    vendimia(loser, "run")

    fresh = clone(tmp_path, "fresh")
    assert [version for version, _ in stages_of(fresh)] == ["v1.0.0", "v2.0.0", "v3.0.0", "v4.0.0"]
    assert len({str(bench.weights(fresh, f"leaves@{number}")) for number in (1, 2, 3, 4)}) == 4
    assert {"seed": 1, "size": 24}.items() <= bench.versions(fresh)[3]["lineage"]["settings"].items()
    for workspace in clones:
        assert (git(workspace, "show", ":notes.txt"), (workspace.root / "notes.txt").read_text()) == (
            "staged",
            "edited",
        )


def test_sorting_ten_times_more_takes_little_more_memory_and_survives_a_kill(trained, leaves, tmp_path):
    contents = [file.read_bytes() for file in sorted(leaves.glob("*/*"))]

    def heap(count):
        for number in range(count):
            (folder := tmp_path / f"heap{count}" / str(number // 200)).mkdir(parents=True, exist_ok=True)
            (folder / f"IMG_{number % 200:04}.jpg").write_bytes(contents[number % len(contents)] + str(number).encode())
        return tmp_path / f"heap{count}"

    def peak_memory(run):
        peak = 0
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [root := psutil.Process(run.pid), *root.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.3)
        assert run.returncode == 0, run.stdout.read()
        return peak

    # Both are large enough to start Spark, whose Java outweighs all the rest.
    workspace, small, large = Workspace(shutil.copytree(trained.root, tmp_path / "ws")), heap(5000), heap(50_000)
    peaks = [peak_memory(start(workspace, "sort", "leaves", each, f"{each}-sorted")) for each in (small, large)]
    print(f"peak memory: {peaks[0] / 1e6:.0f} MB for 5,000 files, {peaks[1] / 1e6:.0f} MB for 50,000")
    assert peaks[1] <= 1.5 * peaks[0]

    out = tmp_path / "killed"
    run = start(workspace, "sort", "leaves", large, out)
    wait_for((out / ".vendimia/journal/000015.json").exists, seconds=600, pause=0.01)
    servers.kill(run)
    assert not (out / "decisions.csv").exists()
    vendimia(workspace, "sort", "leaves", large, out)
    filed = [file.read_bytes() for file in out.glob("*/*") if file.parent.name != ".vendimia"]
    assert sorted(filed) == sorted(file.read_bytes() for file in large.glob("*/*"))
    assert (out / "decisions.csv").read_text() == (tmp_path / "heap50000-sorted/decisions.csv").read_text()
