"""Ingest, prepare and oversample, on a real Spark."""

import os
import shutil
import zipfile
from collections import Counter

import numpy as np
import pytest

from tests.bench import LEARNER, TINY, command, git, run_here
from vendimia.config.schema import Balance
from vendimia.data import prepare, shards, spark
from vendimia.data.balance import targets
from vendimia.data.records import SourceFile
from vendimia.data.synthetic import draw_leaf, draw_set
from vendimia.errors import UserError
from vendimia.files import file_hash
from vendimia.images.decode import decode
from vendimia.images.preprocess import pad
from vendimia.layout import Workspace
from vendimia.tables import read_rows
from vendimia.workspace import pruning

ODD_NAMES = [
    "rot/_DSC0001.JPG",
    "rot/12:30:00.jpg",
    "rot/a[1].jpg",
    "rot/añil é.jpg",
    "rot/no-extension",
    "rot/${x}.jpg",
]


def manifest(workspace):
    return read_rows(workspace.dataset("leaves").manifest, SourceFile)


def snapshot(folder):
    return {path: (file_hash(path), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(leaves, tmp_path):
    return shutil.copytree(leaves, tmp_path / "source")


def test_every_file_has_a_row_and_the_source_is_untouched(source, tmp_path, monkeypatch):
    draw_set(source, {"_other": 5})
    for number, name in enumerate([*ODD_NAMES, os.fsdecode(b"rot/caf\xe9.jpg")]):
        draw_leaf("rot", 500 + number, 600).save(source / name, "PNG")
    (source / "rot/cut.jpg").write_bytes((source / "rot/leaf-0000.jpg").read_bytes()[:900])
    (source / "rot/empty.jpg").touch()
    (source / "rot/broken.jpg").symlink_to("nowhere")
    (source / ".DS_Store").write_text("x")
    before, workspace = snapshot(source), Workspace(tmp_path / "ws")

    with monkeypatch.context() as patch:
        patch.setattr(shards, "read", lambda data: pytest.fail("the driver decoded a picture"))
        patch.setattr(spark, "LOCAL_FROM", 50)
        run_here(workspace, *TINY, source=str(source), name="leaves", only="tiny", until="oversample")
    rows = {row.file: row for row in manifest(workspace)}
    assert len(rows) == len(before) + 1
    assert {name: row.status.partition(" (")[0] for name, row in rows.items() if row.status != "ok"} == {
        ".DS_Store": "system file",
        "rot/broken.jpg": "unreadable: no such file",
        "rot/cut.jpg": "unreadable: damaged or truncated",
        "rot/empty.jpg": "unreadable: empty file",
    }
    assert rows["_other/leaf-0000.jpg"].label == "_other"
    pictures = shards.Pictures.at(workspace.dataset("leaves").shards)
    for name in ODD_NAMES:
        assert np.array_equal(pictures[rows[name].hash], decode((source / name).read_bytes()))
    assert snapshot(source) == before


def test_only_the_minoritys_training_pictures_repeat(trained):
    repeats = Counter()
    for row in manifest(trained):
        repeats[row.label, row.split] += row.repeats
        assert row.repeats in ((2, 3) if (row.label, row.split) == ("healthy", "train") else (1,))
    assert repeats["healthy", "train"] == repeats["rot", "train"]


def test_minorities_are_found_from_the_counts():
    counts = {"healthy": 423, "rot": 1180, "esca": 1383, "blight": 1076, "rare": 5}
    assert targets(counts, Balance()) == {"healthy": 1383, "rare": 50}
    assert targets(counts, Balance(oversample=False)) == {}


def test_the_originals_are_kept_under_their_hashes(trained, leaves):
    [pack] = trained.dataset("leaves").originals.iterdir()
    row = manifest(trained)[0]
    assert zipfile.ZipFile(pack).read(row.hash) == (leaves / row.file).read_bytes()


def test_renaming_retrains_nothing_and_new_pictures_only_add_shards(workspace, source):
    paths, splits = workspace.dataset("leaves"), {row.hash: row.split for row in manifest(workspace)}
    stored = snapshot(paths.shards) | snapshot(paths.originals)
    for file in list(source.glob("*/*")):
        file.rename(file.with_name(f"renamed-{file.name[::-1]}"))
    assert run_here(workspace, source=str(source), name="leaves") == [
        "ingest@leaves",
        "group@leaves",
        "split@leaves",
        "oversample@leaves",
    ]

    draw_set(source, {"healthy": 5, "rot": 4}, first=100)
    run_here(workspace, until="oversample")
    assert splits.items() < {row.hash: row.split for row in manifest(workspace)}.items()
    assert stored.items() < (snapshot(paths.shards) | snapshot(paths.originals)).items()


def test_a_source_that_shrank_is_refused_and_nothing_is_saved(workspace, source):
    shutil.rmtree(source / "rot")
    before = workspace.params.read_text()
    with pytest.raises(UserError, match="has 44 pictures where it had 74"):
        run_here(workspace, source=str(source), name="leaves")
    assert workspace.params.read_text() == before


def test_a_removed_picture_leaves_later_versions_and_then_the_caches(workspace, source):
    run_here(workspace, *LEARNER, "learner.epochs=1", source=str(source), name="leaves", only="tiny,learner")
    row = next(row for row in manifest(workspace) if row.split == "train")
    original = (source / row.file).read_bytes()
    traces = [original, pad(decode(original), 32).tobytes()[1000:1500]]

    def holders():
        files = (path for path in workspace.root.rglob("*") if path.is_file())
        return {
            path.relative_to(workspace.root).parts[0] for path in files if any(t in path.read_bytes() for t in traces)
        }

    assert holders() == {"data", ".dvc", ".vendimia"}
    (source / row.file).unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepare, "run_tasks", lambda *args: pytest.fail("the other pictures were decoded again"))
        run_here(workspace)
    pruning.prune(workspace)
    assert holders() == {".dvc"}
    paths = workspace.dataset("leaves")
    [pack], [shard] = paths.originals.iterdir(), paths.shards.iterdir()
    assert shard.read_bytes() == shards.shard_of(pack.read_bytes())

    head = git(workspace, "tag", "--points-at", "HEAD").split()
    git(workspace, "tag", "-d", *(tag for tag in git(workspace, "tag").split() if tag not in head))
    command("dvc", "gc", "--all-tags", "--force", cwd=workspace.root)
    assert holders() == set()
    assert run_here(workspace) == []
