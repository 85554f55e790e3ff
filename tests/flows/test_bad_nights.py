"""One night at a time on which the data, the settings or the disk is at fault. test_month.py has them in a row."""

import errno
import json
import shutil

import pytest
from PIL import Image

import vendimia as api
from tests import bench, heaps
from tests.bench import run_here, stages_of, vendimia
from vendimia.data.records import SourceFile
from vendimia.data.synthetic import draw_set
from vendimia.errors import UserError
from vendimia.evaluation.verdict import AT_LEAST, Check
from vendimia.files import read_json
from vendimia.layout import Workspace
from vendimia.report.results import result_of
from vendimia.tables import read_rows
from vendimia.watching import runs
from vendimia.watching.status import status_of
from vendimia.workspace import promotion, store
from vendimia.workspace.registry import Registry
from vendimia.workspace.standing import MAX_HELD, held_back


@pytest.fixture
def source(leaves, tmp_path):
    return shutil.copytree(leaves, tmp_path / "source")


def problems(workspace, name="leaves"):
    return status_of(workspace, name).problems


def swap(first, second):
    aside = first.rename(first.with_name("aside"))
    second.rename(first)
    aside.rename(second)


def test_swapped_folders_are_held_back_and_told_every_night_until_they_are_mended(workspace, source):
    swap(source / "mildew", source / "rot")
    said = vendimia(workspace, "run", source, "--name", "leaves").stdout
    assert "60 pictures relabelled (mildew → rot 30, rot → mildew 30)" in said
    assert all(words in said for words in ("Labels that the source changed", "It will be unsure of", "mend the source"))
    draw_set(source, {"healthy": 2}, first=100)
    run_here(workspace)
    held = bench.versions(workspace)[2]
    assert (held["stage"], held["gate"]["checks"][0]["result"]) == (None, "failed")
    found = json.loads(vendimia(workspace, "status", "--json", ok=False).stdout)["datasets"]["leaves"]
    assert (found["champion"], found["problems"]) == ("v1.0.0", [held["verdict"]])
    swap(source / "mildew", source / "rot")
    run_here(workspace)
    assert problems(workspace) == []


def test_a_half_copied_class_is_held_back_until_a_person_says_yes(workspace, source):
    for file in sorted(source.glob("healthy/*"))[5:]:
        file.unlink()
    run_here(workspace, source=str(source), name="leaves")
    [problem] = problems(workspace)
    assert "pictures that 'healthy' lost: 64.3%" in problem
    vendimia(workspace, "promote", "leaves", "v2")
    assert problems(workspace) == []


def test_a_flood_of_junk_is_held_back(workspace, source):
    heaps.draw(source / "rot", 6)
    run_here(workspace, source=str(source), name="leaves")
    assert "pictures of 'rot' that are new and unlike the champion's: 44.4%" in problems(workspace)[0]


def test_near_misses_need_a_person_only_when_several_come_in_a_row(workspace):
    registry, needs = Registry(workspace, "leaves"), []
    gate = {"promote": False, "reason": "it is worse", "checks": [vars(Check.of("right", 0.88, AT_LEAST, 0.89))]}
    for is_mishap in (True, True, *[False] * MAX_HELD):
        bench.git(workspace, "commit", "--allow-empty", "-m", "More")
        version = registry.register({"winner": "tiny", "gate": gate | {"needs_person": is_mishap}})
        needs.append(held_back(registry, version).needs_person)
    assert needs == [True, True, *[False] * (MAX_HELD - 1), True]


def test_a_saved_set_changes_nothing_that_is_learnt_and_undoes_no_rollback(workspace, leaves, tmp_path):
    run_here(workspace, "seed=1")
    vendimia(workspace, "promote", "leaves", "v2")
    vendimia(workspace, "rollback", "leaves")
    draw_set(field := tmp_path / "field", {"rot": 6, "mildew": 6}, first=500)
    for file in sorted(leaves.glob("rot/*"))[:8]:  # relatives of pictures of every split
        Image.open(file).rotate(90).save(field / "rot" / f"turned-{file.name}")
    api.evaluate("leaves", field, workspace.root, save_as="field")
    run_here(workspace)
    assert promotion.selected(workspace, "leaves").version == "v2.0.0"
    assert stages_of(workspace) == [("v1.0.0", "prod"), ("v2.0.0", None)]


