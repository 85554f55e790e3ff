"""After `forget`, a search of every file finds neither the picture nor its features."""

import hashlib
import shutil

import pytest

import vendimia
from tests import bench
from vendimia import storage
from vendimia.data.synthetic import draw_leaf
from vendimia.errors import TransientError, UserError
from vendimia.evaluation.gate import Verdict
from vendimia.features.extraction import cache_of
from vendimia.flows import forgetting, launch
from vendimia.labelling import answers, queue
from vendimia.layout import Workspace
from vendimia.report.results import result_of
from vendimia.sorting import corrections
from vendimia.watching.status import status_of
from vendimia.workspace import erasing, promotion
from vendimia.workspace.registry import Registry


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """The real driver and its push, without Prefect."""

    def run(workspace, changes, accept_shrink):
        bench.run_here(workspace, name=changes.name, push=True)
        return {changes.name: result_of(workspace, changes.name, changed=True)}

    monkeypatch.setattr(launch, "run", run)


def forget(workspace, *pictures, name="leaves"):
    plan = forgetting.plan(workspace, name, list(map(str, pictures)))
    return plan, " ".join(forgetting.carry_out(workspace, plan))


def traces(workspace, data, name="leaves"):
    """A piece of the file, and a piece of its feature vector."""
    engine = vendimia.load(name, workspace.root).engine
    [features] = cache_of(engine.key, workspace.cache).read([hashlib.sha256(data).hexdigest()])
    return data[-300:-100], features.tobytes()[200:600]


def holders(needles, *folders):
    files = (storage.join(str(folder), entry) for folder in folders for entry in names_in(folder))
    return [file for file in files if any(needle in storage.read(file) for needle in needles)]


def names_in(folder):
    if storage.is_url(str(folder)):
        return [entry.name for entry in storage.walk(folder)]
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def in_split(workspace, leaves, split):
    rows = bench.rows(bench.vendimia(workspace, "manifest", "leaves").stdout)
    return leaves / next(row["file"] for row in rows if row["split"] == split and row["file"].startswith("rot/"))


def label(workspace, file, name="leaves"):
    (table := file.with_suffix(".csv")).write_text(f"file,label\n{file.name},rot\n")
    answers.take(workspace, name, str(table), checked=False, dry_run=False)


def share(workspace, remote):
    bench.command("git", "init", "--bare", "--initial-branch=main", origin := workspace.root.with_name("origin"))
    bench.git(workspace, "remote", "add", "origin", origin)
    bench.command("dvc", "remote", "add", "-d", "store", remote, cwd=workspace.root)


def test_from_the_workspace_its_remote_and_another_clone(workspace, leaves, bucket, tmp_path):
    share(workspace, remote := f"{bucket}/dvc")
    draw_leaf("rot", 999).save(given := tmp_path / "given.png")
    label(workspace, given)
    bench.run_here(workspace, push=True)
    bench.command("git", "clone", tmp_path / "origin", tmp_path / "clone")
    bench.run_here(clone := Workspace.at(tmp_path / "clone"), push=True)
    sourced = in_split(workspace, leaves, "train")
    needles = [each for file in (sourced, given) for each in traces(workspace, file.read_bytes())]
    for place in (workspace.root, clone.root, remote):
        assert all(holders([needle], place) for needle in needles)

    plan, said = forget(workspace, f"rot/{sourced.name}", given)
    assert plan.not_rebuilt == plan.not_served == ["leaves@v1.0.0", "leaves@v2.0.0"]
    assert "Erased from the DVC remote 'store'" in said
    assert f"the source, which still has rot/{sourced.name}" in said
    assert holders(needles, workspace.root, remote) == []
    assert (sourced.exists(), vendimia.load("leaves", workspace.root).version) == (True, "v3.0.0")
    assert bench.vendimia(workspace, "manifest", "leaves").stdout.count(",forgotten") == 1
    with pytest.raises(TransientError, match="`vendimia forget` may have erased it"):
        launch.move_champion(workspace, "leaves", None)

    with pytest.raises(UserError, match="holds a forgotten picture"):
        launch.move_champion(clone, "leaves", None)

    label(workspace, given)
    assert bench.run_here(workspace, push=True) == []
    bench.run_here(clone, push=True)
    assert holders(needles, workspace.root, clone.root, remote) == []
    bench.command("git", "clone", tmp_path / "origin", tmp_path / "fresh")
    assert bench.run_here(Workspace.at(tmp_path / "fresh"), push=True) == []
    bench.command("dvc", "gc", "--all-tags", "--force", cwd=workspace.root)
    assert vendimia.load("leaves", workspace.root).predict(sourced)[0].label == "rot"


