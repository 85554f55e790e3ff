"""Heat maps of mistakes. A mistake that was made before keeps its map, so that most runs need no PyTorch."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image

from vendimia.caching import mark_portable
from vendimia.config.schema import SCREEN, Candidate
from vendimia.evaluation.metrics import Outcome
from vendimia.features.extraction import cache_of
from vendimia.files import digest
from vendimia.images.preprocess import Pixels
from vendimia.models.bundle import Bundle


class HeatMaps:
    def __init__(self, bundle: Bundle, cache: Path, period: str) -> None:
        """Maps are kept for as long as `period` stays the same, if the head is solved on a frozen network."""
        settings = bundle.card.lineage["settings"]
        self._lasts = Candidate.model_construct(**settings).is_solved
        key = digest("heat", period, settings, bundle.card.lineage["base_weights"], self._lasts or bundle.identity)
        self._bundle, self._cache = bundle, cache_of(key, cache)
        self._explainers: dict[bool, Any] = {}

    def of(self, outcome: Outcome, pixels: Pixels) -> Image.Image:
        if self._lasts:
            mark_portable(self._cache.path)
        if self._cache.missing([key := f"{outcome.hash}-{digest(outcome.predicted, outcome.screened)}"]):
            self._cache.add([(key, self._grid(outcome, pixels))])
        return overlay(pixels, *self._cache.read([key]))

    def _grid(self, outcome: Outcome, pixels: Pixels) -> NDArray:
        from vendimia.report.explaining import Explainer

        if (screened := outcome.screened) not in self._explainers:
            self._explainers[screened] = Explainer((screened and self._bundle.member(SCREEN)) or self._bundle)
        return self._explainers[screened].heat(pixels, self._bundle.card.classes.index(outcome.predicted))


def overlay(pixels: Pixels, grid: NDArray) -> Image.Image:
    coarse = Image.fromarray(grid.astype(np.float32))
    coarse.thumbnail((16, 16), Image.Resampling.BOX)
    heat = np.asarray(coarse.resize(pixels.shape[1::-1], Image.Resampling.BICUBIC)).clip(0)
    heat = (heat / (heat.max() or 1))[..., None]
    colour = 255 * colormaps["inferno"](0.3 + 0.65 * heat[..., 0])[..., :3]
    grey = 0.75 * pixels.mean(axis=2, keepdims=True)
    return Image.fromarray((grey * (1 - 0.75 * heat) + colour * 0.75 * heat).astype(np.uint8))
