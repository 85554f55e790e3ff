"""Opening registered versions: beside users' stages, from several processes, and where nothing can be written."""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import bench
from tests.bench import command, git, run_here
from vendimia.errors import UserError
from vendimia.layout import Workspace
from vendimia.workspace import dvc, store
from vendimia.workspace.registry import Registry, Version

USERS_STAGES = """\
  announce:
    cmd: echo done
    deps: [metrics/leaves.json]
  bare:
    cmd: [echo one, echo two]
  copy:
    foreach: [leaves]
    do:
      wdir: site
      cmd: mkdir -p models && echo other > models/leaves
      outs: [models/leaves]
  note:
    cmd: echo año > note.txt
    outs: [{note.txt: {cache: false}}]
"""
MOUNTING = ("unshare", "--map-root-user", "--mount")


def test_users_stages_of_any_shape_leave_a_version_usable(workspace, tmp_path):
    (workspace.root / "site").mkdir()
    pipeline = workspace.root / "dvc.yaml"
    pipeline.write_text(pipeline.read_text().replace("\nstages:\n", f"\nstages:\n{USERS_STAGES}"))
    command("dvc", "repro", "--single-item", "announce", "bare", "copy@leaves", "note", cwd=workspace.root)
    run_here(workspace, "seed=1")
    assert "wdir: site" in pipeline.read_text()
    assert "copy@leaves:" in git(workspace, "show", "leaves@v2.0.0:dvc.lock")
    assert store.open_model(workspace, "leaves@2").bundle.card.lineage["settings"]["seed"] == 1
    assert len(bench.rows(bench.vendimia(workspace, "manifest", "leaves@2").stdout)) == sum(bench.LEAVES.values())


def test_a_version_tagged_on_a_commit_without_a_model_is_a_plain_error(workspace):
    commit = git(workspace, "commit-tree", "-m", "Empty", git(workspace, "hash-object", "-wt", "tree", "/dev/null"))
    with pytest.raises(UserError, match=r"leaves@v9\.0\.0 cannot be fetched: .* does not record models/leaves"):
        store.model_folder(workspace, "leaves", Version("v9.0.0", commit, 0))


def test_a_version_that_two_callers_unpack_at_once_is_never_replaced(workspace, monkeypatch):
    shutil.rmtree(workspace.state / "versions")
    cached, unpacking, opened = dvc.cached, threading.Event(), threading.Event()

    def slow_the_first_time(workspace, md5):
        if not unpacking.is_set():
            unpacking.set()
            opened.wait(3)
        return cached(workspace, md5)

    monkeypatch.setattr(dvc, "cached", slow_the_first_time)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(store.model_folder, workspace, "leaves", Registry(workspace, "leaves").champion)
        unpacking.wait()
        script = "import sys, vendimia; print(vendimia.load('leaves', sys.argv[1]).bundle.folder.stat().st_ino)"
        seen = command(sys.executable, "-c", script, workspace.root).stdout
        opened.set()
        assert slow.result().stat().st_ino == int(seen)


@pytest.fixture
def read_only(tmp_path):
    """Runs a command that sees some folders through read-only mounts, which bind root too."""
    if not shutil.which("unshare") or subprocess.run([*MOUNTING, "true"]).returncode:
        pytest.skip("needs Linux's mount namespaces")
    (tmp_path / "tmp").mkdir()

    def run(folders, *args, **env):
        mounts = "".join(f"mount -o bind,ro {folder} {folder} && ! touch {folder} && " for folder in folders)
        return command(*MOUNTING, "sh", "-c", f'{mounts}exec "$@"', "sh", *args, TMPDIR=str(tmp_path / "tmp"), **env)

    yield run
    assert not list((tmp_path / "tmp").glob("vendimia-*"))


def test_every_reader_works_in_a_read_only_workspace_that_never_unpacked_the_version(
    workspace, leaves, tmp_path, read_only
):
    asked = [("predict", "leaves", leaves / "healthy"), ("manifest", "leaves@1"), ("models", "leaves")]
    expected = [bench.vendimia(workspace, *words).stdout for words in asked]
    shutil.rmtree(workspace.state / "versions")
    assert [read_only([workspace.root], "vendimia", "-C", workspace.root, *words).stdout for words in asked] == expected

    shutil.rmtree(workspace.state)
    done = read_only([workspace.root], "vendimia", "-C", workspace.root, "export", "leaves", tmp_path / "model.onnx")
    assert done.stdout.startswith(f"Wrote {tmp_path}/model.onnx")


@pytest.mark.parametrize("origin", ["remote", "cache elsewhere"])
def test_a_read_only_clone_keeps_its_model_in_vendimia_cache(workspace, leaves, tmp_path, read_only, origin):
    git(workspace, "clone", ".", tmp_path / "clone")
    clone, cache = Workspace(tmp_path / "clone"), tmp_path / "cache"
    is_remote = origin == "remote"
    settings = "[core]\nremote = store\n['remote \"store\"']\nurl = " if is_remote else "[cache]\ndir = "
    (clone.root / ".dvc/config.local").write_text(f"{settings}{workspace.root}/.dvc/cache\n")
    shutil.copytree(workspace.cache / "graphs", cache / "graphs")
    script = "import sys, vendimia; print(vendimia.load('leaves', sys.argv[1]).predict(sys.argv[2])[0].label)"
    load = (sys.executable, "-c", script, clone.root, leaves / "rot/leaf-0000.jpg")

    assert read_only([clone.root, workspace.root], *load, VENDIMIA_CACHE=str(cache)).stdout == "rot\n"
    shutil.rmtree(workspace.root)
    assert read_only([clone.root, cache], *load, VENDIMIA_CACHE=str(cache)).stdout == "rot\n"


def test_a_forked_worker_that_ends_leaves_the_temporary_model_to_the_others(workspace, leaves, read_only):
    shutil.rmtree(workspace.state / "versions")
    script = (
        "import os, sys, vendimia; model = vendimia.load('leaves', sys.argv[1]); "
        "os.wait() if os.fork() else sys.exit(); print(model.engine.weights.exists())"
    )
    assert read_only([workspace.root], sys.executable, "-c", script, workspace.root).stdout == "True\n"


def test_a_workspace_that_git_refuses_is_a_plain_error(workspace, monkeypatch):
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    with pytest.raises(UserError, match=r"Git cannot read the workspace: .*safe\.directory"):
        store.open_model(workspace, "leaves")
