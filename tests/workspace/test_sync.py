"""Clones that share a bare Git repository and a DVC remote."""

import shutil
import socket
import sys
import time

import gto.api
import pytest

from tests import bench
from tests.bench import command, git, run_here, vendimia
from vendimia.config.params import read_document
from vendimia.data.ledger import read_ledger
from vendimia.data.synthetic import draw_set
from vendimia.errors import TransientError, UserError
from vendimia.layout import Workspace
from vendimia.workspace import promotion, store, sync
from vendimia.workspace.registry import Registry


@pytest.fixture
def first(workspace, tmp_path):
    git(workspace, "init", "--bare", "--initial-branch=main", tmp_path / "origin")
    git(workspace, "remote", "add", "origin", tmp_path / "origin")
    command("dvc", "remote", "add", "-d", "store", tmp_path / "store", cwd=workspace.root)
    run_here(workspace)
    sync.push(workspace)
    return workspace


@pytest.fixture
def seeds_tie(monkeypatch):
    """For tests in which two seeds stand for two equally good models. On 74 pictures they are points apart."""
    monkeypatch.setattr("vendimia.evaluation.gate.TIE", 0.2)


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


def registry_of(workspace):
    """Each version's model, and the champion's number."""
    registry = Registry(workspace, "leaves")
    return [version.identity for version in registry.versions], registry.champion.number


def promote(workspace, number):
    registry = Registry(workspace, "leaves")
    registry.promote(registry.find(number))


def commit_a_note(workspace, name, text="note"):
    (workspace.root / name).write_text(text)
    git(workspace, "add", name)
    git(workspace, "commit", "-m", "A note", name)


@pytest.mark.parametrize("own_commit", [False, True])
def test_a_teammates_commit_leaves_unpublished_versions_as_they_are(workspace, tmp_path, own_commit):
    git(workspace, "init", "--bare", "--initial-branch=main", tmp_path / "origin")
    git(workspace, "remote", "add", "origin", tmp_path / "origin")
    command("dvc", "remote", "add", "-d", "store", tmp_path / "store", cwd=workspace.root)
    git(workspace, "commit", "-m", "Add a remote", ".dvc/config")
    git(workspace, "push", "origin", "main")  # which sends no tags
    commit_a_note(mate := clone(tmp_path, "mate"), "theirs.txt")
    git(mate, "push")
    if own_commit:
        commit_a_note(workspace, "mine.txt")
    before = git(workspace, "for-each-ref", "refs/tags")
    assert "nothing changed" in vendimia(workspace, "run").stdout
    assert git(workspace, "for-each-ref", "refs/tags") == before
    assert (workspace.root / "theirs.txt").exists()
    assert published(tmp_path) == ["leaves@v1.0.0"]


def test_the_loser_of_a_race_is_renumbered_gated_and_published(first, leaves, tmp_path):
    second = clone(tmp_path, "second")
    (second.root / "notes.txt").write_text("mine")
    git(second, "add", "notes.txt")
    run_here(first, "seed=1")
    run_here(second, "tiny.size=24")
    run_here(second, *bench.HOPELESS, only="hopeless")
    promote(second, "3")
    Registry(second, "leaves").rollback()
    time.sleep(4)  # tags that follow each other within a second are dated ahead
    promote(first, "2")
    theirs, ours = registry_of(first)[0], registry_of(second)[0]
    sync.push(first)
    sync.push(second)

    fresh = clone(tmp_path, "fresh")
    assert registry_of(fresh) == registry_of(second) == (theirs + ours[1:], 3)
    gates = [version.record["gate"]["reason"] for version in Registry(fresh, "leaves").versions]
    assert " than v2.0.0 (right answers" in gates[2]
    assert gates[3] == "it was rolled back"
    assert gto.api.show(str(fresh.root), "leaves#prod")[0]["version"] == "v3.0.0"
    assert [store.open_model(fresh, f"leaves@{n}").bundle.identity for n in (1, 2, 3, 4)] == theirs + ours[1:]
    assert git(second, "status", "--porcelain") == "A  notes.txt"

    run_here(second, only="tiny")
    settings = Registry(second, "leaves").versions[4].record["lineage"]["settings"]
    assert (settings["seed"], settings["size"]) == (1, 24)


