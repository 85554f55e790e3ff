"""A backbone's ONNX graphs, made on first use. Later uses need no PyTorch."""

import hashlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from numpy.typing import NDArray

from vendimia import storage
from vendimia.cache_keys import key_of
from vendimia.caching import cache_path, mark_used
from vendimia.files import digest, file_hash
from vendimia.models.engine import TAIL, TRUNK, WEIGHTS
from vendimia.models.spec import BackboneSpec

_exporting = threading.Lock()  # PyTorch's exporter keeps its state in globals


@dataclass(frozen=True)
class WeightsFile:
    """A backbone's weights as safetensors. Their hash may be known while the file has yet to be made."""

    sha256: str
    path: Callable[[], Path]

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls(file_hash(path), lambda: path)


def graph_files(
    spec: BackboneSpec, weights: WeightsFile, tuned: Mapping[str, NDArray], cache: Path, *, fold: bool = False
) -> dict[str, Path]:
    """An `Engine`'s files, by name. `tuned` overrides the weights of the tail. For `fold`, see `to_onnx`."""
    key = digest(spec.model_dump(exclude={"rendering"}), weights.sha256, fold, key_of("features"))
    names = {WEIGHTS: f"{key}.safetensors", TRUNK: f"{key}.onnx"}
    if spec.tail_layers:
        layers = {name: hashlib.sha256(value.tobytes()).hexdigest() for name, value in tuned.items()}
        names[TAIL] = f"{digest(key, layers)}.onnx"
    files = {name: cache_path(f"graphs/{file}", cache) for name, file in names.items()}
    with _exporting:
        if missing := [name for name, path in files.items() if not path.exists()]:
            from vendimia.models import graphs

            for name, data in graphs.export_backbone(spec, weights.path(), tuned, missing, fold=fold):
                storage.write(str(files[name]), data)
    for path in files.values():
        mark_used(path)
    return files
