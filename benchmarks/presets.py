"""Trials of the presets. Each prints its lines of docs/results.md.

Usage: python benchmarks/presets.py TRIAL SCRATCH INPUT...

    rates labels.csv          `predict` on the test files: `default`, its broad network alone, and `quick`
    field labels.csv FOLDER   on photos from elsewhere, before and after 20 of them join the source; three draws
    seeds FOLDER PRESET       the scores with five seeds
"""

import os
import random
import sys
import time
from pathlib import Path
from statistics import fmean

from common import metrics, pictures, predict, read_labels, vendimia, write_labels

from vendimia import load
from vendimia.images.decode import decode
from vendimia.parallel import ordered_map


def summary(workspace, name, rows):
    answers = list(zip(rows, predict(workspace, name, rows), strict=True))
    filed = [row["label"] == answer["label"] for row, answer in answers if answer["status"] == "ok"]
    right = fmean(row["label"] == answer["label"] for row, answer in answers)
    return f"{right:.1%} right; {len(filed)} of {len(rows)} ok, and {sum(filed)} of those right"


def scores(workspace, name):
    test = (found := metrics(workspace, name))["test"]
    return (
        f"{found['winner']}: {test['accuracy']:.1%} of {test['pictures']} right; {1 - test['unsure']:.1%} ok, and "
        f"{test.get('error_when_ok') or 0:.1%} of those wrong; the screen answers {test['screened']:.0%}; "
        f"calibration error {test['calibration_error']:.3f}"
    )


def rates(scratch, table):
    files = [row["file"] for row in read_labels(Path(table)) if row["split"] == "test"]
    for preset in ("quick", "default"):
        vendimia(scratch / "ws", "run", table, "--name", preset, "--preset", preset)
        print(scores(scratch / "ws", preset), flush=True)
    quick, default = (load(preset, scratch / "ws") for preset in ("quick", "default"))
    engine = default.model.networks[-1].engine
    spec = engine.spec

    def alone(file):
        return engine.run(spec.pixels(decode(Path(file).read_bytes(), spec.bound, spec.rendering)))

    contestants = {
        "quick": lambda: quick.predict(files),
        "default": lambda: default.predict(files),
        "the broad network alone": lambda: list(ordered_map(alone, files)),
        "quick, whole command": lambda: vendimia(scratch / "ws", "predict", "quick", *files),
        "default, whole command": lambda: vendimia(scratch / "ws", "predict", "default", *files),
    }
    for title, work in contestants.items():
        started = time.perf_counter()
        work()
        print(f"{title}: {len(files) / (time.perf_counter() - started):.1f} pictures a second", flush=True)


def field(scratch, table, folder):
    lab, outdoors = read_labels(Path(table)), pictures(Path(folder).resolve())
    for draw in range(3):
        workspace, source = scratch / f"ws{draw}", write_labels(scratch / "field.csv", lab)
        vendimia(workspace, "run", source)
        print("before:", summary(workspace, "field", outdoors), flush=True)
        shuffled = random.Random(draw).sample(outdoors, len(outdoors))
        write_labels(source, lab + [row | {"group": "", "split": ""} for row in shuffled[:20]])
        vendimia(workspace, "run")
        print(f"after, {load('field', workspace).version}:", summary(workspace, "field", shuffled[20:]), flush=True)


def seeds(scratch, folder, preset):
    accuracies = []
    for seed in range(5):
        workspace = scratch / f"{preset}{seed}"
        vendimia(workspace, "run", folder, "--name", "set", "--preset", preset, "--set", f"seed={seed}")
        accuracies.append([metrics(workspace, "set")[split]["accuracy"] for split in ("val", "test")])
        print(f"seed {seed}, {scores(workspace, 'set')}", flush=True)
    print("mean on validation and on test:", *(f"{fmean(each):.1%}" for each in zip(*accuracies, strict=True)))


if __name__ == "__main__":
    trial, place, *inputs = sys.argv[1:]
    os.environ.setdefault("VENDIMIA_CACHE", str(Path(place).resolve() / "cache"))
    {each.__name__: each for each in (rates, field, seeds)}[trial](Path(place).resolve(), *inputs)
