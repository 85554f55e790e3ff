"""Clones that share a bare Git repository and a DVC remote."""

import shutil

import pytest

from tests import bench
from tests.bench import command, git, run_here, vendimia
from vendimia.errors import PassingError, UserError
from vendimia.layout import Workspace
from vendimia.workspace import store, sync
from vendimia.workspace.registry import Registry


@pytest.fixture
def first(workspace, tmp_path):
    git(workspace, "init", "--bare", "--initial-branch=main", tmp_path / "origin")
    git(workspace, "remote", "add", "origin", tmp_path / "origin")
    command("dvc", "remote", "add", "-d", "store", tmp_path / "store", cwd=workspace.root)
    run_here(workspace)
    sync.push(workspace)
    return workspace


def clone(tmp_path, name):
    command("git", "clone", tmp_path / "origin", tmp_path / name)
    return Workspace(tmp_path / name)


def published(tmp_path):
    return git(Workspace(tmp_path / "origin"), "tag", "--list", "*@*").split()


def test_a_fresh_clone_predicts_and_has_nothing_to_redo(first, leaves, tmp_path):
    second = clone(tmp_path, "second")
    assert bench.rows(vendimia(second, "predict", "leaves", leaves / "rot/leaf-0000.jpg").stdout)[0]["label"] == "rot"
    assert run_here(second) == []
    assert git(second, "rev-parse", "HEAD") == git(first, "rev-parse", "HEAD")


def test_the_loser_of_a_race_withdraws_and_loses_nothing(first, tmp_path):
    second = clone(tmp_path, "second")
    (second.root / "notes.txt").write_text("mine")
    git(second, "add", "notes.txt")
    run_here(first, "seed=1")
    run_here(second, "tiny.size=24")
    sync.push(first)
    with pytest.raises(UserError, match=r"withdrew .*leaves@v2\.0\.0: run the same command again"):
        sync.push(second)
    assert len(Registry(second, "leaves").versions) == 1

    run_here(second)
    sync.push(second)
    assert published(tmp_path) == ["leaves@v1.0.0", "leaves@v2.0.0", "leaves@v3.0.0"]
    settings = [version.record["lineage"]["settings"] for version in Registry(second, "leaves").versions]
    assert [(each["seed"], each["size"]) for each in settings] == [(0, 32), (1, 32), (1, 24)]
    assert git(second, "status", "--porcelain") == "A  notes.txt"
    assert git(second, "branch", "--list", "unpublished/*")


def test_a_version_whose_push_failed_goes_with_the_next(first, tmp_path):
    run_here(first, "seed=1")
    (tmp_path / "store").rename(tmp_path / "away")
    (tmp_path / "store").touch()
    with pytest.raises(PassingError, match="Could not push to the DVC remote 'store'"):
        sync.push(first)
    assert published(tmp_path) == ["leaves@v1.0.0"]
    (tmp_path / "store").unlink()
    (tmp_path / "away").rename(tmp_path / "store")
    run_here(first, "seed=2")
    sync.push(first)
    assert store.open_model(clone(tmp_path, "second"), "leaves@2").bundle.card.lineage["settings"]["seed"] == 1


def test_without_a_dvc_remote_git_is_never_pushed(workspace, tmp_path):
    git(workspace, "init", "--bare", tmp_path / "origin")
    git(workspace, "remote", "add", "origin", tmp_path / "origin")
    sync.push(workspace)
    assert git(Workspace(tmp_path / "origin"), "for-each-ref") == ""


def test_a_fresh_clone_rebuilds_a_version_after_its_source_is_gone(first, leaves, tmp_path):
    source = shutil.copytree(leaves, tmp_path / "source")
    run_here(first, *bench.LEARNER, source=str(source), name="leaves", only="learner")
    sync.push(first)
    shutil.rmtree(source)
    second = clone(tmp_path, "second")
    git(second, "switch", "--detach", "leaves@v2.0.0")
    command("dvc", "pull", "ingest@leaves", cwd=second.root)
    command("dvc", "repro", "--force", "--downstream", "prepare@leaves", cwd=second.root)
    for name in ("backbone.safetensors", "head.safetensors"):
        assert (second.dataset("leaves").model / name).read_bytes() == (
            first.dataset("leaves").model / name
        ).read_bytes()
