"""From a heap and three names, through the queue and a CSV, to later versions."""

import io
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import vendimia
from tests import bench, heaps
from vendimia.config.params import load_params
from vendimia.data.records import NONE
from vendimia.errors import UserError
from vendimia.evaluation.metrics import OUTCOMES, Outcome
from vendimia.files import read_json
from vendimia.labelling import answers, queue
from vendimia.labelling.sitting import Answer, Sitting
from vendimia.models import export
from vendimia.models.engine import Engine
from vendimia.report import diff, page
from vendimia.report.results import result_of
from vendimia.sorting import corrections
from vendimia.sorting.job import open_job
from vendimia.tables import read_rows, write_csv
from vendimia.workspace import labels
from vendimia.workspace.registry import Registry


def heap_of(workspace, name="colours"):
    return Path(load_params(workspace.params).datasets[name].source)


def asked(workspace, count=20, name="colours"):
    return bench.rows(queue.table(workspace, name, count))


def hand_in(workspace, text, name="colours", **options):
    (table := workspace.root.parent / "answers.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    changes = answers.take(workspace, name, str(table), **{"checked": False, "dry_run": False} | options)
    return {change.picture.name: change.after.label for change in changes}


def answer(workspace, rows, truth=heaps.truth, name="colours"):
    write_csv(stream := io.StringIO(), ("file", "label"), [(row["file"], truth(row["file"])) for row in rows])
    return hand_in(workspace, stream.getvalue(), name)


def filed(workspace, files):
    predictions = vendimia.load("colours", workspace.root).predict(files)
    return [each.label if each.status == "ok" else "" for each in predictions]


def share_right(workspace, truth=heaps.truth):
    files = sorted(heap_of(workspace).glob("*.png"))
    return sum(label == truth(file) for label, file in zip(filed(workspace, files), files, strict=True)) / len(files)


def test_names_alone_give_a_champion_that_says_its_accuracy_is_unknown(colours, tmp_path):
    result = result_of(colours, "colours", changed=True)
    assert (result.champion, result.val, result.test, result.drawn) == ("v1.0.0", None, None, None)
    assert "accuracy is unknown" in result.headline[1]
    assert "accuracy is unknown" in page.render(colours, load_params(colours.params), "colours")
    assert "unknown" in bench.vendimia(colours, "models", "colours").stdout
    assert share_right(colours) >= 0.95
    manifest = bench.rows(bench.vendimia(colours, "manifest", "colours").stdout)
    assert {(row["label"], row["split"], row["status"]) for row in manifest} == {("", "heap", "no label")}
    assert export.export(vendimia.load("colours", colours.root), tmp_path / "model.onnx") < export.TOLERANCE


def test_the_bundle_answers_as_its_fit_did_and_sort_reads_the_cache(named, tmp_path, monkeypatch):
    answer(named, asked(named))
    bench.run_here(named)
    outcomes = {each.hash: each for each in read_rows(named.dataset("colours").candidate("heap") / OUTCOMES, Outcome)}
    files, model = sorted(heap_of(named).glob("*.png")), vendimia.load("colours", named.root)
    predicted = {file.name: each for file, each in zip(files, model.predict(files), strict=True)}
    monkeypatch.setattr(Engine, "run_trunk", None)
    decisions = list(open_job(named, "colours", str(heap_of(named)), str(tmp_path / "sorted")).preview())
    for each in (each for each in decisions if each.by == "model"):
        assert each.label == predicted[each.file].label == outcomes[each.hash].predicted
        assert each.confidence == round(predicted[each.file].confidence, 4)
        assert each.confidence == pytest.approx(outcomes[each.hash].confidence, abs=1e-3)
    by_people = {(each.label, each.folder) for each in decisions if each.by == "person"}
    assert by_people == {("Red", "Red"), ("Green", "Green"), ("Blue", "Blue"), (NONE, NONE)}


def test_labels_take_over_from_misleading_names_and_only_the_drawn_ones_are_scored(named):
    def swapped(file):
        return {"Red": "Green", "Green": "Red", NONE: "Stone"}.get(heaps.truth(file), heaps.truth(file))

    first = asked(named, 10)
    answer(named, first, swapped)
    second = asked(named, 10)
    assert not {row["file"] for row in first} & {row["file"] for row in second}
    assert sum(row["label"] == swapped(row["file"]) for row in second) >= 8  # with no run between
    answer(named, second, swapped)
    bench.run_here(named)
    result, drawn = result_of(named, "colours", changed=True), [r for r in first + second if "random" in r["reason"]]
    assert (result.champion, result.drawn.pictures, len(drawn)) == ("v2.0.0", 4, 4)
    assert share_right(named, swapped) >= 0.95
    assert len(diff.diff(named, "colours", "v1", "v2").flipped) >= 40
    assert bench.run_here(named) == []
    corrections.undo(named, "colours", None)
    assert {row["file"] for row in asked(named, 120)} >= {row["file"] for row in second}


def test_a_fresh_cache_gives_the_same_model_and_plain_dvc_agrees(named):
    answer(named, asked(named))
    bench.run_here(named)
    before = (named.dataset("colours").model / "bundle.json").read_bytes()
    shutil.rmtree(named.state)
    bench.command("dvc", "repro", "-fs", "train@colours-heap", "select@colours", cwd=named.root)
    assert (named.dataset("colours").model / "bundle.json").read_bytes() == before


def test_a_wrong_label_is_queued_once(named):
    rows = asked(named, 60)
    slip = next(row["file"] for row in rows if heaps.truth(row["file"]) == "Red")
    answer(named, rows, lambda file: "Blue" if file == slip else heaps.truth(file))
    [suspect] = [row for row in asked(named, 10) if "wrongly" in row["reason"]]
    assert (suspect["file"], suspect["label"]) == (slip, "Red")
    answer(named, [suspect], lambda file: "Blue")
    assert slip not in [row["file"] for row in asked(named, 100)]


def test_the_gate_holds_back_a_model_that_a_saved_set_shows_to_be_worse(named, tmp_path):
    for file in heaps.draw(tmp_path / "fresh", 8, 500).glob("[rb]*.png"):
        (folder := tmp_path / "set" / heaps.truth(file)).mkdir(parents=True, exist_ok=True)
        file.rename(folder / file.name)
    assert vendimia.evaluate("colours", tmp_path / "set", named.root, save_as="fresh").scores.accuracy == 1
    answer(named, asked(named), lambda file: {"Red": "Blue", "Blue": "Red"}.get(heaps.truth(file), heaps.truth(file)))
    bench.run_here(named)
    result = result_of(named, "colours", changed=True)
    assert (result.version, result.champion) == ("v2.0.0", "v1.0.0")
    assert "worse" in result.verdict


def test_the_gate_holds_back_names_that_the_labels_show_to_be_worse(named):
    answer(named, asked(named, 30))
    bench.run_here(named)
    bench.run_here(
        named,
        "candidates.blind={architecture: logo-cnn, pretrained: false, size: 16}",
        "filters=[laplacian, minimum, minimum]",
        only="blind",
    )
    assert Registry(named, "colours").champion.version == "v2.0.0"
    assert "is worse than v2.0.0" in result_of(named, "colours", changed=True).verdict


def test_with_enough_labels_the_data_set_goes_over_to_an_ordinary_candidate(named):
    answer(named, asked(named, 120))
    bench.run_here(named)
    bench.run_here(named, *bench.TINY, *bench.NEVER_UNSURE, "few_shot=false", only="tiny")
    metrics = read_json(named.dataset("colours").metrics)
    assert (metrics["winner"], vendimia.load("colours", named.root).classes) == ("tiny", ["Blue", "Green", "Red", NONE])
    assert Registry(named, "colours").champion.version == "v3.0.0"


def test_a_partly_labelled_source_and_a_new_name(named, tmp_path):
    source = shutil.copytree(heap_of(named), tmp_path / "partly")
    for folder, file in {"red": "red-a.png", "2019": "blue-a.png", "test/Blue": "blue-b.png"}.items():
        (source / folder).mkdir(parents=True)
        (source / file).rename(source / folder / file)
    shutil.copyfile(source / "red/red-a.png", source / "copy.png")
    (source / "broken.png").write_bytes(b"no picture")
    bench.run_here(named, source=str(source), name="colours", classes=f"{heaps.LISTED}, Grey: a photo")
    rows = {row["file"]: row for row in bench.rows(bench.vendimia(named, "manifest", "colours").stdout)}
    wanted = {
        "red/red-a.png": "Red train ok",
        "2019/blue-a.png": " heap no label",
        "test/Blue/blue-b.png": "Blue test ok",
    }
    assert {file: f"{rows[file]['label']} {rows[file]['split']} {rows[file]['status']}" for file in wanted} == wanted
    assert (rows["copy.png"]["status"], rows["broken.png"]["status"][:10]) == ("duplicate", "unreadable")
    assert vendimia.load("colours", named.root).classes == ["Blue", "Green", "Grey", "Red", NONE]
    assert result_of(named, "colours", changed=True).test.pictures == 1
    assert len(asked(named, 500)) == 118


def test_an_ordinary_data_set_queues_what_a_sort_left_unsure(workspace, tmp_path):
    from vendimia.data.synthetic import draw_set

    draw_set(tmp_path / "heap", {"rot": 6}, first=700)
    heaps.draw(tmp_path / "heap/odd", 2)
    open_job(workspace, "leaves", str(tmp_path / "heap"), str(tmp_path / "sorted")).run()
    rows = asked(workspace, 50, "leaves")
    unsure = {str(path) for path in (tmp_path / "sorted/_unsure").iterdir()}
    assert len(unsure) >= 8
    assert unsure <= {row["file"] for row in rows}
    assert any("unsure when" in row["reason"] for row in rows)
    rows = [row for row in rows if "sorted" in row["file"]]
    bench.run_here(workspace, *bench.NEVER_UNSURE)
    open_job(workspace, "leaves", str(tmp_path / "heap"), str(tmp_path / "sorted")).run()
    assert not all(Path(row["file"]).exists() for row in rows)  # and the answers are taken all the same
    answer(workspace, rows, lambda file: "rot" if "leaf-" in file else "none", "leaves")
    bench.run_here(workspace)
    assert vendimia.load("leaves@latest", workspace.root).classes == ["healthy", "mildew", NONE, "rot"]
    assert not [row for row in asked(workspace, 50, "leaves") if "sorted" in row["file"]]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nred-a.png,red\ngrey-a.png,None\nblue-a.png,\n",
        "\ufeffMy answers\r\n\r\nFile;Label;Notes\r\nRED-A.PNG; RED ;sure\r\n;;\r\ngrey-a;none of these;\r\n",
        "Class\tImage\nRed\tC:\\heap\\red-a.png\nother\t/elsewhere/heap/grey-a.png\n".encode("utf-16"),
        "red-a.png,Red.\ngrey-a.png,none\nred-a.png,\uff52\uff45\uff44\n",
    ],
)
def test_answers_as_people_save_them(named, text):
    assert hand_in(named, text, dry_run=True) == {"red-a.png": "Red", "grey-a.png": NONE}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,label\nred-a.png,Red\nnowhere.png,Red\n", "line 3: 'nowhere.png' is neither"),
        ("file,label\nred-a.png,Red\nred-a.png,Blue\n", "line 3: an earlier row"),
        ("file,label\nanswers.csv,Red\n", "unreadable"),
        ("file,label,confidence,status\nred-a.png,Red,0.9,ok\n", "guesses"),
        ("file,label,confidence,reason,truth\nred-a.png,Blue,0.9,x,Red\n", "column 'truth'"),
        ("file,size,owner\nred-a.png,1,2\n", "one column 'label'"),
        ("file,label\n", "no rows"),
        ('file,label\nred-a.png,"Red\nblue-a.png,Blue\n', "line 2: a label runs over"),
    ],
)
def test_a_bad_table_stores_nothing(named, text, cause):
    with pytest.raises(UserError, match=cause):
        hand_in(named, text)
    assert labels.batches(named, "colours") == []


