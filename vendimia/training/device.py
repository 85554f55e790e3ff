"""What differs between training on a GPU and on the CPU."""

import ctypes
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from vendimia import machine, progress
from vendimia.images.preprocess import Pixels
from vendimia.models import networks
from vendimia.models.engine import WEIGHTS, Engine
from vendimia.parallel import chunks, cores, ordered_map

Item = TypeVar("Item")


def choose() -> torch.device:
    torch.set_num_threads(cores())
    if machine.has_gpu():
        torch.backends.cudnn.benchmark = True
        return torch.device("cuda")
    _explain_idle_gpu()
    return torch.device("cpu")


@cache
def _explain_idle_gpu() -> None:
    """Once in each process."""
    if problem := machine.gpu_problem():
        progress.say(f"Training uses the CPU. {problem}")


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel and faults it in again, a quarter of a CPU step's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def precision(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def mixed_precision(device: torch.device) -> AbstractContextManager[None]:
    dtype = precision(device)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def loader_workers(device: torch.device) -> int:
    """On the CPU the arithmetic needs every core, and loading is a small part."""
    return min(cores() - 1, 16) if device.type == "cuda" else 0


def engine_class() -> type[Engine]:
    return TorchEngine if choose().type == "cuda" else Engine


class TorchEngine(Engine):
    """The trunk on a GPU, in float32. Its results are close to the CPU predictor's, but not equal.

    An int8 trunk gets the predictor's rounded weights, while its activations stay unrounded.
    """

    BATCH = 32

    @cached_property
    def _trunk(self) -> nn.Module:
        return networks.trunk_and_tail(self.spec, networks.restore(self.spec, self.read(WEIGHTS)))[0].to(choose())

    def activations(self, load: Callable[[Item], Pixels], items: Iterable[Item]) -> Iterator[NDArray]:
        device = choose()
        for chunk in chunks(ordered_map(load, items), self.BATCH):
            # Always a full batch: kernels are chosen by shape, and round differently.
            batch = np.stack(chunk + chunk[-1:] * (self.BATCH - len(chunk)))
            with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                results = self._trunk(torch.from_numpy(batch).to(device)).cpu().numpy()
            yield from results[: len(chunk)]
