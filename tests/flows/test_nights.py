"""A small change starts little and computes little, and gives the model that a cold cache would."""

import re
import shutil

import pytest

from tests import bench
from tests.bench import TINY, command, git, run_here, vendimia
from vendimia.data.synthetic import draw_leaf, draw_set
from vendimia.features.cache import ArrayCache
from vendimia.files import read_json
from vendimia.layout import Workspace
from vendimia.models.engine import Engine
from vendimia.training import job, pretrained
from vendimia.workspace import dvc, state

RACERS = [
    f"candidates.{key}={{architecture: logo-cnn, size: {size}, presets: r, weights: start.safetensors}}"
    for key, size in (("small", 16), ("large", 32))
]


@pytest.fixture(scope="module")
def raced(tmp_path_factory, trained):
    """With both remotes. They and its source lie beside it."""
    workspace = Workspace.at(shutil.copytree(trained.root, tmp_path_factory.mktemp("raced") / "ws"))
    draw_set(workspace.root.with_name("source"), {"healthy": 40, "mildew": 40, "rot": 40})
    shutil.copyfile(next(workspace.cache.glob("weights/*.safetensors")), workspace.root / "start.safetensors")
    git(workspace, "add", "start.safetensors")
    git(workspace, "commit", "-m", "Add the weights")
    git(workspace, "init", "--bare", "--initial-branch=main", "../origin")
    git(workspace, "remote", "add", "origin", "../origin")
    command("dvc", "remote", "add", "-d", "store", "../store", cwd=workspace.root)
    run_here(workspace, *RACERS, "source=../source", name="leaves", preset="r", push=True)
    return workspace


@pytest.fixture
def here(raced, tmp_path):
    return Workspace.at(shutil.copytree(raced.root.parent, tmp_path / "all") / "ws")


@pytest.fixture
def calls(monkeypatch):
    """The trials, forward passes and builds of starting weights."""
    seen = []
    for owner, name in ((job, "trial"), (Engine, "run_trunk"), (pretrained, "serialised")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, name=name, **k: seen.append(name) or real(*a, **k))
    monkeypatch.setattr(job, "_seconds", lambda *args: 1)
    return seen


def grow(workspace, count, label="rot"):
    (folder := workspace.root.with_name("source") / label).mkdir(exist_ok=True)
    first = 1000 + len(list(folder.iterdir()))
    for seed in range(first, first + count):
        draw_leaf(label, seed).save(folder / f"new-{seed}.jpg")


def clone(workspace, name):
    command("git", "clone", "origin", name, cwd=workspace.root.parent)
    return Workspace.at(workspace.root.with_name(name))


def finalists(workspace):
    return sum(not each["reason"] for each in read_json(workspace.dataset("leaves").standings).values())


def test_the_race_is_run_again_only_once_the_changes_add_up_or_a_class_is_new(here, calls):
    def trials_after(*change):
        grow(here, *change)
        calls.clear()
        run_here(here)
        return calls.count("trial")

    assert [trials_after(8), trials_after(8), trials_after(1), trials_after(5, "scorch")] == [0, 2, 0, 2]


def test_a_fresh_clone_computes_only_the_new_pictures_and_all_make_the_same_model(here, calls):
    grow(here, 3)
    warm, cold = clone(here, "warm"), clone(here, "cold")
    run_here(warm)
    assert calls == ["run_trunk"] * 3 * finalists(warm)
    calls.clear()
    run_here(cold, "compute.feature_cache=none")
    assert calls.count("run_trunk") == 123 * finalists(cold)
    run_here(here)
    models = {bench.versions(each)[-1]["version"] for each in (here, warm, cold)}
    cards = [read_json(each.dataset("leaves").model / "bundle.json") for each in (here, warm, cold)]
    assert (models, cards[0], cards[1]) == ({"v3.0.0"}, cards[2], cards[2])


def test_a_small_change_starts_neither_prefect_nor_spark_nor_pytorch(here):
    vendimia(here, "run")  # for the report's heat maps
    (source := here.root.with_name("source")).joinpath("rot/leaf-0000.jpg").rename(source / "rot/renamed.jpg")
    (source / "rot/leaf-0001.jpg").unlink()
    here.log("stages").unlink()
    done = vendimia(here, "run", PYTHONPROFILEIMPORTTIME="1")
    assert "v3.0.0" in done.stdout
    assert "onnxruntime" in (imports := done.stderr + here.log("stages").read_text())
    assert not re.search(r"\| +(prefect|pyspark|torch)$", imports, re.M)


@pytest.mark.parametrize("damaged", ["data/leaves/examples.parquet", "models/leaves/head.safetensors", ".dvc/cache"])
def test_dvc_is_asked_again_as_soon_as_anything_of_its_is_touched(workspace, monkeypatch, damaged):
    run_here(workspace)
    with monkeypatch.context() as patch:
        patch.setattr(dvc, "stale", lambda *args: pytest.fail("DVC was asked"))
        assert state.stale_stages(workspace, ["leaves"]) == {}
    shutil.rmtree(path) if (path := workspace.root / damaged).is_dir() else path.write_bytes(path.read_bytes()[::-1])
    assert state.stale_stages(workspace, ["leaves"])


def test_spark_computes_the_features_that_threads_do(workspace):
    """Through the real worker, which has the driver's session do it."""
    [features] = workspace.cache.glob("features/*")
    expected = dict(zip(keys := ArrayCache(features).stored(), ArrayCache(features).packed(keys), strict=True))
    features.unlink()
    said = vendimia(workspace, "run", *bench.sets(*TINY, "compute.spark_master=local[1]", "tiny.regularisation=0.5"))
    assert "v2.0.0" in said.stdout
    assert workspace.log("spark").exists()
    assert dict(zip(keys, ArrayCache(features).packed(keys), strict=True)) == expected
