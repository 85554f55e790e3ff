"""Disks as macOS has them: they ignore letter case, and gather files of its own."""

import os
import shutil
import unicodedata
from pathlib import Path

import pytest

from tests import bench
from vendimia import storage
from vendimia.config.schema import Dataset
from vendimia.data import feedback
from vendimia.data.sources import list_source
from vendimia.data.synthetic import draw_leaf
from vendimia.errors import UserError
from vendimia.listing import visible
from vendimia.sorting import filing
from vendimia.sorting.corrections import learn
from vendimia.sorting.job import open_job
from vendimia.sorting.journal import Journal
from vendimia.workspace import labels, store

APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        \xff"


@pytest.fixture
def ignoring_case(monkeypatch, tmp_path):
    """Below `tmp_path`, the calls that name a file find it under any spelling."""
    listdir = os.listdir

    def on_disk(path):
        if not isinstance(path, str | Path) or not str(path).startswith(f"{tmp_path}/"):
            return path
        found = str(tmp_path)
        for name in Path(path).relative_to(tmp_path).parts:
            names = listdir(found) if os.access(f"{found}/", os.R_OK) else []
            found += "/" + next((each for each in names if storage.folded(each) == storage.folded(name)), name)
        return found

    for name in ("stat", "lstat", "listdir", "scandir", "mkdir", "unlink"):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, *args, call=call, **more: call(on_disk(path), *args, **more))
    monkeypatch.setattr(storage, "read", lambda location, limit=-1: Path(on_disk(location)).read_bytes())


def sort(workspace, heap, destination, **options):
    return open_job(workspace, "leaves", str(heap), str(destination)).run(**options)


def test_another_spelling_of_a_folder_passes_no_guard(workspace, heap, tmp_path, ignoring_case):
    for destination, message in (("Heap", "inside the sorted folder"), ("WS/Data/leaves/x", "next run rewrites")):
        with pytest.raises(UserError, match=message):
            sort(workspace, heap, tmp_path / destination)
    with pytest.raises(UserError, match="pipeline writes to"):
        list_source(Dataset(source=str(tmp_path / "Ws/DATA")), workspace.root, tmp_path / "scratch")
    (tmp_path / "viña").mkdir()
    assert storage.absolute(f"{tmp_path}/{unicodedata.normalize('NFD', 'VIÑA')}/New") == f"{tmp_path}/viña/New"


def test_sorting_into_the_heap_under_another_spelling_keeps_every_file(workspace, heap, tmp_path, ignoring_case):
    counts = [sort(workspace, heap, tmp_path / "Heap/sorted", move=True) for _ in range(2)]
    assert counts[0] == counts[1]
    decision = Journal(str(heap / "sorted")).filed()[0]
    decision.file = f"sorted/{decision.destination}"
    filing.delete_original(str(heap), str(tmp_path / "Heap/sorted"), decision)
    assert (heap / decision.file).exists()


def test_classes_that_differ_only_in_case_get_a_folder_each(workspace, heap, tmp_path):
    workspace.params.write_text(workspace.params.read_text().replace("rename: {}", "rename: {rot: a, mildew: A}"))
    apart = sort(workspace, heap, shared := tmp_path / "shared")
    for file in (shared / "A").iterdir():  # as such a disk has it after a copy, or from an earlier release
        file.rename(shared / "a" / file.name)
    assert learn(workspace, "leaves", str(shared)) == []

    ((out := tmp_path / "out") / ".vendimia").mkdir(parents=True)
    (out / ".VENDIMIA").symlink_to(".vendimia")
    (out / "a").mkdir()
    (out / "a/mine.txt").touch()
    assert sort(workspace, heap, out)["%41"] == apart["A"]
    assert learn(workspace, "leaves", str(out)) == []
    next(out.glob("*/=red.png")).rename(out / "%41/=red.png")
    assert [change.after.label for change in learn(workspace, "leaves", str(out))] == ["A"]


def litter(folder):
    for path in list(folder.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(APPLE_DOUBLE)
        path.with_name(".DS_Store").write_bytes(APPLE_DOUBLE)


def test_stray_files_in_a_sorted_folder_and_in_the_feedback_change_nothing(workspace, heap, tmp_path):
    sort(workspace, heap, out := tmp_path / "sorted")
    for name in ("=red.png", "=blue.png"):
        next(out.glob(f"*/{name}")).rename(out / "rot" / name)
        assert [change.picture.name for change in learn(workspace, "leaves", str(out))] == [name]
        counts = sort(workspace, heap, out)
        litter(out)
        litter(workspace.root / "feedback")
        assert sort(workspace, heap, out) == counts
    assert [len(batch.labels) for batch in labels.batches(workspace, "leaves")] == [1, 1]
    assert "/._" not in bench.git(workspace, "ls-files")
    pointer = visible(workspace.dataset("leaves").feedback, "*.dvc")[0]
    assert feedback.surplus(pointer) == 0
    pointer.write_text(pointer.read_text().replace("nfiles: 2", "nfiles: 3"))  # an earlier release counted one
    assert feedback.surplus(pointer) == 0


def test_stray_files_all_over_a_workspace_change_nothing(workspace, leaves, tmp_path):
    source = shutil.copytree(leaves, tmp_path / "source")
    draw_leaf("rot", 900).save(source / "rot/new.jpg")
    litter(workspace.root)
    assert bench.run_here(workspace) == []
    assert "train@leaves-tiny" in bench.run_here(workspace, source=str(source), name="leaves")
    assert not any(name.startswith(".") for name in store.open_model(workspace, "leaves@v2").bundle.files)
    assert "._" not in bench.git(workspace, "ls-files")
