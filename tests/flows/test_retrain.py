"""The installed command, through the real flow, Spark, DVC and Git."""

import json
import re
import shutil
from dataclasses import asdict

import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import PREFECT_API_URL, temporary_settings

import vendimia as vendimia_api
from tests import bench
from tests.bench import LEARNER, TINY, command, git, sets, stages_of, vendimia
from vendimia.files import read_json
from vendimia.layout import Workspace


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, leaves):
    """On a server that the command starts for itself."""
    workspace = Workspace.at(tmp_path_factory.mktemp("flow") / "my ws")
    return workspace, vendimia(workspace, "run", leaves, "--only", "tiny,learner", *sets(*TINY, *LEARNER))


@pytest.fixture
def again(first_run, tmp_path, prefect_api, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_api)
    return Workspace.at(shutil.copytree(first_run[0].root, tmp_path / "ws"))


def trained_at(workspace):
    return {
        path.parent.name: path.stat().st_mtime_ns for path in workspace.root.glob("runs/*/candidates/*/result.json")
    }


def test_one_command_registers_a_model_and_says_little_else(first_run):
    workspace, done = first_run
    assert re.search(r"Candidate +Val macro-F1 +Test accuracy +Time .* Verdict", done.stdout)
    assert re.search(r"leaves: v1\.0\.0 \(\w+\) is the champion", done.stdout)
    assert [line for line in done.stderr.splitlines() if not re.match("Starting|leaves|Preparing|Copying", line)] == []
    metrics = read_json(workspace.dataset("leaves").metrics)
    assert metrics["test"] == metrics["candidates"][metrics["winner"]]["test"]
    for line in metrics["candidates"].values():
        assert set(line["val"]["recall"]) == set(line["test"]["recall"]) == set(bench.LEAVES)
    assert workspace.dataset("leaves").report.exists()
    assert git(workspace, "status", "--porcelain") == ""


def test_predict_on_the_test_files_gives_the_reported_accuracy(first_run, leaves):
    workspace = first_run[0]
    manifest = vendimia(workspace, "manifest", "leaves").stdout
    assert manifest.startswith("file,hash,label,group,split,repeats,status\n")
    tested = [row for row in bench.rows(manifest) if row["split"] == "test"]
    predicted = bench.rows(vendimia(workspace, "predict", "leaves", *(leaves / row["file"] for row in tested)).stdout)
    right = sum(row["label"] == guess["label"] for row, guess in zip(tested, predicted, strict=True))
    assert right / len(tested) == read_json(workspace.dataset("leaves").metrics)["test"]["accuracy"]


def test_a_second_run_does_nothing_and_starts_nothing(first_run, leaves):
    workspace = first_run[0]
    head, before = git(workspace, "rev-parse", "HEAD"), trained_at(workspace)
    done = vendimia(workspace, "run", leaves, PYTHONPROFILEIMPORTTIME="1")
    assert "nothing changed" in done.stdout
    assert not re.search(r"\| +(prefect|pyspark|torch)$", done.stderr, re.M)
    assert (git(workspace, "rev-parse", "HEAD"), trained_at(workspace)) == (head, before)
    assert json.loads(command("dvc", "status", "--json", cwd=workspace.root).stdout) == {}


def test_one_candidates_setting_retrains_only_it_and_dvc_shows_the_change(again, prefect_api):
    before = trained_at(again)
    vendimia(again, "run", "--set", "candidates.learner.epochs=1")
    assert {key for key, time in trained_at(again).items() if time != before[key]} == {"learner"}

    def dvc(*args):
        return command("dvc", *args, cwd=again.root).stdout

    assert "candidates.learner.epochs" in dvc("params", "diff", "leaves@v1.0.0")
    assert "candidates.learner.val.calibration_error" in dvc("metrics", "diff", "leaves@v1.0.0")
    assert '"train@leaves-learner" -> "select@leaves"' in dvc("dag", "--dot")
    plots = json.loads(dvc("plots", "show", "--json"))
    assert ("errors" in plots, len(plots["data"])) == (False, 3)
    with SyncPrefectClient(prefect_api) as client:
        artifacts = [each for each in client.read_artifacts() if each.key == "leaves-leaderboard"]
    artifact = max(artifacts, key=lambda each: each.created)
    assert {row["Candidate"] for row in json.loads(artifact.data)} == {"tiny", "learner"}


def test_a_failed_candidate_is_named_while_the_others_are_kept_and_nothing_is_promoted(again):
    before = trained_at(again)
    changes = sets("learner.optimizer=sgd", "learner.learning_rate=1.0e+30", "tiny.size=24")
    said = vendimia(again, "run", *changes, ok=False).stderr.splitlines()[-1]
    assert re.match("Error: Nothing was promoted.* learner: The loss is no longer a finite number", said)
    assert stages_of(again) == [("v1.0.0", "prod")]
    kept = trained_at(again)
    assert kept["tiny"] != before["tiny"]
    assert "1.0e+30" not in again.params.read_text()  # or every later night would fail
    done = vendimia(again, "run", "--only", "tiny", *sets("tiny.size=24"))
    assert trained_at(again)["tiny"] == kept["tiny"]
    assert "v2.0.0 (tiny)" in done.stdout


def test_an_unknown_architecture_stops_the_run_before_any_stage(again):
    lock = (again.root / "dvc.lock").read_text()
    said = vendimia(again, "run", *sets("seed=3", "tiny.architecture=resnet5O"), ok=False).stderr
    assert said.endswith(
        "Error: params.yaml: candidates.tiny: 'resnet5O' is not an architecture; did you mean 'resnet50'?\n"
    )
    assert (again.root / "dvc.lock").read_text() == lock


def test_python_and_json_give_the_same_result_and_a_threshold_retrains_nothing(again, leaves, prefect_api):
    before = trained_at(again)
    with temporary_settings({PREFECT_API_URL: prefect_api}):
        [result] = vendimia_api.run(workspace=again.root, settings={"unsure.min_confidence": 0.999}).values()
    assert trained_at(again) == before
    assert (result.changed, result.version, result.champion) == (True, "v2.0.0", "v2.0.0")
    model = vendimia_api.load("leaves", again.root)
    assert (model.version, model.bundle.card.thresholds.confidence) == ("v2.0.0", 0.999)
    tested = [row for row in bench.rows(vendimia(again, "manifest", "leaves").stdout) if row["split"] == "test"]
    statuses = [each.status for each in model.predict([leaves / row["file"] for row in tested])]
    assert statuses.count("unsure") / len(tested) == result.test.unsure

    printed = json.loads(vendimia(again, "run", "--json").stdout)
    assert printed == {"leaves": asdict(result) | {"changed": False, "report": str(result.report)}}
