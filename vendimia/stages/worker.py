"""A process that runs stages one after another, so that its libraries are imported once per run."""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from vendimia import processes, progress
from vendimia.errors import UserError, describe, is_disk_full
from vendimia.features import augment
from vendimia.layout import Workspace
from vendimia.stages import run_stage

# Imported while the worker has nothing to do, mostly during the data stages.
PRELOADED = (
    *("vendimia.stages.training", "onnxruntime", "scipy.optimize", "pandas", "sklearn.metrics"),
    *("vendimia.stages.reporting", "matplotlib.backends.backend_svg"),
)


def failure(error: Exception) -> dict[str, Any]:
    """Log an error, and describe it for the process that asked for the stage. A `final` one is not retried."""
    if not isinstance(error, UserError):
        with contextlib.suppress(OSError):  # the log may be on the disk that is full
            traceback.print_exception(error)
    return {"error": describe(error), "final": isinstance(error, UserError) or is_disk_full(error)}


def main(root: str, parent: Connection) -> None:
    """Answer each stage's arguments with progress events, and then a result or a failure."""
    watchdog = processes.die_with_parent()
    processes.collect_seldom()
    waiting: list[Callable[[], object]] = [augment.library]
    waiting += (partial(importlib.import_module, name) for name in reversed(PRELOADED))

    def in_driver(function: Callable[[], None]) -> None:
        parent.send(function)
        parent.recv()

    with progress.listening(parent.send), contextlib.suppress(EOFError, ConnectionError):
        while True:
            while waiting and not parent.poll():
                waiting.pop()()
            args = parent.recv()
            try:
                parent.send({"result": run_stage(Workspace.at(root), *args, in_driver=in_driver)})
            except Exception as error:
                parent.send(failure(error))
    watchdog.join()  # the parent is gone, and a plain exit would leave this process's children running


if __name__ == "__main__":
    main(sys.argv[1], Connection(int(sys.argv[2])))
