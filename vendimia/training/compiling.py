"""`torch.compile`, once a run shows that it is long enough to repay the wait."""

import time

import torch
from torch import nn

from vendimia import progress
from vendimia.errors import describe

# Cautious guesses, not measurements.
COMPILE_SECONDS, SAVED_SHARE = 90, 0.2
# The first steps also tune cuDNN and start the loader's workers.
TIMED_FROM, TIMED_TO = 5, 25


class Compiler:
    """Calls the network as it is, or compiled."""

    def __init__(self, network: nn.Module, *, enabled: bool) -> None:
        self._network = self._forward = network
        self._enabled, self._seconds, self._steps = enabled, 0.0, 0

    @property
    def is_compiled(self) -> bool:
        return self._forward is not self._network

    def compile(self) -> None:
        self._forward = torch.compile(self._network)

    def stepped(self, started: float, steps_left: int) -> None:
        """Note a step that began at `started`, by time.monotonic. Time spent waiting for data is not in it."""
        self._steps += 1
        if not self._enabled or not TIMED_FROM <= self._steps <= TIMED_TO:
            return
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._seconds += (time.monotonic() - started) * (self._steps > TIMED_FROM)
        ahead = steps_left * self._seconds / (TIMED_TO - TIMED_FROM)
        if self._steps == TIMED_TO and ahead * SAVED_SHARE > COMPILE_SECONDS:
            self.compile()

    def give_up(self, error: Exception) -> None:
        progress.say(f"torch.compile failed ({describe(error)[:120]}), so training goes on without it.")
        self._forward = self._network

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._forward(inputs)
