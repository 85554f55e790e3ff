"""The state of a training run after its last whole epoch, in a local file or on S3."""

import io
from dataclasses import dataclass
from typing import Any

import torch

from vendimia import storage


@dataclass(frozen=True)
class Checkpoint:
    location: str  # named after the data, the settings and the code, so a stale one is never found

    def load(self) -> dict[str, Any] | None:
        if not storage.exists(self.location):
            return None
        return dict(torch.load(io.BytesIO(storage.read(self.location)), map_location="cpu", weights_only=True))

    def save(self, state: dict[str, Any]) -> None:
        buffer = io.BytesIO()
        torch.save(state, buffer)
        storage.write(self.location, buffer.getvalue())
