"""Run a backbone on the CPU with ONNX Runtime.

Each picture runs alone, on one thread, and the threads work on different pictures. That overlaps
decoding with arithmetic, and makes a picture's result independent of its batch and of the core count.
The graphs are made from the safetensors weights on first use and cached, so later uses need no PyTorch.
"""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vendimia.cache_keys import key_of
from vendimia.caching import cache_path
from vendimia.files import atomic, digest, file_hash
from vendimia.images.preprocess import Pixels
from vendimia.models.spec import BackboneSpec
from vendimia.parallel import ordered_map

Item = TypeVar("Item")
_exporting = threading.Lock()  # PyTorch's exporter keeps its state in globals


def open_session(graph: Path | bytes) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    # ONNX Runtime encodes a path as UTF-8, whatever the locale that Python decoded it with.
    model = os.fsencode(graph).decode() if isinstance(graph, Path) else graph
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class Engine:
    def __init__(
        self,
        spec: BackboneSpec,
        weights: Path,
        cache: Path,
        tuned: Mapping[str, NDArray] | None = None,
        weights_hash: str | None = None,
    ) -> None:
        self.spec, self.weights, self.cache, self.tuned = spec, weights, cache, tuned or {}
        self.weights_hash = weights_hash or file_hash(weights)
        self._sessions: dict[str, Any] = {}
        self._lock = threading.Lock()

    @cached_property
    def key(self) -> str:
        """Names what the trunk computes."""
        return digest(type(self).__name__, self.spec.model_dump(), self.weights_hash, key_of("features"))

    def activations(self, load: Callable[[Item], Pixels], items: Iterable[Item]) -> Iterator[NDArray]:
        """The trunk's output for each item, in order."""
        return ordered_map(lambda item: self.run_trunk(load(item)), items)

    def features(self, activations: Iterable[NDArray]) -> Iterator[NDArray]:
        return ordered_map(self.run_tail, activations) if self.spec.tail_layers else iter(activations)

    def run_trunk(self, pixels: Pixels) -> NDArray:
        return self._session("trunk").run(None, {"pixels": pixels[None]})[0][0]

    def run_tail(self, activations: NDArray) -> NDArray:
        if not self.spec.tail_layers:
            return activations
        return self._session("tail").run(None, {"activations": activations[None]})[0][0]

    def graph(self, part: str) -> Path:
        """The ONNX file of the 'trunk' or the 'tail'."""
        tuned = [(name, hashlib.sha256(value.tobytes()).hexdigest()) for name, value in sorted(self.tuned.items())]
        with _exporting:
            path = cache_path(f"graphs/{digest(self.key, tuned if part == 'tail' else None)}.onnx", self.cache)
            if not path.exists():
                self._write_graph(part, path)
        with suppress(OSError):  # the cache may be read-only
            os.utime(path)  # in use: see `prune`
        return path

    def _session(self, part: str) -> Any:
        with self._lock:
            if part not in self._sessions:
                self._sessions[part] = open_session(self.graph(part))
            return self._sessions[part]

    def _write_graph(self, part: str, path: Path) -> None:
        import torch

        from vendimia.models import graphs, networks, quantising

        trunk, tail = networks.trunk_and_tail(self.spec, networks.restore(self.spec, self.weights, self.tuned))
        pixels = torch.from_numpy(np.zeros((1, self.spec.size, self.spec.size, 3), np.uint8))
        with atomic(path) as draft, torch.no_grad():
            if part == "tail":
                draft.write_bytes(graphs.to_onnx(tail, trunk(pixels), "activations", ["features"]))
            else:
                if self.spec.precision == "int8":
                    quantising.quantise(trunk)
                draft.write_bytes(graphs.to_onnx(trunk, pixels, "pixels", ["activations"]))
