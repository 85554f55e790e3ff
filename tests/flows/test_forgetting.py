"""After `forget`, a search of every file finds nothing of the picture, and all the others in every version."""

import contextlib
import itertools
import os
import random
import shutil
import subprocess
import tarfile
import zipfile

import numpy as np
import psutil
import pytest
from dvc.fs import localfs

import vendimia
from tests import bench, traces
from tests.traces import holders
from vendimia import storage
from vendimia.data import forgotten
from vendimia.data.records import SourceFile
from vendimia.data.synthetic import draw_leaf, draw_set
from vendimia.errors import TransientError, UserError
from vendimia.features.cache import ArrayCache
from vendimia.files import file_hash, write_text
from vendimia.flows import forgetting, launch
from vendimia.labelling import answers, queue
from vendimia.layout import Workspace
from vendimia.models.classifier import Classifier
from vendimia.report.results import result_of
from vendimia.sorting import corrections
from vendimia.tables import read_rows
from vendimia.tasks import forgotten as hooks
from vendimia.tasks import routine
from vendimia.watching.collected import RANDOM, Collected
from vendimia.watching.status import status_of
from vendimia.workspace import erasing, objects, store, sweeping, sync
from vendimia.workspace.registry import Registry


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """The real driver and its push, without Prefect or a report."""

    def run(workspace, changes):
        bench.run_here(workspace, name=changes.name, push=True)
        return {changes.name: result_of(workspace, changes.name, changed=True)}

    monkeypatch.setattr(launch, "run", run)
    monkeypatch.setattr(sweeping, "DRAFT_SECONDS", 0)


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    draw_set(folder := tmp_path_factory.mktemp("field"), dict.fromkeys(bench.LEAVES, 4), first=500)
    return folder


def forget(workspace, *pictures, name="leaves"):
    plan = forgetting.plan(workspace, name, list(map(str, pictures)))
    return plan, " ".join(forgetting.carry_out(workspace, plan))


def erase(workspace, *files):
    """Without the retraining."""
    forgotten.add(workspace, map(file_hash, files))
    return hooks.erase(workspace)


def in_split(workspace, leaves, split):
    rows = read_rows(workspace.dataset("leaves").manifest, SourceFile)
    return leaves / next(row.file for row in rows if row.split == split and row.file.startswith("rot/"))


def label(workspace, file, name="leaves"):
    (table := file.with_suffix(".csv")).write_text(f"file,label\n{file.name},rot\n")
    answers.take(workspace, name, str(table), checked=False, dry_run=False)


def labels_of(workspace, reference, field):
    return [each.label for each in vendimia.load(reference, workspace.root).predict(sorted(field.glob("*/*")))]


def test_from_every_version_a_bucket_and_a_clone_whose_run_was_under_way(
    workspace, leaves, field, bucket, tmp_path, monkeypatch
):
    traces.share(workspace, remote := f"{bucket}/dvc")
    draw_leaf("rot", 999).save(given := tmp_path / "given.png")
    label(workspace, given)
    bench.run_here(workspace, push=True)
    clone, files = traces.clone(workspace, "clone"), [in_split(workspace, leaves, "train"), given]
    needles = [piece for file in files for piece in traces.of(workspace, file)]
    before = labels_of(workspace, "leaves@1", field)
    assert len(holders(needles, remote)) >= 6  # packs, shards, centres, the batch's copy and the shared features

    def overtaken(*args):
        monkeypatch.setattr(routine, "publish", publish)
        said.extend(forget(workspace, f"rot/{files[0].name}", given))
        assert holders(needles, workspace.root, remote) == []
        publish(*args)

    said, publish = [], routine.publish
    monkeypatch.setattr(routine, "publish", overtaken)
    bench.run_here(clone, "seed=1", push=True)
    assert said[0].versions == ["leaves@v1.0.0", "leaves@v2.0.0"]
    assert "Erased from the DVC remote 'store'" in said[1]
    assert f"the source, which had rot/{files[0].name}" in said[1]
    assert holders(needles, workspace.root, clone.root, remote) == []

    label(workspace, given)
    bench.run_here(workspace, push=True)
    assert holders(needles, workspace.root, remote) == []
    assert (files[0].exists(), erasing.problems(workspace)) == (True, [])
    fresh = traces.clone(workspace, "fresh")
    traces.check_versions(fresh, map(file_hash, files), field)
    assert labels_of(fresh, "leaves@1", field) == before
    assert launch.move_champion(fresh, "leaves", "v1") == "v1.0.0"
    assert not erasing.in_model(fresh, "leaves", Registry(fresh, "leaves").champion, forgotten.hashes(fresh))
    assert holders(needles, fresh.root) == []


