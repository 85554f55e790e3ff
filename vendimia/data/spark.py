"""One Spark session per process, started only when something needs it."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from vendimia import machine, progress, storage
from vendimia.config.schema import Compute
from vendimia.errors import TransientError, UserError
from vendimia.files import digest
from vendimia.layout import Workspace
from vendimia.parallel import cores, ordered_map

JAVA_ADVICE = "install it with `sudo apt-get install default-jre-headless` or `brew install openjdk@17`"
# New pictures. On one machine, Spark's processes win back their start from threads only on thousands.
LOCAL_FROM, CLUSTER_FROM = 5000, 200
Shipped = tuple[tuple[str, str], ...]  # the name and location of each file

_starting = threading.Lock()
_sessions: list[Any] = []


def java_version() -> int:
    """The major version of the Java that Spark would use, or 0."""
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(f"{home}/bin/java" if home else "java")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr if java else ""
    match = re.search(r'version "(?:1\.)?(\d+)', banner)
    return int(match[1]) if match else 0


def check_java() -> None:
    if (version := java_version()) < 17:
        found = f"Java {version}" if version else "none"
        raise UserError(f"Spark needs Java 17 or newer and found {found}: {JAVA_ADVICE}, and check JAVA_HOME.")


def is_local(compute: Compute) -> bool:
    return not compute.spark_master or compute.spark_master.startswith("local")


@dataclass(frozen=True)
class Site:
    """Where a workspace's work on Spark runs. `near` is the location of the data that is being worked on."""

    compute: Compute
    workspace: Workspace
    near: str

    def repays(self, pictures: int, total: int) -> bool:
        """Whether to start Spark for so many pictures out of the total. Threads do the same work on fewer."""
        return pictures >= (min(CLUSTER_FROM, total / 10) if self.compute.spark_master else LOCAL_FROM)

    def session(self) -> Any:
        return session(self.compute, self.workspace.state)

    @property
    def staging(self) -> str | None:
        """Where in an object store the driver and the executors exchange files, or None if they share a disk.

        Unless set, it is a hidden prefix in the data's bucket.
        """
        bucket = "/".join(self.near.split("/")[:3]) if storage.is_url(self.near) else None
        prefix = self.compute.spark_staging or (bucket and f"{bucket}/{storage.STAGING}")
        if not prefix or is_local(self.compute):
            return None
        return storage.join(prefix, digest(socket.gethostname(), str(self.workspace.root)))

    def ship(self, files: Mapping[str, str], folder: str) -> Shipped:
        """Put files where executors can read them. The folder's name must stand for their content."""
        if not (staging := self.staging):
            return tuple(files.items())
        staged = {name: storage.join(staging, f"{folder}/{name}") for name in files}
        for name, location in staged.items():
            storage.copy_once(files[name], location)
        return tuple(staged.items())


def running() -> Any:
    """The session if there is one, and otherwise None."""
    return next(iter(_sessions), None)


def session(compute: Compute, state: Path) -> Any:
    with _starting:
        if not _sessions:
            check_java()
            _sessions.append(_start(compute, state))
        return _sessions[0]


def stop() -> None:
    """Stop the session and its JVM, to free their memory and cores."""
    with _starting:
        if _sessions:
            from pyspark import SparkContext

            gateway = SparkContext._gateway
            with contextlib.suppress(Exception):  # a dead Java is already stopped
                _sessions.pop().stop()
            gateway.shutdown()
            gateway.proc.stdin.close()  # Spark's gateway exits when this pipe closes
            gateway.proc.wait()
            SparkContext._gateway = SparkContext._jvm = None


