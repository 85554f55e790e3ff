"""Run a backbone on a GPU, with PyTorch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from vendimia.images.preprocess import Pixels
from vendimia.models import networks
from vendimia.models.engine import GPU_SUFFIX, WEIGHTS, Engine
from vendimia.models.spec import BackboneSpec
from vendimia.parallel import chunks, ordered_map


class TorchEngine(Engine):
    """The backbone on a GPU, in float32. Its results are close to the CPU predictor's, but not equal.

    An int8 trunk gets the predictor's rounded weights, while its activations stay unrounded.
    """

    BATCH = 32
    suffix = GPU_SUFFIX

    def __init__(self, spec: BackboneSpec, read: Callable[[str], bytes], tuned: Mapping[str, NDArray]) -> None:
        super().__init__(spec, read)
        self._tuned, self._device = tuned, "cuda" if torch.cuda.is_available() else "cpu"

    @cached_property
    def _halves(self) -> nn.ModuleList:
        backbone = networks.restore(self.spec, self.read(WEIGHTS), self._tuned)
        return nn.ModuleList(networks.trunk_and_tail(self.spec, backbone)).to(self._device)

    def load(self) -> None:
        self._halves.eval()

    def run_all(self, squares: Iterable[Pixels], threads: int | None = None) -> Iterator[NDArray]:
        return self.features(self._batched(0, squares))

    def activations[Item](self, load: Callable[[Item], Pixels], items: Iterable[Item]) -> Iterator[NDArray]:
        return self._batched(0, ordered_map(load, items))

    def features(self, activations: Iterable[NDArray]) -> Iterator[NDArray]:
        return self._batched(1, activations) if self.spec.tail_layers else iter(activations)

    def _batched(self, half: int, inputs: Iterable[NDArray]) -> Iterator[NDArray]:
        network = self._halves[half].to(self._device)  # the current card, which a Spark task may have changed
        for chunk in chunks(inputs, self.BATCH):
            # Always a full batch: kernels are chosen by shape, and round differently.
            batch = np.stack(chunk + chunk[-1:] * (self.BATCH - len(chunk)))
            with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                results = network(torch.from_numpy(batch).to(self._device)).cpu().numpy()
            yield from results[: len(chunk)]
