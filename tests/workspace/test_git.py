"""Git as people have it: narrow clones, ignore rules, line ends, signing and hooks."""

import shutil
import socket
import time

import pytest

from tests import bench
from tests.bench import command, git, run_here
from vendimia.data import feedback
from vendimia.errors import TransientError, UserError
from vendimia.files import file_hash
from vendimia.layout import Workspace
from vendimia.watching.status import status_of
from vendimia.workspace import labels, registry, store, sync
from vendimia.workspace.git import Git
from vendimia.workspace.registry import Registry


def publish(workspace, folder):
    git(workspace, "init", "--bare", "--initial-branch=main", folder / "origin")
    git(workspace, "remote", "add", "origin", folder / "origin")
    with (workspace.root / ".dvc/config").open("w") as config:
        config.write(f"[core]\nanalytics = false\nremote = store\n['remote \"store\"']\n    url = {folder / 'store'}\n")
    run_here(workspace, push=True)


@pytest.fixture(scope="module")
def origin(trained, tmp_path_factory):
    """A remote on which v2 was rolled back. Its branch `noted` ends in a commit of the user's, and `old` in v1."""
    folder = tmp_path_factory.mktemp("published")
    workspace = Workspace(shutil.copytree(trained.root, folder / "ws"))
    run_here(workspace, "seed=1")
    publish(workspace, folder)
    (versions := Registry(workspace, "leaves")).promote(versions.find("2"))
    versions.rollback()
    sync.push(workspace)
    git(workspace, "commit", "--allow-empty", "-m", "A note")
    git(workspace, "push", "origin", "HEAD:refs/heads/noted", "leaves@v1.0.0^{}:refs/heads/old")
    return folder / "origin"


def clone(origin, tmp_path, options=""):
    command("git", "clone", *options.split(), origin.as_uri(), tmp_path / "clone")
    return Workspace(tmp_path / "clone")


LACKING = ["--depth 1 --branch leaves@v2.0.0", "--depth 1 --branch noted", "--no-tags"]


@pytest.mark.parametrize("options", [*LACKING, "--single-branch --branch old"])
def test_a_narrow_clone_learns_of_the_rollback_and_then_needs_no_remote(origin, tmp_path, options):
    head = git(workspace := clone(origin, tmp_path, options), "rev-parse", "HEAD")
    assert status_of(workspace, "leaves").champion == "v1.0.0"
    git(workspace, "remote", "set-url", "origin", tmp_path / "gone")
    assert (Registry(workspace, "leaves").next_version(), git(workspace, "rev-parse", "HEAD")) == ("v3.0.0", head)
    assert store.resolve(workspace, "leaves")[1].version == "v1.0.0"


@pytest.mark.parametrize("options", LACKING)
def test_a_narrow_clone_without_its_remote_names_no_champion(origin, tmp_path, options):
    git(workspace := clone(origin, tmp_path, options), "remote", "set-url", "origin", tmp_path / "gone")
    for ask in (store.resolve, status_of):
        with pytest.raises(UserError, match=r"is shallow or was made without all tags.*gone"):
            ask(workspace, "leaves")
    if "v2" in options:
        assert store.resolve(workspace, "leaves@v2")[1].number == 2