@pytest.mark.drill
def test_a_renumbered_version_that_is_worse_is_held_even_if_the_gate_was_cut_short(first, tmp_path, monkeypatch):
    run_here(first, *bench.HOPELESS, only="hopeless")
    promote(first, "2")
    sync.push(first)
    second = clone(tmp_path, "second")
    run_here(second, "seed=1")  # as hopeless, and no worse
    Registry(second, "leaves").amend(
        latest := Registry(second, "leaves").find("3"), latest.record | {"gate": {"promote": True, "reason": ""}}
    )
    promotion.apply_verdict(second, "leaves")
    run_here(first, "seed=1", only="tiny")
    sync.push(first)
    with monkeypatch.context() as patch:
        patch.setattr(promotion, "_judge", lambda *args: sys.exit())
        with pytest.raises(SystemExit):
            sync.push(second)
    assert registry_of(second) == ([*registry_of(first)[0], latest.identity], 3)
    sync.pull(second)
    assert Registry(second, "leaves").find("4").record["gate"]["reason"].startswith("it is worse")
    assert registry_of(second)[1] == 3


def test_the_same_model_from_two_clones_is_one_version(first, tmp_path):
    second = clone(tmp_path, "second")
    for workspace in (first, second):
        run_here(workspace, "seed=1")
    for workspace in (first, second):
        sync.push(workspace)
    assert published(tmp_path) == ["leaves@v1.0.0", "leaves@v2.0.0"]
    assert registry_of(first) == registry_of(second)
    assert run_here(second) == []


def test_a_rollback_that_comes_later_than_the_other_clones_promotion_stands(first, tmp_path):
    run_here(first, "seed=1")
    promote(first, "2")
    sync.push(first)
    second = clone(tmp_path, "second")
    run_here(first, "seed=2")
    promote(first, "3")
    sync.push(first)
    time.sleep(4)
    Registry(second, "leaves").rollback()
    sync.push(second)
    run_here(first)
    assert registry_of(first) == registry_of(second) == (registry_of(first)[0], 1)


@pytest.mark.usefixtures("seeds_tie")
@pytest.mark.drill
def test_a_conflict_that_needs_a_person_changes_no_tag_and_its_advice_works(first, tmp_path):
    second = clone(tmp_path, "second")
    run_here(first, "seed=1")
    run_here(second, "seed=2")
    sync.push(first)
    before = registry_of(second)
    with pytest.raises(UserError, match=r"params\.yaml.*`git pull --no-rebase origin main`"):
        sync.push(second)
    assert registry_of(second) == before
    git(second, "pull", "--no-rebase", "-X", "theirs", "origin", "main")
    run_here(second)
    sync.push(second)
    # The merge gave up this clone's setting, so the other's model follows this one's as the champion.
    theirs = registry_of(first)[0]
    assert registry_of(clone(tmp_path, "fresh")) == ([*theirs, before[0][1], theirs[1]], 4)


@pytest.mark.drill
def test_both_clones_keep_their_stages_and_their_ledgers_entries(first, leaves, tmp_path):
    source = shutil.copytree(leaves, tmp_path / "source")
    run_here(first, source=str(source), name="leaves")
    sync.push(first)
    clones = {"first": first, "second": clone(tmp_path, "second")}
    sync.pull(clones["second"])
    for number, (name, workspace) in enumerate(clones.items()):
        draw_set(source, {"rot": 4}, first=100 + 4 * number)
        command("dvc", "stage", "add", "-n", name, "-d", "params.yaml", "true", cwd=workspace.root)
        run_here(workspace)
    ledgers = [read_ledger(workspace.dataset("leaves").ledger) for workspace in clones.values()]
    for workspace in clones.values():
        sync.push(workspace)
    merged = read_ledger(clones["second"].dataset("leaves").ledger)
    assert merged[: len(ledgers[0])] == ledgers[0]
    assert sorted(entry.hash for entry in merged) == sorted(entry.hash for entry in ledgers[1])
    assert set(clones) <= set(read_document(clones["second"].root / "dvc.yaml")["stages"])


