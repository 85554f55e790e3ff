"""Version numbers of the results that are cached. Raise one when a change to the code changes that result.

tests/test_cache_keys.py holds a known output for each, and fails until its number is raised.
"""

import functools
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from vendimia.files import digest


@dataclass(frozen=True)
class Cached:
    number: int
    made_from: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()


_NETWORKS = ("torch", "torchvision", "timm")
CACHED = {
    "shards": Cached(3, libraries=("pillow", "pillow-heif")),  # decoded pictures and their fingerprints
    "squares": Cached(1, ("shards",)),  # pictures fitted to a network's input
    "views": Cached(1, libraries=("albumentations", "opencv-python-headless")),  # augmented squares
    "weights": Cached(1, libraries=_NETWORKS),  # starting weights
    "features": Cached(2, ("squares",), (*_NETWORKS, "onnxruntime", "opencv-python-headless")),  # and ONNX graphs
    "links": Cached(1, ("shards", "features"), ("opencv-python-headless",)),  # evidence that pictures belong together
    "costs": Cached(1, ("features",)),  # a backbone's operation counts
    "models": Cached(5, ("features", "views", "weights", "costs"), ("numpy", "scipy", "scikit-learn")),
}


def version_of(kind: str) -> str:
    """For what clones share through Git and DVC. Without libraries, or two clones would redo each other's work."""
    return digest(CACHED[kind].number, [version_of(each) for each in CACHED[kind].made_from])


@functools.cache
def key_of(kind: str) -> str:
    """For a cache on this machine."""
    cached = CACHED[kind]
    return digest(cached.number, [key_of(each) for each in cached.made_from], list(map(_release, cached.libraries)))


def _release(library: str) -> str:
    try:
        return version(library).partition("+")[0]
    except PackageNotFoundError:  # OpenCV comes under several names
        return ""
