"""Draw one of the suite's extra data sets from a clone of its public repository. docs/results.md credits them.

Usage: python benchmarks/suite_sets.py NAME CLONE OUT

OUT gets `images/` and `labels.csv`. A third of the subjects are for testing, and no file's name gives its class away.
"""

import csv
import hashlib
import io
import subprocess
import sys
from functools import partial
from pathlib import Path, PurePosixPath

from common import write_labels

BLOOD_CELLS = {"1": "neutrophil", "2": "lymphocyte", "3": "monocyte", "4": "eosinophil"}


class Clone:
    """A repository's files at one commit."""

    def __init__(self, folder, commit):
        self.git, self.commit = ["git", "-C", folder], commit

    def files(self, folder):
        listing = subprocess.check_output([*self.git, "ls-tree", "-rz", "--name-only", self.commit, folder], text=True)
        return [PurePosixPath(path) for path in listing.split("\0") if path.endswith(".jpg")]

    def read(self, path):
        return subprocess.check_output([*self.git, "cat-file", "blob", f"{self.commit}:{path}"])


def class_folders(folder, clone):
    """Like each reader below, it gives every picture's path, label and subject."""
    return [(path, path.parent.name, path) for path in clone.files(folder)]


def steel(clone):
    return [(path, path.stem.rpartition("_")[0], path) for path in clone.files("IMAGES")]


def solar(clone):
    folder = "src/elpv_dataset/data"
    rows = [line.split() for line in clone.read(f"{folder}/labels.csv").decode().splitlines()]
    return [(f"{folder}/{file}", "defective" if float(chance) > 0.5 else "sound", file) for file, chance, *_ in rows]


def blood(part, clone):
    rows = list(csv.reader(io.StringIO(clone.read(f"Class Labels of {part}.csv").decode())))[1:]
    return [(f"{part}/{int(number):03}.bmp", BLOOD_CELLS[kind], number) for number, kind in rows if kind in BLOOD_CELLS]


def xray(clone):
    rows = csv.DictReader(io.StringIO(clone.read("metadata.csv").decode()))
    usable = (row for row in rows if row["folder"] == "images" and row["view"] != "AP Erect")
    return [(f"images/{row['filename']}", row["view"], row["patientid"]) for row in usable]


# The repository on GitHub, its commit, the reader, and how many pictures are drawn.
SETS = {
    "waste": ("congduytran12/Trash-Classification-", "00212f2c", partial(class_folders, "dataset-resized"), 1200),
    "steel": ("siddhartamukherjee/NEU-DET-Steel-Surface-Defect-Detection", "351bee21", steel, 450),
    "solar": ("zae-bayern/elpv-dataset", "4d04dbfb", solar, 900),
    "blood": ("zxaoyou/segmentation_WBC", "fa9c0162", partial(blood, "Dataset 1"), 300),
    "blood-small": ("zxaoyou/segmentation_WBC", "fa9c0162", partial(blood, "Dataset 2"), 100),
    "aerial": ("palewithout/RSSCN7", "6d77849d", partial(class_folders, "."), 1200),
    "xray": ("ieee8023/covid-chestxray-dataset", "78543292", xray, 600),
}


def scrambled(value):
    return hashlib.sha256(str(value).encode()).hexdigest()[:15]


def main(name, folder, out):
    _, commit, reader, count = SETS[name]
    clone, rows = Clone(folder, commit), []
    (out / "images").mkdir(parents=True)
    for path, label, subject in sorted(reader(clone), key=lambda row: scrambled(row[2]))[:count]:
        file, group = f"images/{scrambled(path)}{PurePosixPath(path).suffix}", scrambled(subject)
        (out / file).write_bytes(clone.read(path))
        rows.append({"file": file, "label": label, "group": group, "split": "train" if int(group, 16) % 3 else "test"})
    write_labels(out / "labels.csv", rows)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
