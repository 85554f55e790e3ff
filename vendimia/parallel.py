"""Threads for work that releases the interpreter lock: decoding, hashing, ONNX Runtime."""

import functools
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path


def cores() -> int:
    """The cores that this process may use. OMP_NUM_THREADS caps the count, as it does for torch."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    available = min(available, cpu_limit() or available)
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(available, int(wanted))) if wanted.isdigit() else available


@functools.cache
def cpu_limit(root: Path = Path("/")) -> int | None:
    """The cores' worth of time that a container or a service grants this process, rounded up; None without a limit.

    It is the lowest quota of the process's control group and those above it, in either version of cgroups. A container
    may have its own group mounted as the top one, so that the folders below are missing. joblib reads only the top one.
    """
    mount, limits = root / "sys/fs/cgroup", []
    listing = root / "proc/self/cgroup"
    for line in os.fsdecode(listing.read_bytes()).splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        top, names = (mount / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else (mount, ["cpu.max"])
        for group in (own := Path(path.lstrip("/")), *own.parents):
            with suppress(OSError, ValueError):  # no such group, or the quota is "max"
                quota, period = map(int, " ".join((top / group / name).read_text() for name in names).split())
                limits += [math.ceil(quota / period)] if quota > 0 else []
    return min(limits, default=None)


class Quota:
    """A weighted semaphore. Threads are served in turn, so small requests cannot starve a large one."""

    def __init__(self, total: int) -> None:
        self._free, self._turn, self._released = total, threading.Lock(), threading.Condition()

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        with self._turn, self._released:
            self._released.wait_for(lambda: self._free >= amount)
            self._free -= amount
        try:
            yield
        finally:
            with self._released:
                self._free += amount
                self._released.notify()


def chunks[Item](items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def ordered_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Like `map`, on threads, with only a few items in memory at a time."""
    threads = threads or cores()
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
