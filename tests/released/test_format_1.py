"""What users stored with the first release opens whole. make_format_1.py tells how these files came about."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import vendimia
from tests import bench
from vendimia.data import feedback
from vendimia.data.synthetic import draw_set
from vendimia.files import file_hash
from vendimia.layout import Workspace
from vendimia.sorting.corrections import learn
from vendimia.sorting.job import open_job
from vendimia.workspace import labels, setup, sync

STORED = Path(__file__).with_name("format-1")
ANSWERS = json.loads((STORED / "answers.json").read_text())
LABELS = {"IMG_0.jpg": "mildew", "blue.png": "healthy", "red.png": "rot"}


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(STORED / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Workspace(tmp_path / "ws")


def check_answers(stored, version):
    expected = ANSWERS[version]
    answers = vendimia.load(version, stored.root).predict([stored.root.parent / "heap" / name for name in expected])
    for answer, before in zip(answers, expected.values(), strict=True):
        assert (answer.label, answer.status, answer.reason) == (before["label"], before["status"], before["reason"])
        assert answer.probabilities == pytest.approx(before["probabilities"], abs=1e-4)


def manifest(stored, reference):
    return bench.rows(bench.vendimia(stored, "manifest", reference).stdout)


@pytest.mark.parametrize("version", ANSWERS)
def test_each_version_gives_the_answers_that_it_gave(stored, version):
    check_answers(stored, version)


def test_the_registry_and_the_manifests_are_as_they_were(stored):
    assert bench.stages_of(stored) == [("v1.0.0", "prod"), ("v2.0.0", None)]
    assert [version["winner"] for version in bench.versions(stored)] == ["kernel", "trained"]
    assert [len(manifest(stored, f"leaves@v{number}")) for number in (1, 2)] == [54, 53 + 5]
    assert "no champion before" in bench.vendimia(stored, "rollback", "leaves", ok=False).stderr


@pytest.mark.parametrize("is_new", [False, True], ids=["its export", "today's export"])
def test_the_released_snippet_still_runs(stored, tmp_path, monkeypatch, is_new):
    monkeypatch.chdir(tmp_path)
    if is_new:
        bench.vendimia(stored, "export", "leaves@v2.0.0", tmp_path / "grape.onnx")
    else:
        Path("leaves-v2.onnx").rename("grape.onnx")
    snippet = {}
    exec(Path(__file__).with_name("snippet.py.txt").read_text(), snippet)
    for name, before in ANSWERS["leaves@v2.0.0"].items():
        if before["label"]:
            expected = before["label"], pytest.approx(before["confidence"], abs=2e-3), before["status"] == "unsure"
            assert snippet["classify"](f"heap/{name}") == expected


def test_it_runs_on_with_its_splits_labels_and_sorted_folder(stored, tmp_path, prefect_api, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_api)
    splits = {row["hash"]: row["split"] for row in manifest(stored, "leaves@v2") if "labelled/" not in row["file"]}
    [filed] = (tmp_path / "sorted").glob("*/IMG_2.jpg")
    filed.rename(tmp_path / "sorted/healthy/IMG_2.jpg")
    assert "1 labelled by a person" in bench.vendimia(stored, "feedback", "leaves", tmp_path / "sorted").stdout
    draw_set(stored.root / ".pictures", {"rot": 3}, first=100)
    bench.vendimia(stored, "run", "--name", "leaves")

    assert "stage plan" not in (stored.root / "dvc.yaml").read_text()
    rows = manifest(stored, "leaves@v3")
    assert splits.items() < {row["hash"]: row["split"] for row in rows}.items()
    given = LABELS | {"IMG_2.jpg": "healthy"}
    assert {Path(row["file"]).name: row["label"] for row in rows if "person-labelled" in row["file"]} == given
    assert {row["split"] for row in rows if row["hash"] not in splits and "labelled/" in row["file"]} == {"train"}
    for version in ANSWERS:
        check_answers(stored, version)

    bench.vendimia(stored, "sort", "leaves@v3", tmp_path / "heap", tmp_path / "sorted")
    pictures = [file for file in (tmp_path / "heap").iterdir() if file.suffix != ".txt"]
    assert sorted(map(file_hash, (tmp_path / "sorted").glob("[!.]*/*"))) == sorted(map(file_hash, pictures))
    assert all((tmp_path / "sorted" / label / name).exists() for name, label in given.items())


def test_the_history_shows_what_that_release_withdrew_and_changed(stored):
    rows = bench.rows(bench.vendimia(stored, "feedback", "leaves", "--history").stdout)
    lost = [row for row in rows if row["before_by"] == "person"]
    assert [(row["file"], row["before"], row["after"]) for row in lost] == [
        ("IMG_0.jpg", "mildew", "rot"),
        ("blue.png", "healthy", ""),
        ("IMG_0.jpg", "rot", "mildew"),
    ]
    assert all(file_hash(Path(row["copy"])) == row["hash"] for row in rows)


def test_its_feedback_reaches_other_clones_even_after_a_gc(stored, tmp_path):
    bench.command("dvc", "gc", "--all-tags", "--force", cwd=stored.root)
    bench.command("dvc", "remote", "add", "-d", "store", tmp_path / "store", cwd=stored.root)
    labels.track(stored, "leaves")
    assert bench.git(stored, "status", "--porcelain", "--untracked-files=no") == "M .dvc/config"
    setup.commit(stored, "Add a remote")
    sync.push(stored)
    bench.command("git", "clone", stored.root, tmp_path / "clone")
    latest = feedback.latest(labels.batches(Workspace(tmp_path / "clone"), "leaves"))
    assert {each.name: each.label for each in latest.values() if each.by == "person"} == LABELS


def test_the_moves_that_it_took_are_not_taken_again_and_can_be_moved_back(stored, tmp_path):
    old, new = tmp_path / "sorted", tmp_path / "new"
    open_job(stored, "leaves", str(tmp_path / "heap"), str(new)).run()
    (new / "rot/red.png").rename(new / "healthy/red.png")
    assert len(learn(stored, "leaves", str(new))) == 1
    assert learn(stored, "leaves", str(old)) == []
    (old / "healthy/blue.png").rename(old / "_unsure/blue.png")
    assert [(change.picture.name, change.after) for change in learn(stored, "leaves", str(old))] == [("blue.png", None)]


def test_a_label_is_restored_from_its_stored_copy_as_the_changelog_says(stored, tmp_path):
    rows = bench.rows(bench.vendimia(stored, "feedback", "leaves", "--history").stdout)
    shutil.copy(next(row["copy"] for row in rows if row["file"] == "blue.png"), tmp_path / "sorted/mildew")
    (tmp_path / "sorted/healthy/blue.png").unlink()
    [change] = learn(stored, "leaves", str(tmp_path / "sorted"))
    assert (change.after.name, change.after.label) == ("blue.png", "mildew")
