"""What the benchmarks share. Each takes label CSVs of real pictures, and a scratch folder."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

Row = dict[str, str]


def vendimia(workspace: Path, *args: object) -> str:
    command = [sys.executable, "-P", "-m", "vendimia", "-C", str(workspace), *map(str, args)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_labels(table: Path) -> list[Row]:
    with table.open(newline="") as stream:
        return [row | {"file": str(table.resolve().parent / row["file"])} for row in csv.DictReader(stream)]


def pictures(folder: Path) -> list[Row]:
    return [{"file": str(file), "label": file.parent.name} for file in sorted(folder.glob("*/*"))]


def write_labels(table: Path, rows: list[Row]) -> Path:
    table.parent.mkdir(parents=True, exist_ok=True)
    with table.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return table


def predict(workspace: Path, name: str, rows: list[Row]) -> list[Row]:
    return list(csv.DictReader(io.StringIO(vendimia(workspace, "predict", name, *(row["file"] for row in rows)))))


def metrics(workspace: Path, name: str) -> Any:
    return json.loads((workspace / f"metrics/{name}.json").read_text())
