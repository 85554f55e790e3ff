import os
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests import bench
from vendimia import storage
from vendimia.data import forgotten, spark
from vendimia.data.names import UNSURE_FOLDER
from vendimia.data.synthetic import draw_leaf
from vendimia.errors import UserError
from vendimia.features.cache import ArrayCache
from vendimia.files import file_hash
from vendimia.layout import Workspace
from vendimia.listing import is_system_file
from vendimia.models.classifier import Classifier
from vendimia.sorting import deciding
from vendimia.sorting.corrections import learn
from vendimia.sorting.folders import folder_of, label_of
from vendimia.sorting.job import open_job
from vendimia.sorting.journal import Journal


def pictures(folder):
    return Counter(file_hash(path) for path in folder.rglob("*") if path.suffix in (".jpg", ".png", ".partial"))


def table(folder):
    return {row["file"]: row for row in bench.rows((folder / "decisions.csv").read_text())}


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
    monkeypatch.setattr(spark, "LOCAL_FROM", 1)
    assert list(job(trained, heap).preview()) == here
    monkeypatch.undo()
    assert job(trained, heap, heap / "sorted").run() == job(trained, heap, heap / "sorted").run()
    with pytest.raises(UserError, match="inside the sorted folder"):
        job(trained, heap, heap)


@pytest.mark.parametrize("store", ["s3", "memory"])
def test_within_an_object_store(trained, heap, tmp_path, request, store):
    bucket = request.getfixturevalue("bucket") if store == "s3" else f"memory://{tmp_path.name}"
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


def test_files_with_long_alike_names_keep_their_own_bytes(trained, tmp_path, monkeypatch):
    (heap := tmp_path / "heap").mkdir()
    for number in range(4):
        Image.new("RGB", (40, 40), (0, 0, 250 - number)).save(heap / f"{'vineyard_survey_' * 5}{number}.png")
    together, copy = threading.Barrier(4, timeout=30), shutil.copyfile

    def copy_together(source, target):
        copy(source, target)
        if Path(source).parent == heap:
            together.wait()

    monkeypatch.setattr(shutil, "copyfile", copy_together)
    job(trained, heap).run()
    filed = {path.name: path.read_bytes() for path in (tmp_path / "sorted/_unsure").iterdir()}
    assert filed == {path.name: path.read_bytes() for path in heap.iterdir()}


def test_a_name_as_long_as_the_disk_allows_is_filed(trained, tmp_path):
    (heap := tmp_path / "heap").mkdir()
    Image.new("RGB", (40, 40), "blue").save(heap / f"{'🍇' * 62}.png")
    assert job(trained, heap).run() == {"_unsure": 1}


@pytest.mark.parametrize("how", ["changed", "vanished"])
def test_a_file_that_is_not_as_classified_is_not_filed_until_the_next_sort(trained, heap, tmp_path, monkeypatch, how):
    file, begin = heap / "0/IMG_0001.jpg", Journal.begin

    def meddle(journal, batch):
        begin(journal, batch)
        file.unlink(missing_ok=True) if how == "vanished" else Image.new("RGB", (40, 40), "cyan").save(file)

    content = file.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "begin", meddle)
        job(trained, heap).run()
    assert table(tmp_path / "sorted")["0/IMG_0001.jpg"]["reason"] == f"{how} while sorting"
    file.write_bytes(content)
    assert job(trained, heap).run()["unreadable"] == 1
    assert pictures(tmp_path / "sorted") == pictures(heap)


def test_a_picture_that_the_source_labels_is_filed_under_that_label(trained, leaves, tmp_path):
    assert job(trained, leaves, tmp_path / "sorted").run() == bench.LEAVES
    rows = table(tmp_path / "sorted")
    assert all(row["destination"] == file and row["reason"] == "labelled in the source" for file, row in rows.items())


def test_a_forgotten_picture_has_no_label_any_more(workspace, heap, tmp_path):
    job(workspace, heap).run()
    (tmp_path / "sorted/_unsure/=red.png").rename(tmp_path / "sorted/rot/=red.png")
    learn(workspace, "leaves", str(tmp_path / "sorted"))

    def reason():
        return next(each.reason for each in job(workspace, heap, tmp_path / "new").preview() if each.file == "=red.png")

    assert reason() == "labelled by a person"
    forgotten.add(workspace, [file_hash(heap / "=red.png")])
    assert reason() == "unlike the training pictures of any class"


def test_sorting_into_the_source_or_an_output_is_refused(trained, heap, leaves):
    for destination in (leaves, leaves / "rot/new"):
        with pytest.raises(UserError, match="would pass for people's labels"):
            job(trained, heap, destination)
    with pytest.raises(UserError, match="the next run rewrites"):
        job(trained, heap, trained.root / "models/leaves/sorted")