def test_an_unedited_queue_is_not_taken_for_a_persons_labels(named):
    printed = bench.vendimia(named, "queue", "colours", "--count", 5).stdout
    (table := named.root.parent / "queue.csv").write_text(printed)
    assert "the model's guesses" in bench.vendimia(named, "feedback", "colours", table, ok=False).stderr
    assert "5 labelled by a person" in bench.vendimia(named, "feedback", "colours", table, "--checked").stdout
    assert "no new decisions" in bench.vendimia(named, "feedback", "colours", table, "--checked").stdout


def test_a_skipped_picture_is_not_asked_again(named):
    first = asked(named, 5)
    assert answer(named, first, lambda file: "") == {}
    assert not {row["file"] for row in first} & {row["file"] for row in asked(named, 120)}


def test_a_list_that_misses_a_labelled_class_does_not_replace_the_champion(workspace):
    bench.run_here(workspace, name="leaves", classes="healthy, mildew, rott, None of these")
    result = result_of(workspace, "leaves", changed=True)
    assert (result.champion, "no class 'rot' any more" in result.verdict) == ("v1.0.0", True)
    assert vendimia.load("leaves@v2", workspace.root).classes == ["healthy", "mildew", NONE, "rott"]


def test_a_model_with_neither_names_nor_labels_does_not_replace_the_champion(named):
    bench.run_here(named, *bench.TINY, only="tiny")
    assert [each.version for each in Registry(named, "colours").history] == ["v1.0.0"]


