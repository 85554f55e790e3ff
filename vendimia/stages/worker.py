"""A process that runs stages one after another, so that PyTorch is imported once per run.

It reads a stage's arguments from each line of standard input, and answers in lines of JSON.
"""

import contextlib
import importlib
import json
import os
import queue
import sys
import traceback
from typing import Any

from vendimia import processes, progress
from vendimia.errors import UserError, describe, is_disk_full
from vendimia.layout import Workspace
from vendimia.stages import run_stage


def failure(error: Exception) -> dict[str, Any]:
    """An error, for the process that asked for the stage. A final one is not worth another try."""
    if not isinstance(error, UserError):
        with contextlib.suppress(OSError):  # the log may be on the disk that is full
            traceback.print_exception(error)
    return {"error": describe(error), "final": isinstance(error, UserError) or is_disk_full(error)}


def main(root: str) -> None:
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    processes.follow_parent(requests.put)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print goes to the log

    def answer(message: dict[str, Any]) -> None:
        answers.write(json.dumps(message) + "\n")

    importlib.import_module("vendimia.stages.training")
    with progress.listening(lambda event: answer({"event": vars(event)})):
        while True:
            try:
                answer({"result": run_stage(Workspace.at(root), *json.loads(requests.get()))})
            except Exception as error:
                answer(failure(error))


if __name__ == "__main__":
    main(sys.argv[1])
