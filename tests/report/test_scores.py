"""`evaluate`, saved sets, `diff` and the headline."""

import json
import shutil

import pytest
from PIL import Image, ImageOps

import vendimia as api
from tests import bench
from tests.bench import run_here, vendimia
from tests.scenes import scene
from vendimia.data.synthetic import draw_set
from vendimia.evaluation import comparison
from vendimia.files import read_json
from vendimia.report.headline import accuracy_sentence, never_right
from vendimia.workspace.registry import Registry

FRESH = {"healthy": 8, "mildew": 8, "rot": 8}


@pytest.fixture
def fresh(tmp_path):
    draw_set(tmp_path / "fresh", FRESH, first=500)
    return tmp_path / "fresh"


def test_evaluate_agrees_with_predict_and_counts_what_it_leaves_out(trained, leaves, fresh):
    files = sorted(fresh.glob("*/*"))
    predictions = api.load("leaves", trained.root).predict(files)
    right = sum(each.label == file.parent.name for each, file in zip(predictions, files, strict=True))
    taught = [
        row["file"] for row in bench.rows(vendimia(trained, "manifest", "leaves").stdout) if row["split"] == "train"
    ]
    shutil.copy(leaves / taught[0], fresh / "healthy/same.jpg")
    Image.open(leaves / taught[1]).save(fresh / "healthy/resaved.png")
    shutil.copy(files[0], fresh / "healthy/twice.jpg")
    (fresh / "rot/notes.jpg").write_text("not a picture")
    (fresh / "rot").rename(fresh / "ROT")
    draw_set(fresh, {"scorch": 3})

    result = api.evaluate("leaves", fresh, trained.root)
    assert (result.version, result.scores.pictures, result.scores.accuracy) == ("v1.0.0", 24, right / 24)
    assert result.left_out == {
        "of a class that the model does not know": 3,
        "copy of a training picture": 2,
        "duplicate": 1,
        "unreadable": 1,
    }
    assert json.loads(vendimia(trained, "evaluate", "leaves@1", fresh, "--json").stdout)["left_out"] == result.left_out
    with pytest.raises(api.UserError, match="cannot be a name"):
        api.evaluate("leaves", fresh, trained.root, save_as="../x")


def test_edited_copies_share_a_split_and_are_not_scored_later(workspace, tmp_path):
    for number in range(24):
        (folder := tmp_path / "scenes" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        picture = scene(number)
        for name, view in (("p", picture), ("q", ImageOps.mirror(picture)), ("r", picture.rotate(17))):
            view.save(folder / f"{name}{number * 37 % 101}x.jpg", quality=92)
        (folder := tmp_path / "later" / folder.name).mkdir(parents=True, exist_ok=True)
        picture.rotate(90).save(folder / f"{number}.jpg")
    run_here(workspace, source=str(tmp_path / "scenes"), name="scenes", only="tiny")
    rows = bench.rows(vendimia(workspace, "manifest", "scenes").stdout)
    assert len({(row["file"][3:], row["group"], row["split"]) for row in rows}) == 24
    assert len({row["group"] for row in rows}) == 24
    result = api.evaluate("scenes", tmp_path / "later", workspace.root)
    assert result.left_out == {"copy of a training picture": sum(row["split"] == "train" for row in rows) // 3}


def test_a_saved_set_outlives_its_source_never_trains_and_is_scored_by_runs_and_the_gate(workspace, fresh, monkeypatch):
    result, before = api.evaluate("leaves", fresh, workspace.root, save_as="field"), bench.weights(workspace)
    shutil.rmtree(fresh)
    run_here(workspace)
    assert read_json(workspace.dataset("leaves").metrics)["sets"]["field"]["accuracy"] == result.scores.accuracy
    assert (len(Registry(workspace, "leaves").versions), bench.weights(workspace)) == (1, before)
    assert bench.git(workspace, "status", "--porcelain") == ""
    seen = []
    monkeypatch.setattr(comparison, "decide", lambda *args, real=comparison.decide: seen.extend(args) or real(*args))
    run_here(workspace, "seed=1")
    assert len(seen[0].parts["the saved set 'field'"]) == 24


def test_evaluate_takes_the_setting_that_its_message_names(trained, fresh):
    lines = [f"{file},{file.parent.name},{'ab'[n % 2]}" for n, file in enumerate(sorted(fresh.glob("*/*")))]
    (table := fresh.with_name("two.csv")).write_text("\n".join(["file,disease,soil", *lines]))
    with pytest.raises(api.UserError, match=r"--set columns\.label"):
        api.evaluate("leaves", table, trained.root)
    said = vendimia(trained, "evaluate", "leaves", table, "--set", "columns.label=disease", "--json").stdout
    assert set(json.loads(said)["scores"]["recall"]) == set(FRESH)


def test_diff_names_pictures_settings_and_answers(workspace, leaves, tmp_path):
    source = shutil.copytree(leaves, tmp_path / "source")
    draw_set(source, {"rot": 2}, first=100)
    (source / "rot/leaf-0000.jpg").unlink()
    (source / "rot/leaf-0001.jpg").rename(source / "mildew/was-rot.jpg")
    (source / "rot/leaf-0002.jpg").rename(source / "rot/renamed.jpg")
    run_here(workspace, *bench.HOPELESS, "balance.max_repeats=3", source=str(source), name="leaves", only="hopeless")
    found = json.loads(vendimia(workspace, "diff", "leaves", "1", "2", "--json").stdout)
    assert [[each["subject"] for each in found[kind]] for kind in ("added", "removed", "relabelled", "moved")] == [
        ["rot/leaf-0100.jpg", "rot/leaf-0101.jpg"],
        ["rot/leaf-0000.jpg"],
        ["mildew/was-rot.jpg"],
        [],
    ]
    assert {"subject": "balance.max_repeats", "before": 10, "after": 3} in found["settings"]
    assert found["flipped"]
    files = [source / each["subject"] for each in found["flipped"]]
    for version, side in (("leaves@1", "before"), ("leaves@2", "after")):
        assert [each.label for each in api.load(version, workspace.root).predict(files)] == [
            e[side] for e in found["flipped"]
        ]
    assert "Answers flipped: 0 of" in vendimia(workspace, "diff", "leaves", "1", "1").stdout


def test_the_headline_admits_too_few_pictures_and_a_class_that_is_never_right():
    scores = {"accuracy": 0.0, "accuracy_low": 0.0, "accuracy_high": 0.56, "pictures": 3, "groups": 3}
    assert accuracy_sentence(scores, "test pictures").startswith("Too few pictures to say")
    many = scores | {"accuracy": 0.5, "accuracy_low": 0.45, "pictures": 400, "groups": 100}
    assert accuracy_sentence(many, "pictures").startswith("It names 50.0% of 400 pictures in 100 groups")
    assert never_right({"recall": {"a": 0, "b": 0}}, {"recall": {"a": 0.5}}) == ["It got no picture of b right."]
