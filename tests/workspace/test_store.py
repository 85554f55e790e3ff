"""Opening registered versions: beside users' stages, and where nothing can be written."""

import shutil
import subprocess
import sys

import pytest

from tests import bench
from tests.bench import command, git, run_here
from vendimia.errors import UserError
from vendimia.layout import Workspace
from vendimia.workspace import store
from vendimia.workspace.registry import Version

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
        store.bundle(workspace, "leaves", Version("v9.0.0", commit, 0))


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


def test_every_reader_works_in_a_read_only_workspace(workspace, leaves, tmp_path, read_only):
    asked = [("predict", "leaves", leaves / "healthy"), ("manifest", "leaves@1"), ("models", "leaves")]
    expected = [bench.vendimia(workspace, *words).stdout for words in asked]
    assert [read_only([workspace.root], "vendimia", "-C", workspace.root, *words).stdout for words in asked] == expected

    shutil.rmtree(workspace.state)
    done = read_only([workspace.root], "vendimia", "-C", workspace.root, "export", "leaves", tmp_path / "model.onnx")
    assert done.stdout.startswith(f"Wrote {tmp_path}/model.onnx")


@pytest.mark.usefixtures("read_only")
def test_sort_does_without_a_cache_that_it_may_not_enter(workspace, leaves, tmp_path):
    asked = ("vendimia", "-C", workspace.root, "sort", "leaves", leaves)
    expected = command(*asked, tmp_path / "out", "--dry-run").stdout
    (closed := workspace.cache / "features").mkdir(parents=True, exist_ok=True)
    closed.chmod(0)
    try:
        command("unshare", "--user", *asked, tmp_path / "out")  # there, permissions bind root too
    finally:
        closed.chmod(0o755)
    assert (tmp_path / "out/decisions.csv").read_text() == expected


@pytest.mark.parametrize("origin", ["remote", "cache elsewhere"])
def test_a_read_only_clone_keeps_its_model_in_vendimia_cache(workspace, leaves, tmp_path, read_only, origin):
    git(workspace, "clone", ".", tmp_path / "clone")
    clone, cache = Workspace(tmp_path / "clone"), tmp_path / "cache"
    is_remote = origin == "remote"
    settings = "[core]\nremote = store\n['remote \"store\"']\nurl = " if is_remote else "[cache]\ndir = "
    (clone.root / ".dvc/config.local").write_text(f"{settings}{workspace.root}/.dvc/cache\n")
    script = "import sys, vendimia; print(vendimia.load('leaves', sys.argv[1]).predict(sys.argv[2])[0].label)"
    load = (sys.executable, "-c", script, clone.root, leaves / "rot/leaf-0000.jpg")

    assert read_only([clone.root, workspace.root], *load, VENDIMIA_CACHE=str(cache)).stdout == "rot\n"
    assert cache.exists() == is_remote
    if is_remote:
        shutil.rmtree(workspace.root)
        assert read_only([clone.root, cache], *load, VENDIMIA_CACHE=str(cache)).stdout == "rot\n"


def test_a_loaded_model_needs_its_files_no_more(workspace, leaves):
    model = store.open_model(workspace, "leaves")
    shutil.rmtree(workspace.root)
    assert model.predict(leaves / "rot/leaf-0000.jpg")[0].label == "rot"


def test_a_workspace_that_git_refuses_is_a_plain_error(workspace, monkeypatch):
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    with pytest.raises(UserError, match=r"Git cannot read the workspace: .*safe\.directory"):
        store.open_model(workspace, "leaves")
