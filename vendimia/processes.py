"""Child processes that cannot outlive their parent, however it ends.

A child's standard input is a pipe from the parent. The kernel closes it when the parent dies, even
by SIGKILL, and the child then ends its whole process group.
"""

import atexit
import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

Child = subprocess.Popen[bytes]


def start(module: str, *args: str, log: Path, env: Mapping[str, str], pass_fds: Sequence[int] = ()) -> Child:
    """Run a Python module that calls `die_with_parent`. What it prints goes to `log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    if log.exists() and log.stat().st_size > 2**22:
        log.unlink()
    with log.open("a") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, *args],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, **env},
            pass_fds=pass_fds,
            process_group=0,
        )


def stop(child: Child) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def die_with_parent() -> threading.Thread:
    """In the child: start a thread that kills the process group once the parent is gone."""

    def watch() -> None:
        os.read(0, 1)  # not sys.stdin, whose lock this thread would hold across a data loader's fork
        os.killpg(0, signal.SIGKILL)

    watchdog = threading.Thread(target=watch, daemon=True)
    watchdog.start()
    return watchdog


def collect_seldom() -> None:
    """For the processes of a run, whose many modules and rows the garbage collector would look through in vain."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def free_port(wanted: int = 0) -> int:
    with socket.create_server(("127.0.0.1", wanted)) as probe:
        return int(probe.getsockname()[1])
