"""Run a backbone's ONNX graphs on the CPU.

Each picture runs alone, on one thread, and the threads work on different pictures. That overlaps
decoding with arithmetic, and makes a picture's result independent of its batch and of the core count.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from vendimia import machine
from vendimia.cache_keys import key_of
from vendimia.files import digest
from vendimia.images.preprocess import Pixels
from vendimia.models.spec import BackboneSpec
from vendimia.parallel import ordered_map

# The trunk's graph reads its tensors from the weights file. The tail's holds its own.
WEIGHTS, TRUNK, TAIL = "backbone.safetensors", "trunk.onnx", "tail.onnx"
GPU_SUFFIX = "-gpu"


def open_session(graph: bytes, weights: bytes = b"") -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if weights:
        options.add_external_initializers_from_files_in_memory([WEIGHTS], [weights], [len(weights)])
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class Engine:
    suffix = ""  # of its results' keys in the cache

    def __init__(self, spec: BackboneSpec, read: Callable[[str], bytes]) -> None:
        """`read` gives the bytes of WEIGHTS, TRUNK and TAIL."""
        self.spec, self.read = spec, read
        self._sessions: dict[str, Any] = {}
        self._lock = threading.Lock()

    @cached_property
    def key(self) -> str:
        """Names what the trunk computes. Its graph holds the hash of its weights, and kinds of CPU round apart."""
        graph = hashlib.sha256(self.read(TRUNK)).hexdigest()
        return digest(self.spec.model_dump(), graph, key_of("features"), machine.processor())

    def activations[Item](self, load: Callable[[Item], Pixels], items: Iterable[Item]) -> Iterator[NDArray]:
        """The trunk's output for each item, in order."""
        return ordered_map(lambda item: self.run_trunk(load(item)), items)

    def features(self, activations: Iterable[NDArray]) -> Iterator[NDArray]:
        return ordered_map(self.run_tail, activations) if self.spec.tail_layers else iter(activations)

    def load(self) -> None:
        for graph in (TRUNK, TAIL) if self.spec.tail_layers else (TRUNK,):
            self.session(graph)

    def run_all(self, squares: Iterable[Pixels], threads: int | None = None) -> Iterator[NDArray]:
        return ordered_map(self.run, squares, threads)

    def run(self, pixels: Pixels) -> NDArray:
        return self.run_tail(self.run_trunk(pixels))

    def run_trunk(self, pixels: Pixels) -> NDArray:
        return self.session(TRUNK).run(None, {"pixels": pixels[None]})[0][0]

    def run_tail(self, activations: NDArray) -> NDArray:
        if not self.spec.tail_layers:
            return activations
        return self.session(TAIL).run(None, {"activations": activations[None]})[0][0]

    def session(self, graph: str) -> Any:
        with self._lock:
            if graph not in self._sessions:
                self._sessions[graph] = open_session(self.read(graph), self.read(WEIGHTS) if graph == TRUNK else b"")
            return self._sessions[graph]


def engine_for(spec: BackboneSpec, read: Callable[[str], bytes], tuned: Mapping[str, NDArray], *, gpu: bool) -> Engine:
    """`tuned` has the tail's layers, which the CPU's engine finds in its graph."""
    if not gpu:
        return Engine(spec, read)
    from vendimia.models.gpu_engine import TorchEngine

    return TorchEngine(spec, read, tuned)
