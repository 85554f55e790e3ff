"""Ways to run Vendimia in tests: as the installed command, or stage by stage in this process."""

import contextlib
import csv
import io
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from vendimia import storage
from vendimia.config.params import Changes
from vendimia.data import spark
from vendimia.flows import driver
from vendimia.flows.notifications import Notifier
from vendimia.flows.pipeline import pipeline
from vendimia.parallel import ordered_map
from vendimia.stages import run_stage
from vendimia.tasks import steps
from vendimia.tasks.processes import Workers
from vendimia.workspace import dvc, store

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parent.parent
LEAVES = {"healthy": 14, "mildew": 30, "rot": 30}
# Candidates that need no download and a second or two: random frozen features, and a small network.
TINY = ("candidates.tiny={architecture: logo-cnn, pretrained: false, size: 32}",)
LEARNER = (
    "candidates.learner={architecture: grape-cnn, recipe: scratch, size: 32, epochs: 4, batch_size: 8, "
    "learning_rate: 0.002}",
)
HOPELESS = (
    "candidates.hopeless={architecture: logo-cnn, recipe: scratch, size: 16, epochs: 1, learning_rate: 1.0e-9}",
)
NEVER_UNSURE = ("unsure={min_confidence: 0, max_error: 1, min_support: 0, outliers: 0}",)


def sets(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


def environment(**extra):
    return {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **extra}


def command(*args, cwd=None, ok=True, **env):
    done = subprocess.run(
        list(map(str, args)), cwd=cwd, env=environment(**env), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done


def vendimia(workspace, *args, **options):
    return command("vendimia", "-C", workspace.root, *args, **options)


def start(workspace, *args, **env):
    words = ["vendimia", "-C", str(workspace.root), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(words, env=environment(**env), start_new_session=True, **pipes)


@contextlib.contextmanager
def serving(workspace, *args, port=0, **env):
    """A command that prints its address, and runs until it is stopped."""
    server = start(workspace, *args, "--port", port, **env)
    try:
        said = ""
        while not (address := re.search(r"at (http://\S+/) ", said)):
            said += (line := server.stdout.readline())
            assert line, said
        server.url = address[1]
        yield server
    finally:
        server.terminate()
        server.said = server.communicate(timeout=60)[0]


def git(workspace, *args):
    return command("git", "-c", "user.name=t", "-c", "user.email=t@localhost", *args, cwd=workspace.root).stdout.strip()


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def versions(workspace, name="leaves"):
    return json.loads(vendimia(workspace, "models", name, "--json").stdout)


def stages_of(workspace, name="leaves"):
    return [(version["version"], version["stage"]) for version in versions(workspace, name)]


def wait_for(condition, seconds=240, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result


class _Stop(BaseException):
    pass


def run_here(workspace, *assignments, until=None, push=False, **changes):
    """The driver and the pipeline in this process, without Prefect or a report. Returns the stages that ran."""
    ran, record = [], dvc.record

    def step(title, function, *args, **options):
        """Leaves out the push, which tests do when they choose."""
        kind = title.partition("@")[0]
        result = None if kind.startswith("push") and not push else function(*args, **options)
        if kind == until:
            raise _Stop
        return result

    def work(workers, stage, *args):
        return None if stage == "report" else run_stage(workspace, stage, *args)

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(_Stop):
        patch.setattr(steps, "call", step)
        patch.setattr(Workers, "run", work)
        patch.setattr(dvc, "record", lambda workspace, stage: (record(workspace, stage), ran.append(stage)))
        patch.setattr(spark, "stop", lambda: None)  # the tests share one session
        patch.setattr(Notifier, "send", lambda *args: True)
        changes, notifier = Changes(assignments=assignments, **changes), Notifier(workspace)
        driver.run(workspace, changes, pipeline=pipeline, notifier=notifier)
    return ran


def upload(folder, prefix):
    names = [entry.name for entry in storage.walk(str(folder))]
    list(ordered_map(lambda name: storage.write(f"{prefix}/{name}", (folder / name).read_bytes()), names, 4))


def weights(workspace, name="leaves"):
    """The hashes of the champion's weights."""
    return store.open_model(workspace, name).bundle.card.sha256
