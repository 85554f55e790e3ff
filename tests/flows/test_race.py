"""The race's stages, on networks whose weights make them blind or sighted."""

import re
import shutil

import pytest
import safetensors.torch

from tests import bench
from vendimia.data.synthetic import draw_set
from vendimia.errors import UserError
from vendimia.evaluation import race
from vendimia.files import read_json
from vendimia.models.architectures import find
from vendimia.report.leaderboard import leaderboard
from vendimia.stages import run_stage
from vendimia.training.loop import Loop


@pytest.fixture
def verdicts(workspace, tmp_path, monkeypatch):
    """Run candidates, given as their weights and further settings. Returns the leaderboard's verdicts."""
    weights = find("logo-cnn").build(32).state_dict()
    safetensors.torch.save_file(weights, tmp_path / "good.safetensors")
    safetensors.torch.save_file({key: 0 * value for key, value in weights.items()}, tmp_path / "blind.safetensors")
    draw_set(tmp_path / "more", {"healthy": 60, "mildew": 60, "rot": 60})
    monkeypatch.setattr(race, "SAMPLE", {"train": (45, 1), "val": (30, 1), "test": (6, 1)})

    def run(candidates, *assignments, **changes):
        lines = [
            f"candidates.{key}={{architecture: logo-cnn, size: 32, presets: r, weights: {tmp_path}/{rest}}}"
            for key, rest in candidates.items()
        ]
        bench.run_here(
            workspace, *lines, *assignments, source=str(tmp_path / "more"), name="more", preset="r", **changes
        )
        return {row["Candidate"]: row["Verdict"] for row in leaderboard(read_json(workspace.dataset("more").metrics))}

    return run


def test_the_race_and_the_budget_leave_candidates_out_and_say_why(verdicts):
    candidates = {"good": "good.safetensors", "blind": "blind.safetensors", "finer": "good.safetensors, refines: blind"}
    slow = "candidates.slow={architecture: resnet18, recipe: scratch, size: 512, presets: r}"
    said = verdicts(candidates, slow, "speed=100", budget="80s")
    assert said["good"] == "winner"
    assert said["blind"].startswith("dropped: not clearly better than good")
    assert said["finer"] == "skipped: it refines blind, which does not lead the race"
    assert re.fullmatch(r"skipped: it does not fit in the budget; alone it needs about \d+m", said["slow"])


def test_the_leaders_refinements_are_tried_within_the_presets_budget_and_kept_if_they_pay(verdicts):
    tuning = "good.safetensors, refines: blind, recipe: finetune, head: kernel, unfreeze: 1, views: 1, epochs"
    candidates = {
        "blind": "blind.safetensors",
        "idle": "blind.safetensors, refines: blind, views: 1",
        "endless": f"{tuning}: 100000",
        "tuned": f"{tuning}: 2",
    }
    said = verdicts(candidates, "speed=100", "budgets.r=2m")
    assert said["tuned"] == "winner"
    assert "points behind tuned" in said["blind"]
    assert said["idle"].startswith("dropped: not clearly better than blind")
    assert said["endless"] == "skipped: it does not fit in the budget"


def test_with_few_pictures_the_trials_take_them_all_and_the_winner_is_not_tuned_twice(verdicts, workspace, monkeypatch):
    monkeypatch.setattr(race, "SAMPLE", {"train": (300, 1), "val": (30, 1), "test": (6, 1)})
    train_epoch, epochs = Loop.train_epoch, []
    monkeypatch.setattr(Loop, "train_epoch", lambda self, rows, n: epochs.append(n) or train_epoch(self, rows, n))
    tuning = "good.safetensors, refines: blind, recipe: finetune, head: kernel, unfreeze: 1, views: 1, epochs: 2"
    said = verdicts({"blind": "blind.safetensors", "tuned": tuning})
    assert (said["tuned"], epochs) == ("winner", [0, 1])
    assert "points behind tuned" in said["blind"]
    assert not workspace.checkpoints("more", "tuned").exists()


def test_a_candidate_that_cannot_load_leaves_the_race_to_the_others_and_is_tried_again(verdicts, workspace, tmp_path):
    (tmp_path / "broken.safetensors").write_text("not weights")
    candidates = {"good": "good.safetensors", "blind": "blind.safetensors", "broken": "broken.safetensors"}
    with pytest.raises(UserError, match=r"1 of the candidates for more failed\. broken: .* does not hold weights"):
        verdicts(candidates)
    result = workspace.dataset("more").candidate("good") / "result.json"
    trained_at = result.stat().st_mtime_ns
    assert not workspace.dataset("more").model.exists()

    shutil.copy(tmp_path / "blind.safetensors", tmp_path / "broken.safetensors")
    assert verdicts(candidates)["good"] == "winner"
    assert result.stat().st_mtime_ns == trained_at


def test_the_race_gives_the_same_orders_without_a_flow_or_earlier_trials(verdicts, workspace):
    verdicts({"good": "good.safetensors", "blind": "blind.safetensors"})
    orders = {path.name: path.read_text() for path in workspace.dataset("more").orders.iterdir()}
    workspace.dataset("more").trials.unlink()
    run_stage(workspace, "race", "more")
    assert {path.name: path.read_text() for path in workspace.dataset("more").orders.iterdir()} == orders
