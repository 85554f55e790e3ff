import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests import bench
from vendimia.data import feedback
from vendimia.data.naming import Naming
from vendimia.data.synthetic import draw_leaf
from vendimia.errors import UserError
from vendimia.files import file_hash
from vendimia.sorting import corrections
from vendimia.sorting.job import open_job
from vendimia.workspace import labels


@pytest.fixture
def sort(workspace, heap, tmp_path):
    def into(name):
        open_job(workspace, "leaves", str(heap), str(tmp_path / name)).run()
        return tmp_path / name

    return into


def move(folder, name, label):
    [file] = folder.glob(f"*/{name}")
    (folder / label).mkdir(exist_ok=True)
    file.rename(folder / label / name)


def learn(workspace, folder, **options):
    return corrections.learn(workspace, "leaves", str(folder), **options)


def stored(workspace, by="person"):
    latest = feedback.latest(labels.batches(workspace, "leaves"))
    return {each.name: each.label for each in latest.values() if each.label and each.by == by}


def test_a_persons_moves_reach_the_next_run_and_guesses_only_when_asked(workspace, sort):
    out = sort("sorted")
    assert "no new decisions" in bench.vendimia(workspace, "feedback", "leaves", out).stdout
    move(out, "=blue.png", "healthy")
    shutil.move(out / "rot/IMG_0001.jpg", out / "mildew/renamed.jpg")
    assert bench.vendimia(workspace, "feedback", "leaves", out).stdout.splitlines() == [
        "=blue.png: no label -> healthy",
        "renamed.jpg: no label -> mildew",
        "leaves: 2 labelled by a person. The next run uses them.",
    ]
    assert learn(workspace, out) == []
    guessed = len([*out.glob("rot/*"), *out.glob("mildew/IMG*"), *out.glob("healthy/IMG*")])
    assert [change.after.by for change in learn(workspace, out, guesses=True)] == ["model"] * guessed
    move(out, "=blue.png", "_unsure")
    assert "healthy -> no label\nleaves: 1 withdrawn" in bench.vendimia(workspace, "feedback", "leaves", out).stdout
    shutil.rmtree(out)

    bench.run_here(workspace, until="oversample")
    rows = bench.rows(bench.vendimia(workspace, "manifest", "leaves").stdout)
    assert [(row["label"], row["status"]) for row in rows if "person-labelled" in row["file"]] == [("mildew", "ok")]
    assert [row["split"] for row in rows if "model-labelled" in row["file"]] == ["train"] * guessed


@pytest.mark.parametrize("guesses", [False, True])
def test_a_folder_in_which_nothing_was_moved_changes_no_label(workspace, sort, tmp_path, guesses):
    out, earlier = sort("sorted"), sort("earlier")
    copy = Path(shutil.copytree(out, tmp_path / "a colleague's copy"))
    move(out, "=blue.png", "healthy")
    shutil.move(out / "rot/IMG_0001.jpg", out / "mildew/renamed.jpg")
    learn(workspace, out)
    later = sort("later")
    for folder in (earlier, copy, later):
        learn(workspace, folder, guesses=guesses)
        assert stored(workspace) == {"=blue.png": "healthy", "renamed.jpg": "mildew"}

    sort("earlier")
    for folder in (earlier, later):
        rows = bench.rows((folder / "decisions.csv").read_text())
        filed = [row["destination"].split("/")[0] for row in rows if "by a person" in row["reason"]]
        assert sorted(filed) == ["healthy", "mildew"]
        assert (folder / "healthy/=blue.png").exists()


def test_a_move_counts_once_so_an_old_folder_cannot_override_a_later_label(workspace, sort):
    first, agreeing = sort("first"), sort("agreeing")
    for folder in (first, agreeing):
        move(folder, "=blue.png", "healthy")
        learn(workspace, folder)
    move(last := sort("last"), "=blue.png", "rot")
    learn(workspace, last)
    assert learn(workspace, first) == learn(workspace, agreeing) == []
    assert stored(workspace) == {"=blue.png": "rot"}
    assert (sort("first") / "healthy/=blue.png").exists()


def test_moving_a_picture_back_is_a_decision_that_a_sort_leaves_alone(workspace, sort):
    out = sort("sorted")
    (out / "rot/IMG_0001.jpg").rename(out / "mildew/mine.jpg")
    learn(workspace, out)
    (out / "mildew/mine.jpg").rename(out / "rot/IMG_0001.jpg")
    learn(workspace, sort("sorted"))
    assert stored(workspace) == {"IMG_0001.jpg": "rot"}


def test_a_dry_run_names_the_changes_and_writes_nothing(workspace, sort, tmp_path):
    move(out := sort("sorted"), "=blue.png", "healthy")

    def snapshot():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    before = snapshot()
    assert "=blue.png: no label -> healthy" in bench.vendimia(workspace, "feedback", "leaves", out, "--dry-run").stdout
    assert snapshot() == before
    learn(workspace, out)
    said = bench.vendimia(workspace, "feedback", "leaves", "--undo", "--dry-run").stdout
    assert "=blue.png: healthy -> no label" in said
    assert stored(workspace) == {"=blue.png": "healthy"}


