"""Take each of the head's tricks out in turn, on the suite's sets. It prints a table of docs/results.md.

Usage: python benchmarks/ablations.py DATA SCRATCH

Each picture is scored with its group left out. The test pictures, and the sets that the suite leaves unopened, have no
part. SigLIP 2's features are kept in SCRATCH.
"""

import random
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np
from common import pictures, read_labels
from suite import TUNED_ON, mean_score, source

from vendimia.config.params import TEMPLATE, load_params
from vendimia.features.extraction import cache_of
from vendimia.files import file_hash
from vendimia.images.decode import decode
from vendimia.models.engine import Engine
from vendimia.models.head import scale_of
from vendimia.training import fitting, regression
from vendimia.training.weights import frozen_graphs, spec_of, starting_weights

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.fits import fit

POOLED = 768
# To save time, some sets give only every so many classes, and some at most so many pictures.
EVERY = {"cifar-tail": 2, "caltech": 3}
AT_MOST = {"grape": 700, "logos": 800, "apple-single": 1000, "waste": 500, "solar": 450, "steel": 200}
NO_CHANGE = nullcontext()
VARIANTS = {
    "As it is": NO_CHANGE,
    "Without the earlier layers": NO_CHANGE,
    "Each layer weighing as much as the pooled output": mock.patch.object(
        regression, "scale_of", lambda spread, pooled: scale_of(spread)
    ),
    "Without the gain for rare classes": mock.patch.object(
        fitting, "_rarity", lambda job, training: np.zeros(len(job.task.classes))
    ),
    **{f"A kernel of width {width}": mock.patch.object(regression, "WIDTH", width) for width in (0.07, 0.7)},
    **{f"A ridge of {ridge}": mock.patch.object(regression, "RIDGE", ridge) for ridge in (0.01, 0.25)},
}


def sample(data, name):
    table = source(data, name)
    rows = pictures(table) if table.is_dir() else [row for row in read_labels(table) if row["split"] != "test"]
    if table.name == f"{name}.csv":  # these list one class after the other
        rows.sort(key=lambda row: random.Random(row["group"]).random())
    classes = sorted({row["label"] for row in rows})[:: EVERY.get(name, 1)]
    return [row for row in rows if row["label"] in classes][: AT_MOST.get(name)]


def engine_in(scratch):
    candidate = load_params(TEMPLATE).candidates["siglip2"]
    spec = spec_of(candidate, cache=scratch)
    files = frozen_graphs(spec, starting_weights(candidate, 0, scratch, scratch), scratch)
    return Engine(spec, lambda name: files[name].read_bytes())


def features(engine, rows, scratch):
    cache, spec = cache_of(engine.key, scratch), engine.spec
    files = {file_hash(Path(row["file"])): Path(row["file"]) for row in rows}
    missing = sorted(cache.missing(files))
    squares = (spec.pixels(decode(files[key].read_bytes(), spec.bound, spec.rendering)) for key in missing)
    cache.add(zip(missing, engine.run_all(squares), strict=True))
    return np.array(list(cache.read(file_hash(Path(row["file"])) for row in rows)), np.float32)


def score(name, rows, embeddings):
    """The mean of accuracy and macro-F1. cifar-tail's test split has as many of each class, so they weigh the same."""
    codes = np.unique([row["label"] for row in rows], return_inverse=True)[1]
    fitted = fit(embeddings, codes, [row.get("group") or row["file"] for row in rows], pooled=POOLED)
    guesses, sizes = fitted.answers(np.arange(len(rows))).probabilities.argmax(1), Counter(codes)
    weights = np.array([1 / sizes[code] if name == "cifar-tail" else 1 for code in codes])
    return mean_score(fitted.task.metrics(codes, guesses, weights))


def main(data, scratch):
    engine, samples = engine_in(scratch), {name: sample(data, name) for name in TUNED_ON.split()}
    found = {name: features(engine, rows, scratch) for name, rows in samples.items()}
    print("| Head | Mean |", " | ".join(samples), "|")
    for title, change in VARIANTS.items():
        width = POOLED if title == "Without the earlier layers" else None
        with change:
            scores = [score(name, rows, found[name][:, :width]) for name, rows in samples.items()]
        print("|", " | ".join([title, *(f"{100 * each:.1f}" for each in (fmean(scores), *scores))]), "|", flush=True)


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:]))
