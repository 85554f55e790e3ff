"""`forget` is killed at random moments, while a second clone trains on the picture and is killed too."""

import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter

import pytest

from tests import bench, traces
from tests.bench import TINY, sets
from vendimia.data import forgotten
from vendimia.data.records import TRAIN, SourceFile
from vendimia.data.synthetic import draw_set
from vendimia.files import file_hash
from vendimia.flows import launch
from vendimia.layout import Workspace
from vendimia.tables import read_rows
from vendimia.watching.status import status_of
from vendimia.workspace.registry import Registry

ROUNDS, KILLS, FIRST = {"folder": 2, "s3": 1}, 5, 20


def run_for(process, seconds):
    """Returns whether it had to be killed."""
    try:
        said = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        return True
    print(process.args[2:4], process.returncode, said.splitlines()[-1:] if process.returncode else "")
    return False


@pytest.mark.parametrize("kind", ROUNDS)
def test_nothing_of_the_picture_remains_and_all_of_the_others_do(tmp_path, bucket, kind):
    draws, count = random.Random(kind), Counter()
    draw_set(tmp_path / "drawn", dict.fromkeys(bench.LEAVES, 40))
    pool = {each.name: sorted(each.iterdir()) for each in sorted((tmp_path / "drawn").iterdir())}

    def grow(folder, number):
        for label, files in pool.items():
            (folder / label).mkdir(parents=True, exist_ok=True)
            for _ in range(number):
                shutil.copy(files.pop(), folder / label)

    grow(source := tmp_path / "source", FIRST)
    grow(field := tmp_path / "field", 4)
    ours, remote = Workspace(tmp_path / "ws"), f"{bucket}/dvc" if kind == "s3" else tmp_path / "store"
    bench.vendimia(ours, "run", source, "--name", "leaves", "--only", "tiny", *sets(*TINY))
    traces.share(ours, remote)
    bench.vendimia(ours, "run")
    started = time.monotonic()
    bench.vendimia(theirs := traces.clone(ours, "clone"), "run", "--set", "tiny.regularisation=0.06")
    seconds, needles = time.monotonic() - started, []

    for _ in range(ROUNDS[kind]):
        bench.vendimia(ours, "run")
        rows = read_rows(ours.dataset("leaves").manifest, SourceFile)
        file = source / draws.choice([row.file for row in rows if row.split == TRAIN and row.status == "ok"])
        needles += traces.of(ours, file)
        assert all(traces.holders(needles, place) for place in (ours.root, theirs.root, remote))

        # The clone has read the picture, and is then slow: it wakes at a random moment of the forgetting.
        grow(source, 1)
        racer = bench.start(theirs, "run")
        assert any("files are used" in line for line in racer.stdout)
        os.killpg(racer.pid, signal.SIGSTOP)
        wakes = draws.randrange(KILLS + 1)
        for attempt in range(KILLS + 1):
            if attempt == wakes:
                os.killpg(racer.pid, signal.SIGCONT)
            forgetting = bench.start(ours, "forget", "leaves", file, "--yes")
            if attempt == wakes and draws.random() < 0.5:
                count["kills of the clone"] += run_for(racer, draws.uniform(0, 0.6) * seconds)
            if attempt < KILLS:
                bench.wait_for(lambda: (ours.forgotten / file_hash(file)).exists() or forgetting.poll(), pause=0.01)  # noqa: B023
                count["kills of forget"] += run_for(forgetting, draws.uniform(0, 0.2 * (attempt + 1)) ** 2 * seconds)
            else:
                run_for(forgetting, 600)
            assert bench.vendimia(ours, "predict", "leaves", field).stdout.count("\n") == 1 + 4 * len(pool)
        if racer.returncode is None:
            run_for(racer, 600)

        for workspace in (theirs, ours):
            bench.vendimia(workspace, "run")
            # On so few pictures the gate may hold a model back, which is no fault of the forgetting.
            assert [each for each in status_of(workspace, "leaves").problems if "held back" not in each] == []
        assert traces.holders(needles, ours.root, theirs.root, remote) == []

    fresh, gone = traces.clone(ours, "fresh"), forgotten.hashes(ours)
    count["originals read"] = traces.check_versions(fresh, gone, field, export_to=tmp_path / "model.onnx")
    for version in (versions := Registry(fresh, "leaves").versions):
        assert launch.move_champion(fresh, "leaves", version.version) == version.version
    assert launch.move_champion(fresh, "leaves", None) == versions[-2].version
    assert traces.holders(needles, ours.root, theirs.root, fresh.root, remote) == []
    count["files searched"] = sum(1 for _ in traces.contents(ours.root, theirs.root, fresh.root, remote))
    print(f"{kind}: {len(gone)} pictures, {len(needles)} pieces, {len(versions)} versions, {dict(count)}")