def test_undo_walks_back_and_the_moves_can_be_taken_again(workspace, sort):
    first, second = sort("first"), sort("second")
    for folder, name, label in (
        (first, "=blue.png", "healthy"),
        (first, "=blue.png", "rot"),
        (second, "=red.png", "rot"),
    ):
        move(folder, name, label)
        learn(workspace, folder)
    assert "=blue.png: rot -> healthy" in bench.vendimia(workspace, "feedback", "leaves", first, "--undo").stdout
    assert stored(workspace) == {"=blue.png": "healthy", "=red.png": "rot"}
    for _ in range(2):
        corrections.undo(workspace, "leaves", None)
    assert stored(workspace) == {}
    with pytest.raises(UserError, match="no feedback to undo"):
        corrections.undo(workspace, "leaves", None)
    learn(workspace, first)
    history = bench.rows(bench.vendimia(workspace, "feedback", "leaves", "--history").stdout)
    assert [row["after"] for row in history if "blue" in row["file"]] == ["healthy", "rot", "healthy", "", "rot"]
    assert bench.git(workspace, "status", "--porcelain") == ""


def test_a_kill_before_the_labels_are_stored_loses_no_move(workspace, sort, monkeypatch):
    move(out := sort("sorted"), "=blue.png", "healthy")
    with monkeypatch.context() as patch:
        patch.setattr(feedback, "write_batch", lambda *args: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            learn(workspace, out)
    learn(workspace, out)
    assert stored(workspace) == {"=blue.png": "healthy"}


def test_a_small_new_class_keeps_its_labels_and_waits(workspace, sort):
    def statuses():
        bench.run_here(workspace, until="oversample")
        rows = bench.rows(bench.vendimia(workspace, "manifest", "leaves").stdout)
        return [row["status"] for row in rows if row["label"] == "plain"]

    out = sort("sorted")
    for name in ("=blue.png", "=red.png", "=purple.png"):
        move(out, name, "plain")
    learn(workspace, out)
    move(out, "=purple.png", "rot")
    assert "'plain' needs at least 3 pictures" in bench.vendimia(workspace, "feedback", "leaves", out).stderr
    assert stored(workspace) == {"=blue.png": "plain", "=red.png": "plain", "=purple.png": "rot"}
    assert statuses() == ["its class has fewer than 3 pictures"] * 2
    corrections.undo(workspace, "leaves", None)
    assert statuses() == ["ok"] * 3


def rename_a_class_folder(out):
    (out / "rot").rename(out / "Black rot")


def copy_a_class_folder(out):
    shutil.copytree(out / "rot", out / "rot copy")
    (out / "_unsure").rename(out / "todo")


def copy_the_heap_in(out):
    shutil.copytree(out.with_name("heap"), out / "heap")


def save_an_edit_beside_a_picture(out):
    Image.open(out / "rot/IMG_0001.jpg").rotate(90).save(out / "rot/IMG_0001 (edited).png")


def merge_two_under_a_new_name(out):
    (out / "rot").rename(out / "sick")
    (out / "mildew").rename(out / "sick/more")


def wrap_the_class_folders(out):
    (out / "checked").mkdir()
    for folder in ("rot", "_unsure"):
        (out / folder).rename(out / "checked" / folder)


def rotate_a_picture(out):
    Image.open(out / "rot/IMG_0001.jpg").rotate(90).save(out / "rot/IMG_0001.jpg")


def convert_a_picture(out):
    Image.open(out / "rot/IMG_0001.jpg").save(out / "rot/IMG_0001.png")
    (out / "rot/IMG_0001.jpg").unlink()


def duplicate_rename_and_delete(out):
    shutil.copy(out / "rot/IMG_0001.jpg", out / "rot/copy.jpg")
    (out / "mildew/IMG_0001.jpg").rename(out / "mildew/nice.jpg")
    shutil.rmtree(out / "_unsure")


def copy_into_two_classes(out):
    for label in ("rot", "mildew"):
        shutil.copy(out / "_unsure/=blue.png", out / label)


def test_tidying_up_makes_no_guess_a_persons_label(workspace, sort, tmp_path):
    out = sort("sorted")
    for tidy in (
        *(rename_a_class_folder, merge_two_under_a_new_name, wrap_the_class_folders, rotate_a_picture),
        *(
            copy_the_heap_in,
            save_an_edit_beside_a_picture,
            copy_a_class_folder,
            convert_a_picture,
            duplicate_rename_and_delete,
            copy_into_two_classes,
        ),
    ):
        tidy(copy := Path(shutil.copytree(out, tmp_path / tidy.__name__)))
        assert learn(workspace, copy) == [], tidy.__name__


def test_a_picture_that_is_copied_swapped_or_brought_in_is_a_decision(workspace, sort):
    out = sort("sorted")
    shutil.copy(out / "_unsure/=blue.png", out / "rot")
    Image.new("RGB", (40, 40), "cyan").save(out / "mildew/cyan.png")
    (out / "rot/IMG_0001.jpg").replace(out / "mildew/IMG_0001.jpg")
    learn(workspace, out)
    assert stored(workspace) == {"=blue.png": "rot", "cyan.png": "mildew", "IMG_0001.jpg": "mildew"}


def test_a_batch_that_is_only_partly_here_is_fetched_again(workspace, sort):
    move(out := sort("sorted"), "=blue.png", "healthy")
    [change] = learn(workspace, out)
    [batch] = feedback.batch_folders(workspace.dataset("leaves").feedback)
    for name in (change.hash, feedback.INDEX):
        (batch / name).unlink()
        assert stored(workspace) == {"=blue.png": "healthy"}
        assert (batch / name).exists()


def test_a_guess_from_another_clone_or_a_clock_that_is_ahead_overrides_no_label():
    def batch(name, label, by):
        return feedback.Batch(name=name, labels={"x": feedback.Label(label=label, by=by, name="x", location="")})

    batches = [batch("20990101T000000000000-a", "rot", "person"), batch("20990101T000001000000-b", "esca", "model")]
    assert feedback.latest(batches)["x"].label == "rot"
    assert feedback.next_name(batches, "") > batches[-1].name


def test_a_renamed_folder_waits_for_a_persons_word_even_after_another_sort(workspace, sort, heap):
    out = sort("sorted")
    names = [path.name for path in (out / "rot").iterdir()]
    (out / "rot").rename(out / "black rot")
    move(out, "=blue.png", "black rot")
    for number in range(12):
        draw_leaf("rot", 900 + number).save(heap / f"new{number}.jpg")
    assert len(list((sort("sorted") / "rot").iterdir())) > len(names)
    assert learn(workspace, out) == []
    learn(workspace, out, whole_folders=True)
    move(out, "=red.png", "black rot")
    learn(workspace, out)
    assert stored(workspace) == dict.fromkeys([*names, "=blue.png", "=red.png"], "black rot")


def test_emptying_a_class_folder_into_another_class_is_a_decision(workspace, sort):
    out = sort("sorted")
    bench.run_here(workspace, "seed=1")
    bench.git(workspace, "tag", "-d", "leaves@v1.0.0", "leaves#prod#1")
    count = len(list((out / "rot").iterdir()))
    (out / "rot").rename(out / "mildew/more")
    assert [change.after.label for change in learn(workspace, out)] == ["mildew"] * count


def test_a_move_that_agrees_with_the_label_is_stored_too(workspace, sort):
    first, second = sort("first"), sort("second")
    for folder in (first, second):
        move(folder, "=blue.png", "healthy")
        learn(workspace, folder)
    corrections.undo(workspace, "leaves", str(first))
    assert stored(workspace) == {"=blue.png": "healthy"}


def test_what_other_sorts_put_in_the_folder_is_no_decision(workspace, sort, tmp_path):
    out, other = sort("sorted"), sort("other")
    shutil.copytree(out, tmp_path / "mirror")
    (other / "rot/IMG_0001.jpg").rename(other / "mildew/mine.jpg")
    learn(workspace, other)
    shutil.copytree(sort("sorted"), tmp_path / "mirror", dirs_exist_ok=True)
    assert learn(workspace, tmp_path / "mirror") == []

    (tmp_path / "week2").mkdir()
    for number in range(4):
        draw_leaf("rot", 900 + number).save(tmp_path / f"week2/{number}.jpg")
    open_job(workspace, "leaves", str(tmp_path / "week2"), str(out / "week2")).run()
    assert learn(workspace, out) == []


def test_sort_goes_on_when_a_batch_cannot_be_fetched(workspace, sort):
    move(out := sort("sorted"), "=blue.png", "healthy")
    cached = set(workspace.root.glob(".dvc/cache/files/md5/*/*"))
    learn(workspace, out)
    shutil.rmtree(*feedback.batch_folders(workspace.dataset("leaves").feedback))
    for path in set(workspace.root.glob(".dvc/cache/files/md5/*/*")) - cached:
        path.unlink()
    assert (sort("other") / "_unsure/=blue.png").exists()


def test_a_stored_picture_is_erased_as_the_manual_says(workspace, sort):
    out = sort("sorted")
    for name in ("=blue.png", "=red.png"):
        move(out, name, "healthy")
    erased = next(change.hash for change in learn(workspace, out) if change.picture.name == "=blue.png")
    erase = f"rm feedback/leaves/*/{erased} && dvc commit --force feedback/leaves/*.dvc && dvc gc --all-tags --force"
    bench.command("sh", "-c", erase, cwd=workspace.root)
    history = bench.rows(bench.vendimia(workspace, "feedback", "leaves", "--history").stdout)
    assert {row["hash"] == erased: bool(row["copy"]) for row in history} == {True: False, False: True}
    found = feedback.listing(workspace.dataset("leaves").feedback, Naming())
    assert [Path(each.row.file).name for each in found] == ["=red.png"]
    assert erased not in {file_hash(path) for path in workspace.root.rglob("*") if path.is_file()}
