"""Time every command and the Python API on one data set of mosaics, with `quick`."""

import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from common import read_labels
from measuring import measure, program
from mosaics import Mosaics

_PYTHON = {
    "`vendimia.load`, and one prediction": "vendimia.load('set', ws).predict(one)",
    "`vendimia.evaluate`": "vendimia.evaluate('set', heap, ws)",
    "`vendimia.run`, nothing changed": "vendimia.run(workspace=ws)",
}


def until_it_answers(workspace: Path, command: str, path: str) -> dict[str, float]:
    started, words = time.monotonic(), [*map(str, program(workspace)), command, "set", "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(word for line in server.stdout for word in line.split() if word.startswith("http://"))
            urllib.request.urlopen(address + path).read()
            return {"seconds": round(time.monotonic() - started, 2)}
        finally:
            server.send_signal(signal.SIGINT)


def time_all(table: Path, count: int, classes: int | None, folder: Path) -> dict[str, dict[str, float]]:
    """The heap for `predict`, `sort` and `evaluate` has a tenth as many new pictures, and at least 100."""
    mosaics, workspace, figures = Mosaics(read_labels(table), classes), folder / "ws", {}
    source = mosaics.write(folder / "pictures", range(count))
    heap = mosaics.write(folder / "heap", range(2 * count, 2 * count + max(100, count // 10)))
    one, filed = next(heap.glob("*/*")), folder / "sorted"

    def timed(title: str, *args: object) -> None:
        figures[title] = measure([*program(workspace), *args], folder / f"{len(figures)}.out")
        print(title, figures[title], file=sys.stderr, flush=True)

    timed("`run --dry-run`", "run", source, "--dry-run")
    timed("`run`, cold", "run", source, "--name", "set", "--preset", "quick")
    figures["`run`, cold"]["report_bytes"] = (workspace / "reports/set/index.html").stat().st_size
    timed("`run`, nothing changed", "run")
    mosaics.write(source, range(count, count + count // 100))
    timed("`run`, 1% new", "run")
    timed("`sync`", "sync")
    timed("`status`", "status")
    timed("`doctor`", "doctor")
    timed("`models`", "models", "set")
    timed("`manifest`", "manifest", "set")
    timed("`diff`", "diff", "set", "1", "2")
    timed("`promote`", "promote", "set", "2")
    timed("`rollback`", "rollback", "set")
    timed("`export`", "export", "set", folder / "set.onnx")
    timed("`predict`, one picture", "predict", "set", one)
    timed("`predict`, the heap", "predict", "set", heap)
    timed("`evaluate`", "evaluate", "set", heap)
    timed("`sort`", "sort", "set", heap, filed)
    timed("`sort`, nothing new", "sort", "set", heap, filed)
    (right := filed / one.parent.name).mkdir(exist_ok=True)
    shutil.move(next(file for file in filed.glob("[!.]*/*") if file.parent != right), right)
    timed("`feedback`", "feedback", "set", filed)
    timed("`queue`", "queue", "set")
    figures["`review`, to its first screen"] = until_it_answers(workspace, "review", "api/screen?count=20")
    figures["`serve`, until it is ready"] = until_it_answers(workspace, "serve", "v2/health/ready")
    for title, code in _PYTHON.items():
        if "run" in title:
            measure([*program(workspace), "run"], folder / "feedback.out")
        script = f"import sys, vendimia; ws, heap, one = sys.argv[1:]; {code}"
        figures[title] = measure([sys.executable, "-P", "-c", script, workspace, heap, one], folder / "python.out")
    timed("`forget`, with its run", "forget", "set", next(source.glob("*/*")), "--yes")
    return figures