def test_the_queue_and_an_open_sitting_follow_runs_that_make_no_version_and_sorts(workspace, leaves, tmp_path):
    sitting = Sitting(workspace, "leaves")
    assert sitting.guesses().unlabelled == 0
    source = shutil.copytree(leaves, tmp_path / "source")
    heaps.draw(source / "unlabelled", 1)
    bench.run_here(workspace, source=str(source), name="leaves")
    assert (len(Registry(workspace, "leaves").versions), sitting.guesses().unlabelled) == (1, 4)
    open_job(workspace, "leaves", str(heaps.draw(tmp_path / "heap", 2, 50)), str(tmp_path / "sorted")).run()
    waiting = sitting.guesses().waiting
    assert len(waiting) == 12
    Path(next(entry.file for entry in waiting if "sorted" in entry.file)).unlink()
    assert len(sitting.save([Answer(hash=entry.hash, label="rot") for entry in waiting]).labels) == 11


def test_a_name_typed_without_its_accent_is_that_class(named):
    hand_in(named, "file,label\ngrey-a.png,Škoda\n")
    assert hand_in(named, "file,label\ngrey-b.png,skoda\n") == {"grey-b.png": "Škoda"}


def test_whether_labels_still_help_counts_only_those_that_the_prior_lacks(named):
    for _ in range(2):
        assert Sitting(named, "colours").guesses().change is None
        answer(named, [row for row in asked(named, 120) if "grey" not in row["file"]][:20])
    guesses = Sitting(named, "colours").guesses()
    assert guesses.change == 0
    assert replace(guesses, audit=dict.fromkeys(each.entry.hash for each in guesses.labelled)).change is None
    answer(named, [row for row in asked(named, 120) if "grey" in row["file"]][:20], lambda file: "Stone")
    assert Sitting(named, "colours").guesses().change > 0.01


def test_the_heap_is_not_moved_away(named, tmp_path):
    with pytest.raises(UserError, match="without --move"):
        open_job(named, "colours", str(heap_of(named)), str(tmp_path / "sorted")).run(move=True)
