"""Pictures with more than 8 bits a sample. Their files do not say which value is white, so a whole data set decides."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

Range = tuple[float, float]  # the values shown as black and as white
INTEGER, FLOAT = "integer", "float"
OVERSHOOT = 1.1  # resampling and calibration leave floats a little past their nominal range


def kind_of(values: NDArray) -> str:
    return FLOAT if values.dtype.kind == "f" else INTEGER


def extent_of(values: NDArray) -> Range:
    """The lowest and highest values, apart from dead and hot pixels."""
    low, high = np.quantile(values, [0.001, 0.999])
    return float(low), float(high)


def levels_for(extents: Iterable[tuple[str, Range]]) -> dict[str, Range]:
    """For each kind, one range that holds 99% of the pictures. Its ends are powers of 4, as 10, 12 and 14 bits give."""
    by_kind = defaultdict(list)
    for kind, extent in extents:
        by_kind[kind].append(extent)
    levels = {}
    for kind, found in sorted(by_kind.items()):
        below, above = np.quantile(np.array(found) * [-1, 1], 0.99, axis=0, method="higher")
        black = -_power_of_four(below, kind) if below > (OVERSHOOT - 1) * max(above, 0) else 0.0
        levels[kind] = (black, _power_of_four(above, kind))
    return levels


def to_eight_bits(values: NDArray, levels: Mapping[str, Range]) -> NDArray[np.uint8]:
    """A picture of a kind that `levels` lacks is a data set of one."""
    kind = kind_of(values)
    black, white = levels.get(kind) or levels_for([(kind, extent_of(values))])[kind]
    return ((values.astype(np.float64) - black) * (256 / (white - black))).clip(0, 255).astype(np.uint8)


def to_eight_bits_by_type(values: NDArray) -> NDArray[np.uint8]:
    """The rule of rendering version 1: white is the top of the type's usual range."""
    top, is_float = float(np.nan_to_num(values).max()), kind_of(values) == FLOAT
    white = 65535 if values.dtype.itemsize == 2 or top > 255 else 1 if is_float and top <= 1 else 255
    scaled = np.nan_to_num(values.astype(np.float32), copy=False)
    scaled *= 255 / white
    scaled += 0.5
    return scaled.clip(0, 255, out=scaled).astype(np.uint8)


def _power_of_four(value: float, kind: str) -> float:
    least = max(value + 1, 256) if kind == INTEGER else value / OVERSHOOT if value > 0 else 1
    return 4.0 ** math.ceil(math.log2(least) / 2)
