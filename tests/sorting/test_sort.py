import os
import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests import bench
from vendimia import storage
from vendimia.data.names import UNSURE_FOLDER, is_system_file
from vendimia.data.synthetic import draw_leaf
from vendimia.errors import UserError
from vendimia.files import file_hash
from vendimia.sorting import job as sorting
from vendimia.sorting.corrections import learn
from vendimia.sorting.folders import folder_of, label_of
from vendimia.sorting.job import open_job


@pytest.fixture
def heap(tmp_path):
    for number in range(12):
        (tmp_path / f"heap/{number}").mkdir(parents=True)
        draw_leaf(["rot", "mildew"][number % 2], 700 + number).save(tmp_path / f"heap/{number}/IMG_0001.jpg")
    for colour in ("blue", "red", "purple"):
        Image.new("RGB", (40, 40), colour).save(tmp_path / f"heap/={colour}.png")
    (tmp_path / "heap/notes.txt").write_text("not a picture")
    (tmp_path / "heap/.DS_Store").write_text("x")
    return tmp_path / "heap"


def pictures(folder):
    return Counter(file_hash(path) for path in folder.rglob("*") if path.suffix in (".jpg", ".png", ".partial"))


def job(workspace, heap, destination=None):
    return open_job(workspace, "leaves", str(heap), str(destination or heap.with_name("sorted")))


def test_the_command_files_a_heap_and_a_dry_run_only_says_how(trained, heap, tmp_path, prefect_api):
    before, out = pictures(heap), tmp_path / "sorted"
    planned = bench.vendimia(trained, "sort", "leaves", heap, out, "--dry-run").stdout
    assert not out.exists()
    bench.vendimia(trained, "sort", "leaves", heap, out, PREFECT_API_URL=prefect_api)
    assert (out / "decisions.csv").read_text() == planned
    rows = {row["file"]: row for row in bench.rows(planned)}
    assert (len(rows), rows["notes.txt"]["status"], rows["'=blue.png"]["destination"]) == (
        16,
        "unreadable",
        "_unsure/=blue.png",
    )
    for row in rows.values():
        assert row["status"] != "ok" or file_hash(out / row["destination"]) == row["hash"]
        assert row["status"] != "ok" or row["destination"].startswith(row["label"] + "/")
    assert pictures(heap) == pictures(out) == before


def test_nothing_is_overwritten_and_a_second_sort_adds_only_what_is_new(trained, heap, tmp_path):
    out = tmp_path / "sorted"
    (out / "_unsure").mkdir(parents=True)
    (out / "_unsure/=BLUE.png").write_text("mine")
    job(trained, heap).run()
    (out / "_unsure/=red.png").rename(out / "=red.png")
    os.utime(heap / "0/IMG_0001.jpg", (0, 0))
    draw_leaf("rot", 800).save(heap / "new.jpg")
    job(trained, heap).run()
    assert (out / "_unsure/=BLUE.png").read_text() == "mine"
    (out / "_unsure/=BLUE.png").unlink()
    assert pictures(out) == pictures(heap)


@pytest.mark.parametrize("move", [False, True])
@pytest.mark.parametrize("copies", [0, 7, 14])
def test_an_interrupted_sort_loses_and_duplicates_nothing(trained, heap, tmp_path, monkeypatch, copies, move):
    before, copy, left = pictures(heap), storage.copy, [copies]

    def dying(*args, **options):
        left[0] -= 1
        if left[0] < 0:
            raise KeyboardInterrupt
        copy(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "copy", dying)
        with pytest.raises(KeyboardInterrupt):
            job(trained, heap).run(move=move)
    for file in list((tmp_path / "sorted").glob("*/*.jpg"))[:1]:
        file.rename(tmp_path / "sorted" / file.name)
    job(trained, heap).run(move=move)
    assert pictures(tmp_path / "sorted") == before
    assert pictures(heap) == (Counter() if move else before)
    assert len(bench.rows((tmp_path / "sorted/decisions.csv").read_text())) == 16


def test_spark_decides_the_same_and_a_destination_inside_the_heap_is_not_sorted_again(trained, heap, monkeypatch):
    here = list(job(trained, heap).preview())
    monkeypatch.setattr(sorting, "SPARK_FROM", 1)
    assert list(job(trained, heap).preview()) == here
    monkeypatch.undo()
    assert job(trained, heap, heap / "sorted").run() == job(trained, heap, heap / "sorted").run()
    with pytest.raises(UserError, match="inside the sorted folder"):
        job(trained, heap, heap)


def test_from_s3_to_s3(trained, heap, bucket):
    for entry in storage.walk(str(heap)):
        storage.copy(str(heap / entry.name), f"{bucket}/in/{entry.name}")
    for _ in range(2):
        counts = open_job(trained, "leaves", f"{bucket}/in", f"{bucket}/out").run()
    assert counts == job(trained, heap).run()
    assert len(list(storage.walk(f"{bucket}/out"))) == 15 + 1


@given(st.text("./\\%2Fa_: ", min_size=1, max_size=6) | st.sampled_from(["_unsure", "..", "Thumbs.db", "../../x"]))
def test_a_label_is_always_one_visible_folder_of_its_own(label):
    folder = folder_of(label)
    assert not {"/", "\\"} & set(folder)
    assert folder != UNSURE_FOLDER
    assert not is_system_file(folder)
    assert label_of(folder) == label


def test_a_persons_moves_reach_the_next_run_and_guesses_only_when_asked(workspace, heap, tmp_path):
    out = tmp_path / "sorted"
    job(workspace, heap).run()
    assert "no new decisions" in learn(workspace, "leaves", str(out), guesses=False)
    (out / "healthy").mkdir(exist_ok=True)
    (out / "new").mkdir()
    shutil.move(out / "_unsure/=blue.png", out / "healthy")
    shutil.move(out / "_unsure/=red.png", out / "new")
    shutil.move(out / "rot/IMG_0001.jpg", out / "mildew/renamed.jpg")
    said = bench.vendimia(workspace, "feedback", "leaves", out)
    assert "2 labelled by a person." in said.stdout
    assert "'new' needs at least 3 pictures" in said.stderr
    assert "no new decisions" in learn(workspace, "leaves", str(out), guesses=False)
    assert "model-labelled" in learn(workspace, "leaves", str(out), guesses=True)
    guessed = len([*out.glob("rot/*"), *out.glob("mildew/IMG*"), *out.glob("healthy/IMG*")])
    shutil.move(out / "healthy/=blue.png", out / "_unsure")
    assert "1 withdrawn" in learn(workspace, "leaves", str(out), guesses=False)
    shutil.rmtree(out)

    bench.run_here(workspace, until="oversample")
    rows = [
        row for row in bench.rows(bench.vendimia(workspace, "manifest", "leaves").stdout) if "feedback/" in row["file"]
    ]
    assert [(row["label"], row["status"]) for row in rows if "person-labelled" in row["file"]] == [("mildew", "ok")]
    assert [row["split"] for row in rows if "model-labelled" in row["file"]] == ["train"] * guessed
