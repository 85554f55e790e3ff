"""A trunk's output for each picture, computed once and cached by content hash."""

import io
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vendimia import progress
from vendimia.data.shards import Pictures
from vendimia.files import code_digest
from vendimia.images.preprocess import Pixels
from vendimia.models.classifier import chunks
from vendimia.models.engine import Engine
from vendimia.training.augment import augmentation

# A picture's hash, and which augmented view of it; view 0 is the picture as it is.
View = tuple[str, int]


class Features:
    def __init__(self, engine: Engine, pictures: Pictures, title: str, seed: int = 0) -> None:
        self.engine, self.pictures, self.title = engine, pictures, title
        self._augmented = f"{seed}-{code_digest('training/augment.py')[:8]}"
        self._seed = seed
        self._path = engine.cache / "features" / f"{engine.key}.sqlite"

    def fill(self, views: Sequence[View]) -> None:
        """Pass the views that are not cached yet through the trunk."""
        with closing(_connect(self._path)) as database:
            cached = {key for (key,) in database.execute("SELECT key FROM activations")}
            missing = [view for view in dict.fromkeys(views) if self._key(view) not in cached]
            results = progress.track(self.engine.activations(self._pixels, missing), self.title, len(missing))
            for chunk in chunks(zip(missing, results, strict=True), 64):
                with database:
                    rows = [(self._key(view), _packed(values)) for view, values in chunk]
                    database.executemany("INSERT OR REPLACE INTO activations VALUES (?, ?)", rows)

    def cached(self, views: Sequence[View]) -> Iterator[NDArray]:
        with closing(_connect(self._path)) as database:
            for view in views:
                (blob,) = database.execute("SELECT value FROM activations WHERE key = ?", [self._key(view)]).fetchone()
                yield np.load(io.BytesIO(blob))

    def of(self, views: Sequence[View], *, keep: bool = True) -> Iterator[NDArray]:
        """The whole backbone's features, exactly as prediction computes them.

        A trunk that was just trained will not be met again, so its output is not worth a `keep`.
        """
        if not keep:
            activations = self.engine.activations(self._pixels, views)
            return self.engine.features(progress.track(activations, self.title, len(views)))
        self.fill(views)
        return self.engine.features(self.cached(views))

    def _key(self, view: View) -> str:
        content, number = view
        return f"{content}-{number}-{self._augmented}" if number else content

    def _pixels(self, view: View) -> Pixels:
        content, number = view
        return self.engine.spec.pixels(self.pictures[content], augmentation(self._seed, *view) if number else None)


def _packed(values: NDArray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, values)
    return buffer.getvalue()


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(path, timeout=600)
    database.execute("CREATE TABLE IF NOT EXISTS activations (key TEXT PRIMARY KEY, value BLOB)")
    os.utime(path)  # in use: see `prune`
    return database
