"""Pictures with more than 8 bits a sample. Their files do not say which value is white, so a whole data set decides."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

Range = tuple[float, float]  # the values shown as black and as white
INTEGER, FLOAT = "integer", "float"
NO_DATA = -9000  # maps mark it with -9999 or less
MANY = 10  # fewer pictures show neither strays nor a common offset
OVERSHOOT = 1.1  # resampling and calibration leave floats a little past their nominal range


def kind_of(values: NDArray) -> str:
    return FLOAT if values.dtype.kind == "f" else INTEGER


def extent_of(values: NDArray) -> Range:
    """The lowest and highest values, apart from dead and hot pixels, and those that stand for no data."""
    valid = values[values > NO_DATA]
    low, high = np.quantile(valid, [0.001, 0.999]) if valid.size else (0, 0)
    return float(low), float(high)


def levels_for(extents: Iterable[tuple[str, Range]]) -> dict[str, Range]:
    """One range for each kind, from its pictures' extents."""
    by_kind = defaultdict(list)
    for kind, extent in extents:
        by_kind[kind].append(extent)
    return {kind: _range_for(found, kind) for kind, found in sorted(by_kind.items())}


def _range_for(extents: Sequence[Range], kind: str) -> Range:
    """Its ends are round, as 10, 12 and 14 bits make them, so that new pictures seldom move them."""
    strays = max(2, len(extents) // 20) if len(extents) >= MANY else 0
    low, high = sorted(low for low, _ in extents)[strays], sorted(high for _, high in extents)[-1 - strays]
    if len(extents) >= MANY and 0 < high - low < high / 4:  # far from zero, as a thermal camera's values are
        step = 2.0 ** math.floor(math.log2((high - low) / 2))
        return math.floor(low / step) * step, math.ceil(high / step) * step
    black = -_power_of_four(-low, kind) if -low > (OVERSHOOT - 1) * max(high, 0) else 0.0
    return black, _power_of_four(high, kind)


def to_eight_bits(values: NDArray, levels: Mapping[str, Range]) -> NDArray[np.uint8]:
    """A picture of a kind that `levels` lacks is a data set of one."""
    kind = kind_of(values)
    black, white = levels.get(kind) or _range_for([extent_of(values)], kind)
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
