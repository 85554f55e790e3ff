"""Recall on the rarest class with and without oversampling, over three seeds, for the grape study's CNN.

Usage: python benchmarks/oversampling.py grape.csv SCRATCH
"""

import sys
from collections import Counter
from pathlib import Path

from common import metrics, read_labels, vendimia

# The thesis's recipe, with augmentation so that repeats differ, at a size that trains in seconds.
NETWORK = (
    "architecture: grape-cnn, recipe: scratch, size: 64, optimizer: momentum, learning_rate: 0.0003, "
    "schedule: constant, epochs: 2"
)


def main(table: Path, scratch: Path) -> None:
    rarest = Counter(row["label"] for row in read_labels(table)).most_common()[-1][0]
    for seed in range(3):
        settings = (f"candidates.plain={{{NETWORK}, oversample: false}}", f"candidates.oversampled={{{NETWORK}}}")
        options = [word for setting in (*settings, f"seed={seed}") for word in ("--set", setting)]
        vendimia(scratch / "ws", "run", table, "--name", "grape", "--only", "plain,oversampled", *options)
        for name, line in sorted(metrics(scratch / "ws", "grape")["candidates"].items()):
            test = line["test"]
            shares = (test["recall"][rarest], test["precision"][rarest], test["accuracy"])
            print(f"seed {seed}, {name}: recall, precision, accuracy:", *(f"{s:.1%}" for s in shares), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).resolve())
