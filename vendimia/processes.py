"""Child processes that cannot outlive their parent, however it ends.

A child's standard input is a pipe from the parent. The kernel closes it when the parent dies, even
by SIGKILL, and the child then ends its whole process group.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path


def start(module: str, *args: str, log: Path, env: Mapping[str, str] | None = None) -> subprocess.Popen[str]:
    """Run a Python module that calls `follow_parent`. Its standard error goes to `log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    if log.exists() and log.stat().st_size > 2**22:
        log.unlink()
    with log.open("a") as errors:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, *args],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env={**os.environ, **(env or {})},
            text=True,
            process_group=0,
        )


def stop(child: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def follow_parent(on_line: Callable[[str], object] = len) -> None:
    """In the child: hand over the parent's lines, and die when the parent does."""
    # Not sys.stdin: a thread blocked on it would hold its lock across a data loader's fork.
    pipe = os.fdopen(os.dup(0))

    def watch() -> None:
        for line in pipe:
            on_line(line)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def free_port(wanted: int = 0) -> int:
    with socket.create_server(("127.0.0.1", wanted)) as probe:
        return int(probe.getsockname()[1])
