"""SigLIP 2's features on a standalone Spark cluster on loopback: with one one-core worker, and with two."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pyspark
from common import read_labels, write_labels
from measuring import measure, program

from vendimia.processes import free_port

PICTURES = 2000


@contextlib.contextmanager
def standalone(folder: Path, workers: int) -> Iterator[str]:
    """Yields the master's address."""
    launcher, port, log = Path(pyspark.__file__).parent / "bin/spark-class", free_port(), folder / "cluster.log"
    (folder / "master.conf").write_text("spark.master.rest.enabled false\n")
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    with contextlib.ExitStack() as stack, log.open("w") as output:

        def start(kind: str, *words: object, until: str, times: int) -> None:
            command = [launcher, f"org.apache.spark.deploy.{kind}", *words, "--host", "127.0.0.1"]
            command += ["--webui-port", free_port()]
            daemon = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
            stack.callback(daemon.terminate)
            while log.read_text().count(until) < times and daemon.poll() is None:
                time.sleep(0.2)

        start("master.Master", "--port", port, "--properties-file", folder / "master.conf", until="ALIVE", times=1)
        for number in range(1, workers + 1):
            options = "--cores", 1, "--work-dir", folder / f"work{number}"
            start("worker.Worker", f"spark://127.0.0.1:{port}", *options, until="Successfully registered", times=number)
        yield f"spark://127.0.0.1:{port}"


def features(table: Path, folder: Path) -> dict[str, dict[str, float]]:
    """The whole train stage, with the start of Spark and the head."""
    source, workspace = write_labels(folder / "set.csv", read_labels(table)[::2][:PICTURES]), folder / "ws"
    options = "--only", "siglip2", "--set", "siglip2.screen=null", "--set", "split.near_copies=false"
    measure([*program(workspace), "run", source, *options], folder / "run.out")
    figures, settings = {}, (workspace / "params.yaml").read_text()
    for workers in (1, 2):
        shutil.rmtree(workspace / ".vendimia/cache/features")
        with standalone(folder, workers) as master:
            (workspace / "params.yaml").write_text(f"{settings}\ncompute: {{spark_master: '{master}'}}\n")
            stage = [*program(workspace), "stage", "train", "set", "siglip2"]
            figures[f"{workers} workers"] = measure(stage, folder / f"{workers}.out")
            passes = re.findall(r"features: [\d,]+ in (\d+)s", (folder / f"{workers}.log").read_text())
            figures[f"{workers} workers, the features alone"] = {"seconds": sum(map(int, passes))}
    return figures
