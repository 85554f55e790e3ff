"""Flip 2% of the training labels, and count how many the report lists among its suspects.

Usage: python benchmarks/flipped_labels.py grape.csv SCRATCH [OPTIONS FOR `vendimia run`]
"""

import html
import random
import re
import sys
from pathlib import Path

from common import read_labels, vendimia, write_labels


def main(table: Path, scratch: Path, options: list[str]) -> None:
    rows, generator = read_labels(table), random.Random(0)
    labels = {row["label"] for row in rows}
    training = [row for row in rows if row["split"] == "train"]
    flipped = generator.sample(training, round(0.02 * len(training)))
    for row in flipped:
        row["label"] = generator.choice(sorted(labels - {row["label"]}))
    vendimia(scratch / "ws", "run", write_labels(scratch / "flipped.csv", rows), *options)
    page = (scratch / "ws/reports/flipped/index.html").read_text()
    suspects = set(map(html.unescape, re.findall(r'class="suspect">.*?<small>(.*?)</small>', page, re.DOTALL)))
    print(f"{sum(row['file'] in suspects for row in flipped)} of {len(flipped)} are among {len(suspects)} suspects")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).resolve(), sys.argv[3:])
