"""What differs between training on a GPU and on the CPU."""

from contextlib import AbstractContextManager, nullcontext

import torch

from vendimia import machine
from vendimia.parallel import cores


def choose() -> torch.device:
    torch.set_num_threads(cores())
    if machine.trains_on_gpu():
        torch.backends.cudnn.benchmark = True
        return torch.device("cuda")
    return torch.device("cpu")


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
