"""Renamed classes, through runs, labels and sorted folders."""

import json
import shutil

import pytest

from tests import bench
from vendimia.config.params import Changes
from vendimia.data.records import OK, PERSON, SourceFile
from vendimia.data.synthetic import draw_leaf
from vendimia.errors import UserError
from vendimia.labelling import answers
from vendimia.report.diff import diff
from vendimia.sorting.corrections import learn
from vendimia.sorting.job import open_job
from vendimia.tables import read_rows
from vendimia.workspace import labels, renames, setup
from vendimia.workspace.registry import Registry

SWAP = "rename={rot: mildew, mildew: rot}"


def give(workspace, folder, name, label):
    draw_leaf("rot", 800 + len(name)).save(folder / name)
    (folder / "answers.csv").write_text(f"file,label\n{name},{label}\n")
    answers.take(workspace, "leaves", str(folder / "answers.csv"), checked=False, dry_run=False)


def ingested(workspace, *settings):
    """The source's classes, and each label that a person gave."""
    bench.run_here(workspace, *settings, until="ingest")
    rows = [row for row in read_rows(workspace.dataset("leaves").files, SourceFile) if row.status == OK]
    given = {row.file.rpartition("/")[2]: row.label for row in rows if row.labelled_by == PERSON}
    return {row.label for row in rows if row.labelled_by != PERSON}, given


def sort(workspace, heap, name="sorted"):
    open_job(workspace, "leaves", str(heap), str(out := heap.with_name(name))).run()
    return out


def test_labels_follow_a_class_through_each_renaming_of_it_and_of_its_folder(workspace, leaves, tmp_path):
    source = shutil.copytree(leaves, tmp_path / "source")
    give(workspace, tmp_path, "a.jpg", "rot")
    setup.configure(workspace, Changes(name="leaves", source=str(source), assignments=["rename.rot=spot"]))
    give(workspace, tmp_path, "bb.jpg", "spot")
    with pytest.raises(UserError, match="write `rot: black` in place of `rot: spot`"):
        ingested(workspace, "rename={rot: spot, spot: black}")
    expected = {"black", "healthy", "mildew"}, {"a.jpg": "black", "bb.jpg": "black"}
    assert ingested(workspace, "rename.spot=black") == expected
    (source / "rot").rename(source / "black")
    assert ingested(workspace, "rename={}") == expected
    assert renames.since(workspace, "leaves", Registry(workspace, "leaves").find("1"), expected[0])("rot") == "black"


def test_a_swap_changes_only_the_labels_and_folders_from_before_it(workspace, heap, tmp_path):
    give(workspace, tmp_path, "a.jpg", "rot")
    before = sort(workspace, heap, "before")
    bench.run_here(workspace, SWAP)
    assert Registry(workspace, "leaves").champion.number == 2
    assert len(diff(workspace, "leaves", "1", "2").flipped) <= 1
    after = sort(workspace, heap, "after")
    for path in after.glob(".vendimia/journal/*.json"):  # as release 0.2.0 wrote it
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "renames"}))
    give(workspace, tmp_path, "bb.jpg", "rot")
    for out, name in ((before, "=red.png"), (after, "=blue.png")):
        next(out.glob(f"*/{name}")).rename(out / "rot" / name)
        learn(workspace, "leaves", str(out))
    assert ingested(workspace)[1] == {"a.jpg": "mildew", "=red.png": "mildew", "bb.jpg": "rot", "=blue.png": "rot"}


def test_a_rollback_across_a_rename_splits_no_class(workspace, leaves, heap):
    shutil.copy(leaves / "rot/leaf-0000.jpg", heap / "known.jpg")
    out = sort(workspace, heap)
    rotten = {path.name for path in (out / "rot").iterdir()}
    bench.run_here(workspace, "rename.rot=spot")
    Registry(workspace, "leaves").rollback()
    sort(workspace, heap)
    assert {path.name for path in (out / "spot").iterdir()} == rotten > {"known.jpg"}
    assert not any((out / "rot").iterdir())
    for name, folder in (("=red.png", "spot"), ("=blue.png", "rot")):
        next(out.glob(f"*/{name}")).rename(out / folder / name)
    assert [change.after.label for change in learn(workspace, "leaves", str(out))] == ["spot", "spot"]
    known = labels.known(workspace, "leaves", labels.batches(workspace, "leaves"), [])
    assert {each.label for each in known.values()} == {"healthy", "mildew", "spot"}