class Killed(BaseException):
    pass


def test_a_sweep_that_is_killed_at_any_write_leaves_the_champion_serving(workspace, leaves, field, tmp_path):
    traces.share(workspace, remote := tmp_path / "store")
    sync.push(workspace)
    files = [in_split(workspace, leaves, split) for split in ("train", "test")]
    needles = [piece for file in files for piece in traces.of(workspace, file)]
    version, draws, write = Registry(workspace, "leaves").champion, random.Random(0), objects.File.write
    before = labels_of(workspace, "leaves", field)
    assert len(erasing.in_model(workspace, "leaves", version, {file_hash(files[0])})) == 2

    def killed_midway(file, data):
        if draws.random() < 0.25:
            storage.write(f"{file.path.rpartition('/')[0]}/.{'x' * 22}.tmp", files[0].read_bytes()[:-50])
            raise Killed
        write(file, data)

    for kills in itertools.count():  # noqa: B007
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(objects.File, "write", killed_midway)
            erase(workspace, *files)
            break
        assert erasing.problems(workspace)
        assert labels_of(workspace, "leaves", field) == before
    assert (kills > 3, erasing.problems(workspace), holders(needles, workspace.root, remote)) == (True, [], [])
    traces.check_versions(traces.clone(workspace, "fresh"), map(file_hash, files), field, export_to=tmp_path / "m.onnx")


def test_a_head_that_arrives_after_its_vectors_were_erased_serves_and_is_refitted(workspace, leaves, field):
    version, file = Registry(workspace, "leaves").champion, in_split(workspace, leaves, "train")
    head = store.bundle(workspace, "leaves", version).files["head.safetensors"]
    whole, before = storage.read(head), labels_of(workspace, "leaves", field)
    erase(workspace, file)
    storage.write(head, whole)
    assert labels_of(workspace, "leaves", field) == before
    assert erasing.in_model(workspace, "leaves", version, {file_hash(file)})
    hooks.after_run(workspace)
    assert not erasing.in_model(workspace, "leaves", version, {file_hash(file)})
    assert labels_of(workspace, "leaves", field) == before


def test_half_a_source_blocks_the_retraining_but_not_the_erasure(workspace, leaves, field, tmp_path):
    source = shutil.copytree(leaves, tmp_path / "source")
    bench.run_here(workspace, source=str(source), name="leaves")
    needles = traces.of(workspace, file := in_split(workspace, leaves, "train"))
    Collected(workspace, "leaves").add(RANDOM, file_hash(file), file.read_bytes())
    shutil.rmtree(source / "mildew")
    assert "was not retrained" in forget(workspace, file)[1]
    assert holders(needles, workspace.root) == []
    assert traces.check_versions(workspace, [file_hash(file)], field) == sum(bench.LEAVES.values()) - 1

    shutil.copytree(leaves / "mildew", source / "mildew")
    bench.run_here(workspace)
    assert traces.check_versions(workspace, [file_hash(file)], field) == 2 * (sum(bench.LEAVES.values()) - 1)
    assert bench.run_here(workspace) == []


@pytest.mark.parametrize("kind", ["zip", pytest.param("s3", marks=pytest.mark.drill)])
def test_a_test_picture_of_an_archive_or_a_bucket(workspace, leaves, bucket, tmp_path, kind):
    source = shutil.make_archive(tmp_path / "leaves", "zip", leaves) if kind == "zip" else f"{bucket}/leaves"
    if kind == "s3":
        bench.upload(leaves, source)
    bench.run_here(workspace, source=source, name="leaves")
    needles = traces.of(workspace, file := in_split(workspace, leaves, "test"))
    before = vendimia.load("leaves@v1", workspace.root).predict(file)
    assert forget(workspace, file_hash(file)[:12])[0].versions == ["leaves@v1.0.0"]
    assert holders(needles, workspace.root) == []
    assert bench.run_here(workspace) == []
    assert vendimia.load("leaves@v1", workspace.root).predict(file) == before


def test_an_unlabelled_picture_of_a_heap_leaves_the_queue(named):
    file = storage.absolute(bench.rows(queue.table(named, "colours", 1))[0]["file"])
    needles = traces.of(named, file)
    [before] = vendimia.load("colours", named.root).predict(file)
    forget(named, file, name="colours")
    assert file not in queue.table(named, "colours", 200)
    assert holders(needles, named.root) == []
    assert vendimia.load("colours@1", named.root).predict(file)[0].label == before.label


