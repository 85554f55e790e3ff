import shutil

import pytest

from tests.bench import ROOT, command, git, run_here, vendimia
from vendimia.config.params import TEMPLATE, Changes, load_params
from vendimia.errors import UserError
from vendimia.files import read_json
from vendimia.layout import Workspace
from vendimia.workspace import pipeline, setup


def test_the_projects_root_is_a_workspace_for_both_studies():
    root = Workspace.at(ROOT)
    params = load_params(root.params)
    assert {name: dataset.source for name, dataset in params.datasets.items()} == {
        "grape": "kaggle:piyushmishra1999/plantvillage-grape",
        "logos": "kaggle:volkandl/car-brand-logos",
    }
    assert params.candidates == load_params(TEMPLATE).candidates
    assert (ROOT / "dvc.yaml").read_text() == pipeline.render(root, params, read_json(root.inputs))


def test_a_mistake_is_one_sentence_and_leaves_nothing_behind(tmp_path, leaves):
    fresh = Workspace(tmp_path / "new")
    for arguments in ([tmp_path / "nowhere"], [leaves, "--preset", "fast"], [leaves, "--name", "uvá"], []):
        said = vendimia(fresh, "run", *arguments, ok=False).stderr
        assert said.startswith("Error: ")
        assert said.count("\n") == 1
        assert not fresh.root.exists()


def test_a_folder_with_the_users_files_does_not_become_a_workspace(tmp_path, leaves):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(UserError, match="neither a workspace nor empty"):
        setup.configure(Workspace(tmp_path), Changes(name="leaves", source=str(leaves)))


def test_a_second_source_of_the_same_name_does_not_replace_the_first(workspace, leaves, tmp_path):
    with pytest.raises(UserError, match="has another source"):
        setup.with_source(workspace, Changes(source=str(shutil.copytree(leaves, tmp_path / "leaves"))))


def test_a_run_commits_only_its_own_files_and_no_credential(workspace):
    for name in ("staged.txt", "edited.txt"):
        (workspace.root / name).write_text("one")
    git(workspace, "add", "edited.txt")
    git(workspace, "commit", "-m", "Mine")
    git(workspace, "add", "staged.txt")
    for name in ("staged.txt", "edited.txt", "untracked.txt", ".gitignore"):
        with (workspace.root / name).open("a") as file:
            file.write("two\n")
    with (workspace.root / ".dvc/config").open("a") as config:
        config.write("['remote \"s\"']\n    url = s3://b\n    secret_access_key = hunter2\n")
    before = git(workspace, "status", "--porcelain"), git(workspace, "diff"), git(workspace, "diff", "--cached")
    run_here(workspace, "seed=1")
    assert git(workspace, "log", "-1", "--format=%s") == "Train leaves v2.0.0 with tiny"
    assert (
        git(workspace, "status", "--porcelain"),
        git(workspace, "diff"),
        git(workspace, "diff", "--cached"),
    ) == before


def test_a_stage_that_the_user_added_is_kept(workspace):
    command("dvc", "stage", "add", "-n", "mine", "-d", "metrics/leaves.json", "echo", "hello", cwd=workspace.root)
    setup.configure(workspace, Changes(preset="default"))
    stages = command("dvc", "stage", "list", "--name-only", cwd=workspace.root).stdout.split()
    assert {"mine", "race@leaves", "train@leaves-siglip2"} <= set(stages)


def test_a_users_stage_with_one_of_our_names_is_not_overwritten(workspace):
    command("dvc", "stage", "add", "-n", "download", "-d", "params.yaml", "true", cwd=workspace.root)
    before = (workspace.root / "dvc.yaml").read_text()
    with pytest.raises(UserError, match="a stage of yours called 'download'"):
        setup.configure(workspace, Changes())
    assert (workspace.root / "dvc.yaml").read_text() == before


def test_what_the_user_wrote_about_an_artifact_is_kept(workspace):
    path = workspace.root / "dvc.yaml"
    path.write_text(path.read_text().replace("type: model}", "type: model, desc: For the north field}"))
    setup.configure(workspace, Changes())
    assert "For the north field" in path.read_text()
