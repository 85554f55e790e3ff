import os
import signal
import sys
import threading
import time

import psutil
import pytest

from tests.bench import command, wait_for
from tests.servers import process
from vendimia.errors import TransientError, UserError
from vendimia.parallel import ordered_map
from vendimia.tasks import processes, steps


@pytest.mark.parametrize("cards", [[], ["0", "1"]])
def test_one_job_at_a_time_on_each_gpu_or_on_the_cpu(trained, monkeypatch, cards):
    running, seen, lock = [], set(), threading.Lock()

    def run(worker, *args):
        card = worker._env.get("CUDA_VISIBLE_DEVICES")
        with lock:
            assert card not in running
            running.append(card)
            seen.add(len(running))
        time.sleep(0.05)
        running.remove(card)

    monkeypatch.setattr(processes, "gpus", lambda: cards)
    monkeypatch.setattr(processes.Worker, "run", run)
    list(ordered_map(processes.Workers(trained).run, "abcdef", threads=6))
    assert max(seen) == max(1, len(cards))


def test_a_worker_dies_with_its_parent(tmp_path):
    code = (
        "import sys; from vendimia.layout import Workspace; from vendimia.tasks.processes import Worker;"
        "worker = Worker(Workspace.at(sys.argv[1]), {}); worker.start().wait()"
    )
    with process(sys.executable, "-c", code, tmp_path) as parent:
        [worker] = wait_for(psutil.Process(parent.pid).children)
        os.kill(parent.pid, signal.SIGKILL)
        wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, seconds=30)
    assert parent.returncode == -signal.SIGKILL


def test_a_killed_worker_is_a_transient_error_and_the_next_try_gets_a_new_one(workspace):
    worker = processes.Worker(workspace, {})
    try:
        threading.Timer(0.2, worker.start().kill).start()  # it is still importing PyTorch
        with pytest.raises(TransientError, match="was killed, perhaps for lack of memory"):
            worker.run("check", "leaves")
        with pytest.raises(UserError, match="There is no data set 'typo'"):
            worker.run("check", "typo")
        worker.run("check", "leaves")
    finally:
        worker.stop()


@pytest.mark.parametrize(
    ("error", "tries"),
    [(TransientError("blip"), 3), (UserError("typo"), 1), (OSError(28, "No space left on device"), 1)],
)
def test_transient_failures_are_retried_and_a_users_mistake_is_not(prefect_api, monkeypatch, error, tries):
    from prefect import flow
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from vendimia.flows.server import _drain

    calls = []
    monkeypatch.setattr(steps, "RETRY_DELAYS", [0, 0])

    def failing():
        calls.append(1)
        raise error

    with temporary_settings({PREFECT_API_URL: prefect_api}):
        with pytest.raises(type(error)):
            flow(lambda: steps.call("failing", failing), name="retrying")()
        _drain()
    assert len(calls) == tries


def test_help_imports_nothing_heavy():
    imports = command("vendimia", "--help", PYTHONPROFILEIMPORTTIME="1").stderr
    assert not {"numpy", "pydantic", "prefect", "dvc"} & {
        line.rpartition("|")[2].strip() for line in imports.splitlines()
    }


def test_doctor_says_how_to_mend_what_is_missing(workspace, tmp_path):
    assert "ok    Source of leaves: 74 pictures" in command("vendimia", "-C", workspace.root, "doctor").stdout
    command("dvc", "remote", "add", "-d", "store", "s3://bucket/dvc", cwd=workspace.root)
    said = command(
        "vendimia", "-C", workspace.root, "doctor", ok=False, JAVA_HOME=str(tmp_path), AWS_MAX_ATTEMPTS="1"
    ).stdout
    assert "FAIL  Java: Spark needs Java 17 or newer and found none: install it" in said
    assert "FAIL  DVC remote: Could not reach the DVC remote 'store' at s3://bucket/dvc" in said