def test_it_asks_first_and_names_what_it_cannot_identify(workspace, leaves):
    asked = bench.vendimia(workspace, "forget", "leaves", in_split(workspace, leaves, "train"), ok=False)
    assert "stay usable: leaves@v1.0.0" in asked.stdout
    assert "Erase them for good?" in asked.stderr
    for word, cause in (("leaf-0001.jpg", "several pictures"), ("nowhere.jpg", "neither a file")):
        with pytest.raises(UserError, match=cause):
            forgetting.plan(workspace, "leaves", [word])
    assert not workspace.forgotten.exists()


def test_a_remote_that_is_away_and_data_of_the_users_own(workspace, leaves, tmp_path):
    (mine := workspace.root / "mine").mkdir()
    shutil.copyfile(file := in_split(workspace, leaves, "train"), mine / file_hash(file))
    shutil.copyfile(other := in_split(workspace, leaves, "val"), workspace.root / "single.jpg")
    backup = tmp_path / "backup"
    needles = traces.of(workspace, file)
    for words in (("add", "mine", "single.jpg"), ("remote", "add", "backup", backup), ("push", "-r", "backup")):
        bench.command("dvc", *words, cwd=workspace.root)
    label(workspace, shutil.copyfile(file, tmp_path / "again.jpg"))
    corrections.undo(workspace, "leaves", None)

    backup.rename(tmp_path / "away")
    with pytest.raises(UserError, match="could not be erased from the DVC remote 'backup'"):
        forget(workspace, file, other)
    assert any("not all erased" in each for each in status_of(workspace, "leaves").problems)
    (tmp_path / "away").rename(backup)
    hooks.after_run(workspace)
    assert (erasing.problems(workspace), "DVC data of your own" in erasing.last_erasure(workspace).shared[0]) == ([], 1)
    for place in (workspace.root / ".dvc", backup):
        kept = {storage.read(each) for each in holders(needles + traces.pieces(other.read_bytes()), place)}
        assert kept == {file.read_bytes(), other.read_bytes()}

    backup.rename(tmp_path / "away")  # it is known to be clean, so that is no longer a problem
    hooks.after_run(workspace)
    assert erasing.problems(workspace) == []


def test_a_users_stage_that_reads_our_outputs_and_a_stray_file_in_the_ledger_hide_nothing(workspace, leaves):
    needles = traces.of(workspace, file := in_split(workspace, leaves, "train"))
    outputs = store.recorded_outputs((workspace.root / "dvc.lock").read_text())
    deps = "".join(f"    - path: ../{path}\n      hash: md5\n      md5: {md5}\n" for path, md5 in outputs.items())
    write_text(workspace.root / "study/dvc.lock", f"schema: '2.0'\nstages:\n  plot:\n    cmd: ls\n    deps:\n{deps}")
    write_text(workspace.forgotten / "desktop.ini", "")
    assert (erase(workspace, file).pending, holders(needles, workspace.root)) == ([], [])


def test_a_users_own_model_in_the_registry_and_a_linked_cache_are_not_ours(workspace, leaves, tmp_path):
    file = in_split(workspace, leaves, "train")
    bench.git(workspace, "tag", "-am", "Registering artifact detector version v1.0.0", "detector@v1.0.0")
    storage.write(mine := str(workspace.root / "data/detector/leaf.jpg"), file.read_bytes())
    (cache := workspace.root / ".dvc/cache").symlink_to(cache.rename(tmp_path / "shared"))
    storage.write(theirs := str(cache / objects.object_name("f" * 32)), file.read_bytes())
    assert erase(workspace, file).pending == []
    assert (storage.exists(mine), storage.exists(theirs)) == (True, True)


def test_a_batch_that_is_checked_out_in_part_keeps_its_labels(workspace, tmp_path):
    draw_leaf("rot", 999).save(given := tmp_path / "given.png")
    label(workspace, given)
    [index] = workspace.dataset("leaves").feedback.glob("*/*.json")
    index.unlink()
    recorded = (pointer := index.parent.with_suffix(".dvc")).read_text()
    hooks.remove_from_feedback(workspace, {file_hash(given)})
    assert (pointer.read_text(), list(index.parent.iterdir())) == (recorded, [])


