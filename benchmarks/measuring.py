"""Time a whole command, and watch the memory of all its processes."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil


def isolate() -> None:
    """The weights are downloaded beforehand, and no contestant may share a cache or a server with another."""
    for key in [key for key in os.environ if key.startswith(("VENDIMIA_", "PREFECT_"))]:
        del os.environ[key]
    os.environ.update(HF_HUB_OFFLINE="1", DO_NOT_TRACK="1", AWS_EC2_METADATA_DISABLED="true")


def program(workspace: Path) -> list[object]:
    return [sys.executable, "-P", "-m", "vendimia", "-C", workspace]


def measure(command: Sequence[object], output: Path) -> dict[str, float]:
    """Standard output goes to `output`, and standard error to a log beside it."""
    output.parent.mkdir(parents=True, exist_ok=True)
    log, started, peak = output.with_suffix(".log"), time.monotonic(), 0
    with output.open("w") as results, log.open("w") as errors:
        process = psutil.Popen(list(map(str, command)), stdout=results, stderr=errors)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(0.25)
    if process.returncode:
        raise RuntimeError(f"A command ended with status {process.returncode}: see {log}.")
    return {"seconds": round(time.monotonic() - started, 2), "peak_megabytes": round(peak / 1e6)}


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
