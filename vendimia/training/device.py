"""What differs between training on a GPU and on the CPU."""

import ctypes
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping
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
from vendimia.models.spec import BackboneSpec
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


def runs_backbones() -> bool:
    """Whether there is a GPU to take frozen backbones from ONNX Runtime."""
    return choose().type == "cuda"


class TorchEngine(Engine):
    """The backbone on a GPU, in float32. Its results are close to the CPU predictor's, but not equal.

    An int8 trunk gets the predictor's rounded weights, while its activations stay unrounded.
    """

    BATCH = 32

    def __init__(self, spec: BackboneSpec, read: Callable[[str], bytes], tuned: Mapping[str, NDArray]) -> None:
        super().__init__(spec, read)
        self._tuned = tuned

    @cached_property
    def _halves(self) -> nn.ModuleList:
        backbone = networks.restore(self.spec, self.read(WEIGHTS), self._tuned)
        return nn.ModuleList(networks.trunk_and_tail(self.spec, backbone)).to(choose())

    def activations(self, load: Callable[[Item], Pixels], items: Iterable[Item]) -> Iterator[NDArray]:
        return self._batched(0, ordered_map(load, items))

    def features(self, activations: Iterable[NDArray]) -> Iterator[NDArray]:
        return self._batched(1, activations) if self.spec.tail_layers else iter(activations)

    def _batched(self, half: int, inputs: Iterable[NDArray]) -> Iterator[NDArray]:
        device = choose()
        for chunk in chunks(inputs, self.BATCH):
            # Always a full batch: kernels are chosen by shape, and round differently.
            batch = np.stack(chunk + chunk[-1:] * (self.BATCH - len(chunk)))
            with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                results = self._halves[half](torch.from_numpy(batch).to(device)).cpu().numpy()
            yield from results[: len(chunk)]