def test_a_draft_is_abandoned_though_a_later_process_has_its_owners_number(tmp_path, monkeypatch):
    """As in a container, where every run has the same."""
    (draft := tmp_path / f".0.{os.getpid()}.partial").touch()
    sweep, listed = sweeping.Sweep(Workspace(tmp_path), set(), {}), lambda: objects.files_below(localfs, str(tmp_path))
    for started, stays in ((draft.stat().st_ctime - 1, True), (draft.stat().st_ctime + 3600, False)):
        monkeypatch.setattr(psutil.Process, "create_time", lambda _, at=started: at)
        sweep.without_drafts("here", listed(), listed)
        assert draft.exists() == stays


def test_another_workspaces_objects_and_what_is_staged(workspace, leaves, bucket, tmp_path):
    other = Workspace.at(tmp_path / "other/ws")
    source = shutil.copytree(leaves, tmp_path / "source")
    draw_set(source, {"rot": 1}, first=100)
    bench.run_here(other, *bench.TINY, source=str(source), name="leaves", only="tiny")
    traces.share(other, remote := tmp_path / "store")
    sync.push(other)
    theirs, file = dict(traces.contents(remote)), in_split(workspace, leaves, "train")
    needles = traces.of(workspace, file)
    traces.share(workspace, remote)
    sync.push(workspace)
    bench.upload(workspace.dataset("leaves").shards, f"{bucket}/staged/inputs")
    batch = f"  batch: {{queue: q, job_definition: j, staging: '{bucket}/staged'}}"
    workspace.params.write_text(f"{workspace.params.read_text()}compute:\n{batch}\n")

    assert erase(workspace, file).pending == []
    assert theirs.items() <= dict(traces.contents(remote)).items()
    assert set(holders(needles, workspace.root, remote, bucket)) <= theirs.keys()


@pytest.mark.parametrize(
    "is_whole", [pytest.param(True, marks=pytest.mark.drill), False], ids=["before its tags", "before its listings"]
)
def test_what_a_clone_uploaded_before_it_died_for_good(workspace, leaves, field, tmp_path, monkeypatch, is_whole):
    traces.share(workspace, remote := tmp_path / "store")
    sync.push(workspace)
    listings, clone = set(remote.rglob("*.dir")), traces.clone(workspace, "clone")
    draw_leaf("rot", 999).save(given := tmp_path / "given.png")
    label(clone, given)
    monkeypatch.setattr(sync, "_push_git", lambda *args: True)
    bench.run_here(clone, push=True)
    files = [in_split(workspace, leaves, "train"), given]
    needles = [piece for file in files for piece in traces.of(clone, file)]
    for listing in () if is_whole else set(remote.rglob("*.dir")) - listings:
        listing.unlink()
    assert holders(traces.pieces(given.read_bytes()), remote)
    erasure = erase(workspace, *files)
    assert (erasure.pending, erasure.shared, holders(needles, workspace.root, remote)) == ([], [], [])


def test_no_stale_copy_of_a_vector_stays_in_a_database(workspace):
    draws = np.random.default_rng(0)
    vectors = {f"{number:064x}": draws.normal(size=32).astype("f4") for number in range(200)}
    (cache := ArrayCache(workspace.cache / "features" / f"{'0' * 20}.sqlite")).add(vectors.items())
    cache.drop(gone := set(sorted(vectors)[:50]))  # as a run does for pictures that have left the source
    forgotten.add(workspace, gone)
    hooks.erase(workspace)
    assert holders([vectors[content].tobytes()[:64] for content in gone], workspace.cache) == []
    assert cache.stored() == vectors.keys() - gone