@pytest.mark.parametrize("kind", ["zip", "s3"])
def test_a_test_picture_of_an_archive_or_a_bucket(workspace, leaves, bucket, tmp_path, kind):
    source = shutil.make_archive(tmp_path / "leaves", "zip", leaves) if kind == "zip" else f"{bucket}/leaves"
    if kind == "s3":
        bench.upload(leaves, source)
    bench.run_here(workspace, source=source, name="leaves")
    needles = traces(workspace, (file := in_split(workspace, leaves, "test")).read_bytes())
    plan, _ = forget(workspace, hashlib.sha256(file.read_bytes()).hexdigest()[:12])
    assert (plan.not_rebuilt, plan.not_served) == (["leaves@v1.0.0"], [])
    assert holders(needles, workspace.root) == []
    assert bench.run_here(workspace) == []
    assert vendimia.load("leaves@v1", workspace.root).predict(file)[0].label == "rot"
    assert vendimia.evaluate("leaves", leaves, workspace.root).version == "v2.0.0"


def test_an_unlabelled_picture_of_a_heap_leaves_the_queue(named):
    file = storage.absolute(bench.rows(queue.table(named, "colours", 1))[0]["file"])
    needles = traces(named, storage.read(file), "colours")
    forget(named, file, name="colours")
    assert file not in queue.table(named, "colours", 200)
    assert holders(needles, named.root) == []


def test_the_champion_is_replaced_even_if_the_gate_refuses_and_stays_while_the_run_fails(
    workspace, leaves, monkeypatch
):
    needles = traces(workspace, (file := in_split(workspace, leaves, "train")).read_bytes())
    monkeypatch.setattr(promotion, "gate", lambda *args: Verdict(False, "it is worse"))
    with monkeypatch.context() as patch:
        patch.setattr(promotion, "register", None)
        with pytest.raises(UserError, match="not yet erased"):
            forget(workspace, file)
    assert vendimia.load("leaves", workspace.root).predict(file)[0].label == "rot"
    bench.run_here(workspace)
    assert "the one before held a forgotten picture" in result_of(workspace, "leaves", changed=True).verdict
    assert holders(needles, workspace.root) == []


def test_it_asks_first_and_refuses_what_would_leave_a_class_too_small(workspace, leaves):
    file = in_split(workspace, leaves, "train")
    asked = bench.vendimia(workspace, "forget", "leaves", file, ok=False)
    assert "no longer be served: leaves@v1.0.0" in asked.stdout
    assert "Erase them for good?" in asked.stderr
    with pytest.raises(UserError, match=r"Nothing was erased.*'healthy' has only 2"):
        forgetting.plan(workspace, "leaves", list(map(str, sorted(leaves.glob("healthy/*"))[2:])))
    for word, cause in (("leaf-0001.jpg", "several pictures"), ("nowhere.jpg", "neither a file")):
        with pytest.raises(UserError, match=cause):
            forgetting.plan(workspace, "leaves", [word])
    assert not workspace.forgotten.exists()


@pytest.mark.drill
def test_two_data_sets_then_letting_it_in_again_then_forgetting_it_again(workspace, leaves, tmp_path):
    share(workspace, remote := tmp_path / "store")
    bench.run_here(workspace, source=str(leaves), name="second", only="tiny", push=True)
    needles = traces(workspace, (file := in_split(workspace, leaves, "train")).read_bytes())
    assert forget(workspace, file)[0].datasets == ["leaves", "second"]
    assert holders(needles, workspace.root, remote) == []

    shutil.rmtree(workspace.forgotten)
    bench.run_here(workspace, push=True)
    bench.command("git", "clone", tmp_path / "origin", tmp_path / "fresh")
    assert bench.run_here(Workspace.at(tmp_path / "fresh"), push=True) == []
    assert all(holders([needle], remote) for needle in needles)
    forget(workspace, file)
    assert holders(needles, workspace.root, remote) == []


def test_a_rolled_back_champion_a_remote_that_is_away_and_data_of_the_users_own(workspace, leaves, tmp_path):
    source, backup = shutil.copytree(leaves, tmp_path / "source"), tmp_path / "backup"
    (mine := workspace.root / "mine").mkdir()
    (kept := mine / "own.png").write_bytes((file := in_split(workspace, source, "train")).read_bytes())
    needles = traces(workspace, file.read_bytes())
    for words in (("add", "mine"), ("remote", "add", "backup", backup), ("push", "-r", "backup")):
        bench.command("dvc", *words, cwd=workspace.root)
    label(workspace, shutil.move(file, tmp_path / "moved.png"))
    corrections.undo(workspace, "leaves", None)
    bench.run_here(workspace, source=str(source), name="leaves")
    launch.move_champion(workspace, "leaves", "v1")

    backup.rename(tmp_path / "away")
    with pytest.raises(UserError, match="could not be erased from the DVC remote 'backup'"):
        forget(workspace, kept)
    assert "not all erased" in status_of(workspace, "leaves").problems[0]
    (tmp_path / "away").rename(backup)
    bench.run_here(workspace)
    assert (status_of(workspace, "leaves").problems, Registry(workspace, "leaves").find().version) == ([], "v2.0.0")
    assert holders(needles[1:], workspace.root, backup) == []
    assert [len(holders(needles[:1], place)) for place in (workspace.root / ".dvc", backup)] == [1, 1]
    assert "DVC data of your own (1)" in erasing.last_erasure(workspace).shared[0]