def test_a_clone_that_lacks_nothing_waits_only_briefly_for_a_silent_remote(origin, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_SPARE_SECONDS", 0.3)
    workspace = clone(origin, tmp_path, "--single-branch")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        git(workspace, "remote", "set-url", "origin", f"git://127.0.0.1:{silent.getsockname()[1]}/origin")
        started = time.monotonic()
        assert Registry(workspace, "leaves").champion.number == 1
        assert time.monotonic() - started < 20


def test_a_slow_remote_is_waited_for_while_it_reports(workspace, tmp_path):
    git(workspace, "init", "--bare", tmp_path / "origin")
    hook(tmp_path / "origin/hooks/pre-receive", "for n in $(seq 15); do echo busy; sleep 0.1; done")
    assert "new branch" in Git(workspace.root).reach("push", str(tmp_path / "origin"), "main", patience=1)


def hook(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def add_label(workspace, picture):
    label = feedback.Label(label="healthy", by="person", name=picture.name, location=str(picture))
    labels.add(workspace, "leaves", feedback.Batch(name=feedback.next_name([], ""), labels={file_hash(picture): label}))


def test_the_users_settings_hooks_and_ignore_rules_keep_nothing_from_a_clone(leaves, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (home / "ignore").write_text("*.csv\n*.json\n*.lock\n*.yaml\n*.dvc\nfeedback/\nledgers/\nplots\n")
    for name in ("pre-commit", "prepare-commit-msg", "post-checkout", "reference-transaction", "post-index-change"):
        hook(home / "hooks" / name, "exit 1")
    (home / ".gitconfig").write_text(
        f"[core]\nexcludesFile = {home}/ignore\nautocrlf = true\nsafecrlf = true\n[color]\nui = always\n"
        "[commit]\ngpgsign = true\n[tag]\ngpgsign = true\n[gpg]\nprogram = false\n[fetch]\npruneTags = true\n"
    )
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(home / ".gitconfig"))
    monkeypatch.setenv("GIT_LITERAL_PATHSPECS", "1")
    (root := tmp_path / "ws").mkdir()
    git(workspace := Workspace(root), "init", "--initial-branch=main")
    git(workspace, "config", "core.hooksPath", home / "hooks")
    run_here(workspace, *bench.TINY, source=str(leaves), name="leaves", only="tiny")
    add_label(workspace, leaves / "rot/leaf-0000.jpg")
    git(workspace, "config", "--unset", "core.hooksPath")
    publish(workspace, tmp_path)

    other = clone(tmp_path / "origin", tmp_path)
    assert b"\r\n" in other.params.read_bytes()
    assert {"ledgers/leaves.csv", "metrics/leaves.json", "plots/leaves/curves.csv"} < {*git(other, "ls-files").split()}
    run_here(other)
    assert len(labels.batches(other, "leaves")) == 1
    assert [each.number for each in Registry(other, "leaves").versions] == [1, 2]
    assert git(other, "rev-parse", "HEAD") == git(workspace, "rev-parse", "HEAD")


def test_an_ignored_configuration_stays_private(workspace):
    git(workspace, "rm", "--cached", ".dvc/config")
    git(workspace, "commit", "-m", "Keep the configuration private")
    Git(workspace.root).exclude_file().write_text("/.dvc/config\n")
    Git(workspace.root).commit([".dvc/config"], "Update")
    assert git(workspace, "ls-files", ".dvc/config") == ""


def test_a_pre_push_hook_is_obeyed_and_named(workspace, tmp_path):
    hook(workspace.root / ".git/hooks/pre-push", "echo not today; exit 1")
    with pytest.raises(TransientError, match=r"not today.*Your hook .*pre-push"):
        publish(workspace, tmp_path)
    assert git(Workspace(tmp_path / "origin"), "for-each-ref") == ""


def test_a_failure_of_git_is_an_error_in_its_words(workspace):
    workspace.params.write_text("seed: 1")
    (workspace.root / ".git/index.lock").touch()
    with pytest.raises(UserError, match=r"`git add` failed: .*index\.lock"):
        Git(workspace.root).commit(["params.yaml"], "Update")


def test_a_process_reads_each_tag_once_and_parses_only_the_records_that_it_uses(workspace, monkeypatch):
    first, read, objects = Registry(workspace, "leaves"), [], Git.objects
    monkeypatch.setattr(Git, "objects", lambda git, hashes: (read.extend(hashes), objects(git, hashes))[1])
    git(workspace, "commit", "--allow-empty", "-m", "Another night")
    added = first.register({"winner": "ñandú"})
    assert Registry(workspace, "leaves").versions == first.versions
    assert Registry(workspace, "leaves").champion.number == 1
    assert read == [git(workspace, "rev-parse", "leaves@v2.0.0")]
    assert "record" not in vars(Registry(workspace, "leaves").find("2"))
    first.amend(added, {"winner": "other"})
    assert Registry(workspace, "leaves").find("2").record == {"winner": "other"}


def test_tags_by_hand_are_read_as_gto_reads_them(workspace):
    git(workspace, "tag", "leaves@v2.0.0")
    git(workspace, "tag", "leaves@v3.0.0", "-a", "-m", "")
    git(workspace, "tag", "leaves@v4.0.0", "-m", 'Signed\n\n{"winner": "mine"}\n-----BEGIN PGP SIGNATURE-----')
    git(workspace, "tag", "leaves@draft", "-m", "Not a version")
    by_hand = Registry(workspace, "leaves").versions[1:]
    assert [(each.number, each.record) for each in by_hand] == [(3, {}), (4, {"winner": "mine"})]
