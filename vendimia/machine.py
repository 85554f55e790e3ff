"""This machine's GPUs and speed. Speeds are the GFLOP/s of a float32 matrix product."""

import functools
import os
import platform
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from vendimia import progress
from vendimia.errors import UserError

_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and that of WSL


def gpus() -> list[str]:
    """The visible cards, found without importing PyTorch."""
    if not shutil.which("nvidia-smi"):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [card.strip() for card in visible.split(",") if card.strip() not in ("", "-1")]
    listing = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return listing.stdout.split() if listing.returncode == 0 else []


def _may_have_gpu() -> bool:
    """Importing PyTorch to ask takes seconds."""
    return bool(gpus()) or any(Path(device).exists() for device in _DEVICES)


def has_gpu() -> bool:
    """Whether PyTorch can compute on the first visible card."""
    if not _may_have_gpu():
        return False
    import torch

    return bool(torch.cuda.is_available()) and not gpu_problem()


@functools.cache
def trains_on_gpu() -> bool:
    """Like `has_gpu`, and says once in each process why a card stays idle."""
    if has_gpu():
        return True
    if _may_have_gpu() and (problem := gpu_problem()):
        progress.say(f"Training uses the CPU. {problem}")
    return False


def require_gpu() -> None:
    if not has_gpu():
        raise UserError((_may_have_gpu() and gpu_problem()) or "This machine shows no GPU: leave that option out.")


@functools.cache
def processor() -> str:
    """The kind of CPU, as far as it decides how sums are rounded."""
    import numpy as np

    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    return " ".join([platform.machine(), *(extensions.get("found") or extensions["baseline"])[-1:]])


def gpu_problem(index: int = 0) -> str | None:
    """Why PyTorch cannot use a visible card, and how to fix that. None if it can, or if there is no card."""
    import torch

    if torch.cuda.is_available():
        capability, built = torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()
        if torch.version.hip or _has_kernels(capability, built):
            return None
        return (
            f"{torch.cuda.get_device_name(index)} has compute capability {capability[0]}.{capability[1]}, and this "
            f"PyTorch is built for {', '.join(built)}: install a build for the card, or leave it out of "
            "CUDA_VISIBLE_DEVICES."
        )
    if not gpus():
        return None
    if not torch.version.cuda:
        return "There is a GPU, but this PyTorch is built without CUDA: install a CUDA build."
    return (
        f"There is a GPU, but PyTorch cannot start CUDA {torch.version.cuda}: install a driver that supports it "
        "(580 or newer for CUDA 13), or a PyTorch built for the CUDA version that nvidia-smi shows."
    )


def _has_kernels(capability: tuple[int, int], built: list[str]) -> bool:
    """Machine code (sm_80) also runs on later cards of its major version, and PTX (compute_80) on all later ones."""
    targets = [(kind, divmod(int(number), 10)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built))]
    return any(target <= capability and (kind == "compute" or target[0] == capability[0]) for kind, target in targets)


def cpu_speed() -> float:
    import numpy as np

    matrix = np.ones((1536, 1536), np.float32)
    return _speed(lambda: matrix @ matrix, len(matrix))


def gpu_speed() -> float | None:
    """The first card's speed, or None if PyTorch cannot use one."""
    if not gpus() or not has_gpu():
        return None
    import torch

    matrix = torch.ones(4096, 4096, device="cuda")
    return _speed(lambda: (matrix @ matrix).sum().item(), len(matrix))


def _speed(multiply: Callable[[], object], side: int) -> float:
    """GFLOP/s of the third fastest of many runs, as the first runs can take 50% longer."""
    seconds: list[float] = []
    while sum(seconds) < 2 or len(seconds) < 5:
        started = time.perf_counter()
        multiply()
        seconds.append(time.perf_counter() - started)
    return round(2 * side**3 / sorted(seconds)[2] / 1e9)
