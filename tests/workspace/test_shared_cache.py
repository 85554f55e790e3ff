import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import vendimia
from tests.bench import command, run_here
from vendimia import machine, progress, storage
from vendimia.cli import checks
from vendimia.data import forgotten
from vendimia.features.cache import ArrayCache
from vendimia.layout import Workspace
from vendimia.watching.answers import AnswerLog
from vendimia.workspace import erasing, shared_cache


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    return str(tmp_path / "shared") if request.param == "folder" else f"{request.getfixturevalue('bucket')}/shared"


def features(workspace):
    [path] = workspace.cache.glob("features/*")
    return ArrayCache(path)


def push(workspace, place, pictures=None):
    shared_cache.at(workspace, place).push("leaves", pictures or shared_cache.pictures_of(workspace, "leaves"))


def pulled(place, folder):
    shared_cache.at(other := Workspace(folder), place).pull("leaves", ["tiny"])
    return other


def segments(place):
    return [f"{place}/{entry.name}" for entry in storage.walk(place) if "features/" in entry.name]


def test_only_the_data_sets_own_pictures_travel_and_each_only_once(workspace, place, tmp_path):
    own = features(workspace).stored()
    features(workspace).add([("f" * 64, np.ones(3))])  # of another workspace with the same VENDIMIA_CACHE
    for _ in range(2):
        push(workspace, place)
    other = pulled(place, tmp_path / "other")
    assert (features(other).stored(), len(segments(place))) == (own, 1)
    assert list(features(other).packed(own)) == list(features(workspace).packed(own))
    assert sorted(path.suffix for path in other.cache.glob("[gw]*/*")) == [*[".json"] * 3, ".onnx", ".safetensors"]


def erase(shared, content):
    return sum(shared.erase(segment, {content}) for segment in shared.segments().values()) > 0


def test_many_small_segments_are_merged_and_a_forgotten_picture_leaves_them(workspace, place, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_cache, "MAX_SMALL", 3)
    hashes, shared = sorted(features(workspace).stored()), shared_cache.at(workspace, place)
    for night in range(1, 5):
        shared.compact()
        push(workspace, place, set(hashes[: 2 * night]))
    assert len(segments(place)) == 4
    shared.compact()
    assert (len(segments(place)), erase(shared, hashes[0]), erase(shared, hashes[0])) == (1, True, False)
    assert features(pulled(place, tmp_path / "other")).stored() == set(hashes[1:8])


def test_damaged_files_are_passed_over_and_do_not_keep_a_picture_from_being_erased(workspace, tmp_path):
    push(workspace, place := str(tmp_path / "shared"))
    [segment] = map(Path, segments(place))
    shutil.copyfile(segment, segment.with_name(".draft.tmp"))
    for path in [*(tmp_path / "shared").glob("*/files/*"), segment]:
        path.write_bytes(path.read_bytes()[:-9])
    other = pulled(place, tmp_path / "other")
    assert (features(other).stored(), list(other.cache.glob("graphs/*"))) == (set(), [])
    erase(shared_cache.at(workspace, place), min(features(workspace).stored()))
    assert segments(place) == []
    push(workspace, place)
    assert features(pulled(place, other.root)).stored() == features(workspace).stored()
    assert len(list(other.cache.glob("graphs/*.onnx"))) == 1


def test_another_kind_of_cpu_takes_the_graphs_but_not_the_features(workspace, tmp_path, monkeypatch):
    push(workspace, place := str(tmp_path / "shared"))
    monkeypatch.setattr(machine, "processor", lambda: "another")
    assert {path.name for path in pulled(place, tmp_path / "other").cache.iterdir()} == {"graphs", "matches", "weights"}
    assert vendimia.load("leaves", workspace.root).first.engine.key != features(workspace).path.stem


def test_erasing_reaches_a_remote_that_is_no_longer_the_default(workspace, tmp_path):
    for name in ("old", "new"):
        command("dvc", "remote", "add", "-d", name, tmp_path / name, cwd=workspace.root)
        run_here(workspace, push=True)
    forgotten.add(workspace, [gone := min(hashes := features(workspace).stored())])
    erasing.erase(workspace, AnswerLog)
    for name in ("old", "new"):
        assert features(pulled(str(tmp_path / name), tmp_path / f"from-{name}")).stored() == hashes - {gone}


def test_it_survives_dvc_gc_and_its_absence_fails_no_run(workspace, tmp_path, bucket):
    command("dvc", "remote", "add", "-d", "store", store := tmp_path / "store", cwd=workspace.root)
    run_here(workspace, push=True)
    command("dvc", "gc", "--workspace", "--cloud", "--force", cwd=workspace.root)
    assert len(segments(str(store / shared_cache.FOLDER))) == 1
    said = []
    with progress.listening(said.append):
        run_here(workspace, f"compute.feature_cache={bucket}-missing/features", "seed=1", push=True)
    assert any("-missing/features could not be updated" in event.text for event in said)
    assert not checks._try("Feature cache", partial(checks._feature_cache, workspace)).ok
