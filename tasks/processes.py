"""Run stages in worker processes on this machine: one per GPU, or a single one that has all the cores."""

import json
import queue
import subprocess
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
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> subprocess.Popen[str]:
        if self._process is None or self._process.poll() is not None:
            log = self._workspace.log("stages")
            self._process = processes.start("vendimia.stages.worker", str(self._workspace.root), log=log, env=self._env)
        return self._process

    def stop(self) -> None:
        if self._process:
            processes.stop(self._process)

    def run(self, *args: str) -> Any:
        process = self.start()
        assert process.stdout
        print(json.dumps(args), file=process.stdin, flush=True)
        for line in process.stdout:
            answer = json.loads(line)
            if "event" not in answer:
                raise_failure(answer)
                return answer["result"]
            progress.emit(progress.Event(**answer["event"]))
        code = process.wait()
        cause = "was killed, perhaps for lack of memory" if code == -9 else f"ended with status {code}"
        raise TransientError(f"Its process {cause} (see .vendimia/logs/stages.log).")


class Workers:
    def __init__(self, workspace: Workspace) -> None:
        cards = gpus()
        share = {"OMP_NUM_THREADS": str(max(1, cores() // max(1, len(cards))))}
        settings = [{**share, "CUDA_VISIBLE_DEVICES": card} for card in cards] or [share]
        self._all = [Worker(workspace, env) for env in settings]
        self._free: queue.LifoQueue[Worker] = queue.LifoQueue()
        self._stopped = False
        for worker in reversed(self._all):
            self._free.put(worker)

    def warm(self) -> None:
        """Let the first worker import PyTorch while other things start."""
        self._all[0].start()

    def run(self, *args: str) -> Any:
        worker = self._free.get()
        try:
            if self._stopped:
                raise UserError("The run was stopped.")
            return worker.run(*args)
        except TransientError:
            if self._stopped:
                raise UserError("The run was stopped.") from None
            raise
        finally:
            self._free.put(worker)

    def stop(self) -> None:
        self._stopped = True
        for worker in self._all:
            worker.stop()