@pytest.fixture(scope="module")
def two_versions(trained, tmp_path_factory):
    """v2 is unsure of nothing, and so files all that v1 left in _unsure/."""
    workspace = Workspace.at(shutil.copytree(trained.root, tmp_path_factory.mktemp("two") / "ws"))
    bench.run_here(workspace, *bench.NEVER_UNSURE)
    return workspace


def with_version(workspace, number, heap, destination):
    return open_job(workspace, f"leaves@{number}", str(heap), str(destination))


@pytest.mark.parametrize("move", [False, True])
def test_another_model_decides_again_all_but_what_a_person_handled(two_versions, heap, tmp_path, move):
    out, before = tmp_path / "sorted", pictures(heap)
    expected = {each.file: each.folder for each in with_version(two_versions, 2, heap, out).preview()}
    assert UNSURE_FOLDER not in expected.values()
    with_version(two_versions, 1, heap, out).run(move=move)
    (out / "_unsure/=red.png").rename(out / "_unsure/look again.png")
    (out / "mine").mkdir()
    shutil.copy(out / "_unsure/=purple.png", out / "mine")
    (out / "rot/IMG_0001.jpg").rename(out / "_unsure/doubt.jpg")
    handled = {"_unsure/look again.png", "_unsure/=purple.png", "mine/=purple.png", "_unsure/doubt.jpg"}

    planned = list(with_version(two_versions, 2, heap, out).preview())
    counts = with_version(two_versions, 2, heap, out).run(move=move)
    assert (counts["_unsure"], counts["mine"]) == (3, 1)
    assert {path.relative_to(out).as_posix() for path in [*out.glob("_unsure/*"), *out.glob("mine/*")]} == handled
    assert pictures(out) == before + pictures(out / "mine")
    assert len(planned) == 15 - 3
    for each in planned:
        assert (each.folder, file_hash(out / each.destination)) == (expected[each.file], each.hash)
    assert Counter(row["model"] for row in table(out).values()) == {"leaves@v2.0.0": 12, "leaves@v1.0.0": 3 + 1}
    assert list(with_version(two_versions, 2, heap, out).preview()) == []


@pytest.mark.parametrize("master", [None, "local[1]"])
def test_another_model_with_the_same_network_decodes_no_picture_again(
    two_versions, heap, tmp_path, monkeypatch, master
):
    workspace = Workspace.at(shutil.copytree(two_versions.root, tmp_path / "ws"))
    shutil.rmtree(workspace.state)
    (heap / "notes.txt").unlink()
    expected = {each.hash: each.confidence for each in with_version(workspace, 2, heap, tmp_path / "out").preview()}
    assert not workspace.cache.exists()
    settings = workspace.params.read_text()
    workspace.params.write_text(settings + (f"\ncompute: {{spark_master: '{master}'}}\n" if master else ""))
    with_version(workspace, 1, heap, tmp_path / "out").run()
    assert workspace.log("spark").exists() == bool(master)
    workspace.params.write_text(settings)
    monkeypatch.setattr(Classifier, "look", lambda *args: pytest.fail("a picture was decoded"))
    with_version(workspace, 2, heap, tmp_path / "out").run()
    rows = table(tmp_path / "out")
    assert {row["hash"]: float(row["confidence"]) for row in rows.values()} == expected
    assert sum(row["model"] == "leaves@v2.0.0" for row in rows.values()) == 15


def test_the_features_of_a_picture_that_is_forgotten_during_a_sort_are_not_kept(workspace, heap, monkeypatch):
    gone, decide = file_hash(heap / "0/IMG_0001.jpg"), deciding.decide
    monkeypatch.setattr(deciding, "decide", lambda *a, **k: forgotten.add(workspace, [gone]) or decide(*a, **k))
    job(workspace, heap).run()
    kept = {key for path in workspace.cache.glob("features/*") for key in ArrayCache(path).stored()}
    assert kept & set(pictures(heap.with_name("sorted"))) == set(pictures(heap)) - {gone}


@pytest.mark.parametrize("moves", [0, 2])
def test_deciding_again_survives_an_interruption_also_on_s3(two_versions, heap, bucket, tmp_path, monkeypatch, moves):
    out, delete, left = f"{bucket}/out", storage.delete, [moves]
    with_version(two_versions, 1, heap, out).run()

    def dying(location):
        left[0] -= 1
        if left[0] < 0:
            raise KeyboardInterrupt
        delete(location)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "delete", dying)
        with pytest.raises(KeyboardInterrupt):
            with_version(two_versions, 2, heap, out).run()
    with pytest.raises(UserError, match="was cut short"):
        learn(two_versions, "leaves", out, dry_run=True)
    assert with_version(two_versions, 2, heap, out).run() == with_version(two_versions, 2, heap, tmp_path / "b").run()
    assert len(list(storage.walk(out))) == 15 + 1
    assert learn(two_versions, "leaves", out, dry_run=True) == []
