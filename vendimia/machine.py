"""What this machine has to compute with. Speeds are the GFLOP/s of a float32 matrix product."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable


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


def cpu_speed() -> float:
    import numpy as np

    matrix = np.ones((1536, 1536), np.float32)
    return _speed(lambda: matrix @ matrix, len(matrix))


def gpu_speed() -> float | None:
    """Of the first card, if PyTorch can use one."""
    if not gpus():
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    matrix = torch.ones(4096, 4096, device="cuda")
    return _speed(lambda: (matrix @ matrix).sum().item(), len(matrix))


def _speed(multiply: Callable[[], object], side: int) -> float:
    """From the third fastest of many tries, as the first ones can take half as long again."""
    seconds: list[float] = []
    while sum(seconds) < 2 or len(seconds) < 5:
        started = time.perf_counter()
        multiply()
        seconds.append(time.perf_counter() - started)
    return round(2 * side**3 / sorted(seconds)[2] / 1e9)