def test_a_resaved_copy_under_another_class_conflicts_as_an_exact_one_does(workspace, source):
    Image.open(source / "rot/leaf-0003.jpg").save(source / "mildew/again.jpg", quality=95)
    run_here(workspace, source=str(source), name="leaves", until="oversample")
    rows = read_rows(workspace.dataset("leaves").manifest, SourceFile)
    assert {row.file: row.status for row in rows if row.status != "ok"} == dict.fromkeys(
        ("mildew/again.jpg", "rot/leaf-0003.jpg"), "conflicting labels"
    )


def test_class_names_do_not_take_away_a_learnt_none_of_these(tmp_path):
    for file in heaps.draw(tmp_path / "heap", 12).glob("*.png"):
        (folder := tmp_path / "heap" / heaps.truth(file)).mkdir(exist_ok=True)
        file.rename(folder / file.name)
    workspace, settings = Workspace.at(tmp_path / "ws"), heaps.settings(heaps.write_model(tmp_path / "model"))
    run_here(workspace, *bench.TINY, source=str(tmp_path / "heap"), name="colours", only="tiny")
    run_here(workspace, *settings, name="colours", classes=heaps.LISTED, only="heap")
    model = store.open_model(workspace, "colours")
    answers = {(each.label, each.status) for each in model.predict(sorted(tmp_path.glob("heap/none of these/*")))}
    assert (model.version, answers) == ("v2.0.0", {("none of these", "ok")})


def test_a_refused_option_is_not_saved_and_fails_no_night(workspace):
    settings = workspace.params.read_text()
    with pytest.raises(UserError, match="no_such_network"):
        run_here(workspace, "candidates.mine={architecture: no_such_network, recipe: scratch}", only="mine")
    assert (workspace.params.read_text(), problems(workspace)) == (settings, [])
    run_here(workspace)
    assert len(Registry(workspace, "leaves").versions) == 1


def test_a_missing_source_stops_no_other_data_set(workspace, source):
    run_here(workspace, source=str(source), name="gone", only="tiny")
    shutil.rmtree(source)
    workspace.params.write_text(workspace.params.read_text().replace("seed: 0", "seed: 1"))
    with pytest.raises(UserError, match=r"^gone: "):
        run_here(workspace)
    assert len(Registry(workspace, "leaves").versions) == 2
    assert (status_of(workspace, "leaves").last_run["status"], len(problems(workspace, "gone"))) == ("succeeded", 1)


def test_a_nightly_command_that_repeats_its_options_is_recorded_as_any_other(workspace, source):
    run_here(workspace, source=str(source), name="leaves", until="refresh")
    shutil.rmtree(source)
    with pytest.raises(UserError) as raised:
        run_here(workspace, source=str(source))
    assert str(raised.value) in problems(workspace)[0]


def test_a_flood_of_unreadable_files_may_go_again(workspace, source):
    for number in range(100):
        (source / f"rot/flood-{number}.jpg").write_text(f"not a picture {number}")
    run_here(workspace, source=str(source), name="leaves", until="refresh")
    for file in source.glob("rot/flood-*"):
        file.unlink()
    run_here(workspace, until="refresh")
    assert read_json(workspace.inputs)["sources"]["leaves"]["pictures"] == sum(bench.LEAVES.values())


def test_a_run_that_cannot_even_record_its_failure_fails_status(workspace, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(runs, "write_json", full)
        patch.setattr("vendimia.workspace.setup.write_json", full)
        with pytest.raises(OSError, match="No space"):
            run_here(workspace)
    assert "The disk was full" in problems(workspace)[0]
    run_here(workspace)
    assert problems(workspace) == []


def test_export_refuses_a_format_that_it_does_not_write(trained, tmp_path):
    assert "writes ONNX, not .tflite" in vendimia(trained, "export", "leaves", tmp_path / "x.tflite", ok=False).stderr
    assert list(tmp_path.iterdir()) == []


def test_a_model_that_learns_none_of_these_gets_credit_for_it(workspace, tmp_path):
    heaps.draw(heap := tmp_path / "heap", 4)
    vendimia(workspace, "sort", "leaves", heap, tmp_path / "sorted")
    (folder := tmp_path / "sorted/None").mkdir()
    for file in list(tmp_path.glob("sorted/*/*.png")):
        file.rename(folder / file.name)
    vendimia(workspace, "feedback", "leaves", tmp_path / "sorted")
    run_here(workspace)
    assert "none of these" in store.open_model(workspace, "leaves").classes
    assert "is better than v1.0.0" in result_of(workspace, "leaves", changed=True).verdict