def _start(compute: Compute, state: Path) -> Any:
    from pyspark import SparkConf, SparkContext
    from pyspark.java_gateway import launch_gateway
    from pyspark.sql import SparkSession

    folder = state / "spark"
    (state / "logs").mkdir(parents=True, exist_ok=True)
    for left in folder.glob("[0-9]*"):  # by runs that were killed
        if not psutil.pid_exists(int(left.name)):
            shutil.rmtree(left, ignore_errors=True)
    folder /= str(os.getpid())
    folder.mkdir(parents=True, exist_ok=True)
    options: dict[str, Any] = {
        "spark.master": compute.spark_master or f"local[{cores()}]",
        "spark.app.name": "vendimia",
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
        "spark.sql.shuffle.partitions": cores(),
        "spark.executorEnv.OPENCV_FOR_THREADS_NUM": 1,  # each task has one core
    }
    host = (compute.spark_master or "").removeprefix("spark://").rpartition(":")[0]
    if is_local(compute) or host in ("127.0.0.1", "localhost"):
        os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        options |= {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
    if is_local(compute):
        # The work is in Python. Java only hands out tasks, so it should start fast and stay small.
        options["spark.driver.extraJavaOptions"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xms64m"
        options["spark.local.dir"] = folder if "," not in str(folder) else os.environ.get("TMPDIR", "/tmp")
    conf = SparkConf(loadDefaults=False)
    for key, value in (options | compute.spark_conf).items():
        conf.set(key, str(value).lower() if isinstance(value, bool) else str(value))
    with (state / "logs/spark.log").open("w") as log, _spark_errors():
        gateway = launch_gateway(conf, popen_kwargs={"stdout": log, "stderr": log, "cwd": folder})
        return SparkSession(SparkContext(conf=conf, gateway=gateway))


@contextlib.contextmanager
def _spark_errors() -> Iterator[None]:
    """Spark's errors are pages of Java; keep the line that names the cause."""
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (Py4JError, PySparkException) as error:
        lines = re.findall(r"^[\w.]*?(\w+(?:Error|Exception)): (.+)$", str(error), re.MULTILINE)
        kind, cause = lines[-1] if lines else ("", " ".join(str(error).splitlines()[:2]))
        if kind == "UserError":
            raise UserError(cause) from None
        raise TransientError(f"Spark failed: {cause[:400]} (see .vendimia/logs/spark.log).") from None


def slots(spark: Any) -> int:
    """How many tasks run at once, of the executors that have joined so far."""
    return int(spark.sparkContext.defaultParallelism)


def executor_has_gpu() -> bool:
    """In a task: whether it can use a GPU. If Spark allots cards, the task's own becomes PyTorch's current one.

    Spark reuses a Python worker for tasks with other cards, and CUDA reads CUDA_VISIBLE_DEVICES only once. So the
    worker keeps all of its cards visible.
    """
    from pyspark import TaskContext

    cards = (task := TaskContext.get()) and task.resources().get("gpu")
    if cards:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as nvidia-smi numbers them for Spark
    if not machine.has_gpu():
        return False
    if cards:
        import torch

        torch.cuda.set_device(_number_of_card(cards.addresses[0]))
    return True


def _number_of_card(address: str) -> int:
    """PyTorch's number for a card that Spark names by its UUID, as CUDA_VISIBLE_DEVICES does, or by its place."""
    if address in (visible := machine.gpus()):
        return visible.index(address)
    if not address.isdecimal():
        raise UserError(f"Spark allots the card {address}: list it in the executors' CUDA_VISIBLE_DEVICES.")
    return int(address)


def run_tasks(spark: Any, function: Callable[[Any], Any], items: Sequence[Any], text: str = "") -> list[Any]:
    """Apply a function to each item in the executors or, without a session, on threads. Items are paths, not pixels."""
    if spark is None:
        return list(progress.track(ordered_map(function, items), text, len(items) if text else 0))
    context = spark.sparkContext
    done = context.accumulator(0)

    def show(count: int) -> None:
        if text:
            progress.emit(progress.Event(text, count, len(items)))

    def counted(item: Any) -> Any:
        result = function(item)
        done.add(1)
        return result

    with ThreadPoolExecutor(1) as pool, _spark_errors():
        job = pool.submit(context.parallelize(items, len(items)).map(counted).collect)
        try:
            while wait([job], timeout=0.3).not_done:
                show(min(done.value, len(items) - 1))
        finally:
            if not job.done():
                context.cancelAllJobs()
        results = list(job.result())
    show(len(items))
    return results
