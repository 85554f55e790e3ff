"""Where everything lies in a workspace."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

OWN_FOLDERS = ("data", "feedback", "ledgers", "metrics", "models", "plots", "reports", "runs", ".vendimia")
STAGE_COMMAND = "vendimia stage "  # tells our stages from the user's


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> Self:
        return cls(Path(folder).expanduser().resolve())

    @property
    def params(self) -> Path:
        return self.root / "params.yaml"

    @property
    def inputs(self) -> Path:
        """Digests of the sources and local weights, and the stages' versions, for DVC to depend on."""
        return self.root / "inputs.json"

    @property
    def forgotten(self) -> Path:
        return self.root / "ledgers" / "forgotten"

    @property
    def state(self) -> Path:
        """All that is not versioned. Deleting it changes no result."""
        return self.root / ".vendimia"

    @property
    def cache(self) -> Path:
        """Keyed by content, so workspaces can share one through VENDIMIA_CACHE."""
        return self.root / Path(os.environ.get("VENDIMIA_CACHE") or ".vendimia/cache").expanduser()

    def checkpoints(self, name: str, candidate: str) -> Path:
        return self.state / "checkpoints" / name / candidate

    def portable(self, name: str) -> Path:
        """A file for each of a data set's steps, which lists the cached files that it used and that can be shared."""
        return self.state / "portable" / name

    def log(self, name: str) -> Path:
        return self.state / "logs" / f"{name}.log"

    def dataset(self, name: str) -> "DatasetPaths":
        return DatasetPaths(self.root, name)

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()


class DatasetPaths:
    def __init__(self, root: Path, name: str) -> None:
        data = root / "data" / name
        self.originals = data / "originals"
        self.files = data / "files.parquet"
        self.shards = data / "shards"
        self.links = data / "links.parquet"
        self.placed = data / "placed.parquet"
        self.manifest = data / "manifest.parquet"
        self.examples = data / "examples.parquet"
        self.ledger = root / "ledgers" / f"{name}.csv"
        self.feedback = root / "feedback" / name
        self.saved_sets = root / "feedback" / f"{name}.sets"
        self.runs = root / "runs" / name
        self.estimates = self.runs / "race" / "estimates.json"
        self.trials = self.runs / "race" / "trials.json"
        self.standings = self.runs / "standings.json"
        self.orders = self.runs / "orders"
        self.candidates = self.runs / "candidates"
        self.model = root / "models" / name
        self.metrics = root / "metrics" / f"{name}.json"
        self.curves = root / "plots" / name / "curves.csv"
        self.confusion = root / "plots" / name / "confusion.csv"
        self.report = root / "reports" / name / "index.html"
        # Folders whose content is the pipeline's to replace or delete.
        self.outputs = (
            data,
            self.runs,
            self.model,
            self.curves.parent,
            self.feedback,
            self.saved_sets,
            root / ".vendimia",
        )

    def order(self, candidate: str) -> Path:
        return self.orders / f"{candidate}.json"

    def candidate(self, candidate: str) -> Path:
        return self.candidates / candidate
