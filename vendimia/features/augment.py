"""Rotation, zoom and lighting. No mirroring: a logo's lettering has a direction."""

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from vendimia.files import digest
from vendimia.images.preprocess import Pixels

_local, _importing = threading.local(), threading.Lock()


@functools.cache
def library() -> Any:
    """albumentations, without the optional part that takes seconds to import PyTorch."""
    with _importing:
        sys.modules.setdefault(optional := "albumentations.pytorch", None)  # type: ignore[arg-type]
        try:
            return importlib.import_module("albumentations")
        finally:
            if not sys.modules[optional]:
                del sys.modules[optional]


def _transform() -> Any:
    """One per thread, since seeding changes it."""
    if not hasattr(_local, "transform"):
        import cv2

        albumentations = library()
        cv2.setNumThreads(0)
        _local.transform = albumentations.Compose(
            [
                albumentations.Affine(
                    rotate=(-20, 20),
                    scale=(0.85, 1.2),
                    translate_percent=(-0.06, 0.06),
                    keep_ratio=True,
                    border_mode=cv2.BORDER_REPLICATE,
                    p=1,
                ),
                albumentations.RandomBrightnessContrast(0.15, 0.15, p=1),
            ]
        )
    return _local.transform


def augmentation(*key: object) -> Callable[[Pixels], Pixels]:
    """The augmentation that `key` names, whichever worker or thread applies it."""

    def apply(pixels: Pixels) -> Pixels:
        transform = _transform()
        transform.set_random_seed(int(digest(*key)[:8], 16))
        return transform(image=pixels)["image"]

    return apply
