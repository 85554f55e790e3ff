"""What users stored with release 0.2.0 opens whole. make_format_2.py tells how these files came about."""

import json
import tarfile
from pathlib import Path

import pytest

import vendimia
from tests import bench
from vendimia.data import feedback
from vendimia.data.synthetic import draw_set
from vendimia.layout import Workspace
from vendimia.models.classifier import Classifier
from vendimia.sorting.corrections import learn
from vendimia.watching.status import status_of
from vendimia.workspace import labels

STORED = Path(__file__).with_name("format-2")
ANSWERS = json.loads((STORED / "answers.json").read_text())


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(STORED / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Workspace(tmp_path / "ws")


def check_model(model, folder, expected):
    answers = model.predict([folder / name for name in expected])
    for answer, before in zip(answers, expected.values(), strict=True):
        assert (answer.label, answer.status, answer.reason) == (before["label"], before["status"], before["reason"])
        assert answer.probabilities == pytest.approx(before["probabilities"], abs=1e-4)


def check_answers(stored):
    for version, expected in ANSWERS.items():
        check_model(vendimia.load(version, stored.root), stored.root.parent, expected)


def test_a_bundle_with_a_screen_and_a_partner_answers_as_it_did(tmp_path):
    with tarfile.open(STORED / "cascade.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    model = Classifier(tmp_path / "leaves")
    assert len(model.model.networks) == 3
    check_model(model, tmp_path / "pictures", json.loads((tmp_path / "answers.json").read_text()))


def people(stored, name):
    return {each.name: each.label for each in feedback.latest(labels.batches(stored, name)).values()}


def test_its_versions_labels_and_records_are_as_they_were(stored, tmp_path):
    check_answers(stored)
    assert bench.stages_of(stored) == [("v1.0.0", None), ("v2.0.0", "prod"), ("v3.0.0", None)]
    assert "cannot be told apart" in bench.vendimia(stored, "models", "leaves").stdout
    assert people(stored, "leaves") == {"blue.png": "healthy"}
    assert len(people(stored, "colours")) == 12
    assert learn(stored, "leaves", str(tmp_path / "sorted")) == []
    status = status_of(stored, "colours")
    assert (status.last_run["status"], status.labels_waiting) == ("succeeded", 4)
    assert status.schedules == ["0 2 1 1 * (UTC)"]


def test_it_runs_on_with_its_splits_saved_set_and_forgotten_pictures(stored):
    def manifest(reference):
        return {row["file"]: row for row in bench.rows(bench.vendimia(stored, "manifest", reference).stdout)}

    before = manifest("leaves@v3")
    draw_set(stored.root / ".pictures", {"rot": 3}, first=100)
    bench.run_here(stored, push=True)

    after = manifest("leaves@v4")
    assert all((after[file]["split"], after[file]["status"]) == (r["split"], r["status"]) for file, r in before.items())
    assert [row["status"] for row in after.values()].count("forgotten") == 2
    assert bench.versions(stored)[-1]["metrics"]["sets"]["field"]["pictures"] == 9
    assert sum(row["status"] == "ok" for row in manifest("colours@v3").values()) == 12
    check_answers(stored)
