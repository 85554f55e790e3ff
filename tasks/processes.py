"""Run stages in worker processes on this machine: one per GPU, or a single one that has all the cores."""

import queue
from collections.abc import Callable
from multiprocessing.connection import Pipe
from typing import Any

from vendimia import processes, progress
from vendimia.errors import TransientError, UserError
from vendimia.layout import Workspace
from vendimia.machine import gpus
from vendimia.parallel import cores


def raise_failure(answer: dict[str, Any]) -> None:
    if "error" in answer:
        raise (UserError if answer["final"] else TransientError)(answer["error"])


class Worker:
    def __init__(self, workspace: Workspace, env: dict[str, str]) -> None:
        self._workspace, self._env = workspace, env
        self._process: processes.Child | None = None

    def start(self) -> processes.Child:
        if self._process is None or self._process.poll() is not None:
            self._connection, theirs = Pipe()
            with theirs:  # closed here, so that the worker's death ends the connection
                command = "vendimia.stages.worker", str(self._workspace.root), str(theirs.fileno())
                log = self._workspace.log("stages")
                self._process = processes.start(*command, log=log, env=self._env, pass_fds=[theirs.fileno()])
        return self._process

    def stop(self) -> None:
        if self._process:
            processes.stop(self._process)

    def run(self, *args: str) -> Any:
        process = self.start()
        self._connection.send(args)
        while True:
            try:
                answer = self._connection.recv()
            except (EOFError, OSError):
                code = process.wait()
                cause = "was killed, perhaps for lack of memory" if code == -9 else f"ended with status {code}"
                raise TransientError(f"Its process {cause} (see .vendimia/logs/stages.log).") from None
            if isinstance(answer, progress.Event):
                progress.emit(answer)
            elif callable(answer):
                self._call(answer)
            else:
                raise_failure(answer)
                return answer["result"]

    def _call(self, function: Callable[[], None]) -> None:
        """What the worker asks for needs Spark, and a cluster's cores go to one session."""
        try:
            function()
        except BaseException:
            self.stop()
            raise
        self._connection.send(None)


class Workers:
    def __init__(self, workspace: Workspace) -> None:
        cards = gpus()
        share = {"OMP_NUM_THREADS": str(max(1, cores() // max(1, len(cards))))}
        # NumPy and SciPy each have their own OpenBLAS, whose idle threads would spin on the other's cores.
        share["OPENBLAS_THREAD_TIMEOUT"] = "12"
        settings = [{**share, "CUDA_VISIBLE_DEVICES": card} for card in cards] or [share]
        self._all = [Worker(workspace, env) for env in settings]
        self._free: queue.LifoQueue[Worker] = queue.LifoQueue()
        self._stopped = False
        for worker in reversed(self._all):
            self._free.put(worker)

    def warm(self) -> None:
        """Let the first worker do its imports while other things start."""
        self._all[0].start()

    def run(self, *args: str) -> Any:
        worker = self._free.get()
        try:
            if not self._stopped:
                return worker.run(*args)
        except TransientError:
            if not self._stopped:
                raise
        finally:
            self._free.put(worker)
        raise UserError("The run was stopped.")

    def stop(self) -> None:
        self._stopped = True
        for worker in self._all:
            worker.stop()