@pytest.mark.drill
def test_a_version_deleted_from_the_remote_is_kept_here_and_not_published_again(first, tmp_path):
    run_here(first, *bench.HOPELESS, only="hopeless")
    sync.push(first)
    second, third = clone(tmp_path, "second"), clone(tmp_path, "third")
    git(second, "tag", "-d", "leaves@v2.0.0")
    git(second, "push", "origin", ":leaves@v2.0.0")
    old = git(first, "rev-parse", "leaves@v2.0.0")
    for workspace in (first, first, third):
        sync.pull(workspace)
        sync.push(workspace)
    assert (published(tmp_path), len(registry_of(first)[0])) == (["leaves@v1.0.0"], 2)
    assert "deleted from the Git remote" in vendimia(first, "promote", "leaves", "v2", ok=False).stderr
    git(first, "pull", "--tags")  # as the manual's clean-up does

    run_here(second, "seed=1", only="tiny")
    sync.push(second)
    sync.pull(first)
    assert registry_of(first) == registry_of(second)
    assert git(first, "rev-parse", git(first, "tag", "--list", "replaced/*")) == old

    git(first, "init", "--bare", "--initial-branch=main", tmp_path / "moved")
    git(first, "remote", "set-url", "origin", tmp_path / "moved")
    sync.pull(first)
    sync.push(first)
    assert git(Workspace(tmp_path / "moved"), "tag", "--list", "*@*").split() == published(tmp_path)


def test_a_version_whose_push_failed_goes_with_the_next(first, tmp_path):
    run_here(first, "seed=1")
    (tmp_path / "store").rename(tmp_path / "away")
    (tmp_path / "store").touch()
    with pytest.raises(TransientError, match="Could not push to the DVC remote 'store'"):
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


def test_a_git_remote_that_stalls_is_a_transient_fault(first, monkeypatch):
    monkeypatch.setattr("vendimia.workspace.git.REMOTE_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        git(first, "remote", "set-url", "origin", f"git://127.0.0.1:{silent.getsockname()[1]}/origin")
        with pytest.raises(TransientError, match="no answer for 1 seconds"):
            sync.pull(first)


@pytest.mark.drill
def test_promote_gets_past_a_champion_that_was_published_without_its_data(first, tmp_path):
    second = clone(tmp_path, "second")
    run_here(second, "tiny.size=24")
    run_here(first, "seed=1")
    promote(first, "2")
    git(first, "push", "--tags", "origin", "main")
    time.sleep(3)
    with pytest.raises(TransientError, match="cannot be fetched"):
        sync.push(second)
    assert "v1.0.0 is the champion" in vendimia(second, "promote", "leaves", "v1").stdout
    assert len(published(tmp_path)) == 3


def push_just_before(other, monkeypatch):
    """The next run pushes right after this clone has."""
    push = sync.push
    monkeypatch.setattr(sync, "push", lambda workspace: (push(other), push(workspace))[1])


def test_a_version_that_arrives_during_the_push_is_no_undo(first, tmp_path, monkeypatch):
    run_here(second := clone(tmp_path, "second"))
    run_here(first, "seed=1")
    commit_a_note(second, "note.txt")
    push_just_before(first, monkeypatch)
    for _ in range(2):
        run_here(second, push=True)
        assert published(tmp_path) == ["leaves@v1.0.0", "leaves@v2.0.0"]


@pytest.mark.usefixtures("seeds_tie")
@pytest.mark.drill
def test_an_undo_survives_a_race_to_push(first, tmp_path, monkeypatch):
    run_here(first, "seed=1", push=True)
    second = clone(tmp_path, "second")
    run_here(first, *bench.HOPELESS, only="hopeless")
    push_just_before(first, monkeypatch)
    run_here(second, "seed=0", push=True)
    models, champion = registry_of(second)
    assert (models[3], champion) == (models[0], 4)


@pytest.mark.usefixtures("seeds_tie")
def test_an_undo_takes_effect_in_a_shallow_clone(first, tmp_path):
    run_here(first, "seed=1")
    commit_a_note(first, "note.txt")
    sync.push(first)
    command("git", "clone", "--depth", "1", (tmp_path / "origin").as_uri(), tmp_path / "shallow")
    run_here(shallow := Workspace(tmp_path / "shallow"), "seed=0")
    models, champion = registry_of(shallow)
    assert (models[2], champion) == (models[0], 3)
