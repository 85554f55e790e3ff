"""Check a trained workspace from outside: `predict` and the ONNX export on the test files, and foreign pictures.

Usage: python benchmarks/served.py WORKSPACE NAME labels.csv [FOLDER OF FOREIGN PICTURES]
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from common import metrics, predict, read_labels, vendimia

MANUAL = Path(__file__).resolve().parent.parent / "docs/predicting.md"


def main(workspace: Path, name: str, table: Path, foreign: list[str]) -> None:
    tested = [row for row in read_labels(table) if row["split"] == "test"]
    answers = predict(workspace, name, tested)
    accuracy = fmean(row["label"] == answer["label"] for row, answer in zip(tested, answers, strict=True))
    print(f"accuracy: {accuracy} by predict, {metrics(workspace, name)['test']['accuracy']} reported")
    print(f"unsure: {fmean(answer['status'] == 'unsure' for answer in answers):.1%}", flush=True)

    snippet: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        print(vendimia(workspace, "export", name, "grape.onnx"), end="")
        exec(re.findall(r"```python\n(import json.*?)```", MANUAL.read_text(), re.DOTALL)[0], snippet)
    same = sum(snippet["classify"](answer["file"])[0] == answer["label"] for answer in answers)
    print(f"the manual's snippet agrees on {same} of {len(answers)} labels", flush=True)

    for folder in foreign:
        statuses = [answer["status"] for answer in predict(workspace, name, [{"file": folder}])]
        print(f"{statuses.count('unsure')} of {len(statuses)} foreign pictures are unsure")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2], Path(sys.argv[3]), sys.argv[4:])
