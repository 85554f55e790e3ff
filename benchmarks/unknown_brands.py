"""Train on six of eight brands, and see what becomes of all eight's test pictures.

Usage: python benchmarks/unknown_brands.py logos.csv SCRATCH [OPTIONS FOR `vendimia run`]
"""

import sys
from pathlib import Path
from statistics import fmean

from common import metrics, predict, read_labels, vendimia, write_labels


def main(table: Path, scratch: Path, options: list[str]) -> None:
    rows = read_labels(table)
    brands = sorted({row["label"] for row in rows})
    tested = [row for row in rows if row["split"] == "test"]
    results = []
    for choice in range(3):
        unknown, name = brands[2 * choice : 2 * choice + 2], f"six{choice}"
        source = write_labels(scratch / f"{name}.csv", [row for row in rows if row["label"] not in unknown])
        vendimia(scratch / "ws", "run", source, *options)
        answers = list(zip(tested, predict(scratch / "ws", name, tested), strict=True))
        known = [(row, answer) for row, answer in answers if row["label"] not in unknown]
        results.append(
            (
                fmean(answer["status"] == "unsure" for row, answer in answers if row["label"] in unknown),
                fmean(answer["status"] == "ok" for _, answer in known),
                fmean(answer["label"] == row["label"] for row, answer in known if answer["status"] == "ok"),
            )
        )
        print(*unknown, metrics(scratch / "ws", name)["winner"], *(f"{share:.1%}" for share in results[-1]), flush=True)
    print("unknown unsure, known filed, filed right:", *(f"{fmean(each):.1%}" for each in zip(*results, strict=True)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).resolve(), sys.argv[3:])