@pytest.mark.parametrize(("release", "usable"), [("format-1", ["v2", "v1"]), ("format-2", ["v3", "v2"])])
def test_the_workspaces_of_earlier_releases(tmp_path, release, usable):
    with tarfile.open(bench.ROOT / "tests/released" / release / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    workspace = Workspace(tmp_path / "ws")
    registry, paths = Registry(workspace, "leaves"), workspace.dataset("leaves")
    versions = [registry.find(each) for each in usable]

    def originals(version):
        packs = map(zipfile.ZipFile, store.versioned_folder(workspace, "leaves", version, paths.originals).values())
        return {content: pack.read(content) for pack in packs for content in pack.namelist()}

    before, centres = list(map(originals, versions)), store.bundle(workspace, "leaves", versions[1]).centres
    gone = min(content for content in before[0].keys() & before[1].keys() if int(content[:16], 16) in centres.hashes)
    vectors = centres.values[centres.hashes == int(gone[:16], 16)]
    needles = [piece for data in (before[0][gone], *map(np.ndarray.tobytes, vectors)) for piece in traces.pieces(data)]
    assert f"leaves@{versions[1].version}" in forgetting.plan(workspace, "leaves", [gone]).versions
    forgotten.add(workspace, [gone])
    assert hooks.erase(workspace).pending == []
    assert [each for each in holders(needles, workspace.root, tmp_path / "store") if "/.pictures/" not in each] == []
    for version, had in zip(versions, before, strict=True):
        assert originals(version) == {content: data for content, data in had.items() if content != gone}
        assert not erasing.in_model(workspace, "leaves", version, {gone})
        assert launch.move_champion(workspace, "leaves", version.version) == version.version
        assert vendimia.load("leaves", workspace.root).predict(draw_leaf("rot", 999))[0].label
    if "v1" not in usable:
        with pytest.raises((UserError, TransientError), match=r"`forget` of release 0\.2\.0 deleted"):
            launch.move_champion(workspace, "leaves", "v1")


@pytest.mark.drill
def test_dvcs_own_commands_still_serve_an_old_version(workspace, leaves, field, tmp_path):
    traces.share(workspace, remote := tmp_path / "store")
    draw_leaf("rot", 999).save(given := tmp_path / "given.png")
    label(workspace, given)
    bench.run_here(workspace, push=True)
    files = [in_split(workspace, leaves, "train"), given]
    needles = [piece for file in files for piece in traces.of(workspace, file)]
    forget(workspace, *files)
    bench.command("dvc", "gc", "--all-tags", "--cloud", "--force", cwd=workspace.root)

    fresh = traces.clone(workspace, "fresh")
    bench.command("dvc", "fetch", "--all-tags", cwd=fresh.root)
    bench.command("dvc", "artifacts", "get", ".", "leaves", "--rev", "v2.0.0", "-o", tmp_path / "got", cwd=fresh.root)
    assert Classifier(tmp_path / "got").predict(files[0])[0].label == "rot"
    bench.git(fresh, "switch", "--detach", "leaves@v2.0.0")
    bench.command("dvc", "pull", cwd=fresh.root)
    bench.command("dvc", "repro", "--force", "--downstream", "prepare@leaves", cwd=fresh.root)
    assert holders(needles, fresh.root, tmp_path / "got", remote) == []

    # A copy of the remote has lost the mark that keeps DVC from deleting what does not match its name.
    for path in filter(lambda path: path.is_file(), remote.rglob("*")):
        path.chmod(0o644)
    count, other = len(list(remote.rglob("*"))), traces.clone(workspace, "other")
    subprocess.run(["dvc", "fetch", "--all-tags"], cwd=other.root, env=bench.environment(), capture_output=True)
    assert len(list(remote.rglob("*"))) < count
    bench.run_here(other, push=True)
    traces.check_versions(traces.clone(workspace, "last"), map(file_hash, files), field)


@pytest.mark.drill
def test_two_data_sets_then_letting_it_in_again_then_forgetting_it_again(workspace, leaves, field, tmp_path):
    traces.share(workspace, remote := tmp_path / "store")
    source = shutil.copytree(leaves, tmp_path / "source")
    bench.run_here(workspace, source=str(source), name="leaves", push=True)
    draw_leaf("rot", 999).save(file := source / "rot/alone.jpg")  # in a pack of its own, which comes about again
    bench.run_here(workspace, source=str(source), name="second", only="tiny", push=True)
    bench.run_here(workspace, push=True)
    needles = traces.of(workspace, file)
    assert forget(workspace, file)[0].datasets == ["leaves", "second"]
    assert holders(needles, workspace.root, remote) == []

    shutil.rmtree(workspace.forgotten)
    bench.run_here(workspace, push=True)
    fresh = traces.clone(workspace, "fresh")
    assert bench.run_here(fresh, push=True) == []
    assert holders(needles[:1], fresh.root / "data/leaves/originals")
    packs = store.versioned_folder(
        fresh, "leaves", Registry(fresh, "leaves").find("v2"), fresh.dataset("leaves").originals
    )
    assert any(needles[0] in pack.read_bytes() for pack in packs.values())
    forget(workspace, file)
    assert holders(needles, workspace.root, remote) == []
    traces.check_versions(traces.clone(workspace, "last"), [file_hash(file)], field)
