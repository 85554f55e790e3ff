"""What `make bench` measures. Each contest starts from an empty folder, and returns its figures by name."""

import contextlib
import csv
import io
import json
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import choices
import cluster
import commands
import million
import screenshots
from common import metrics, read_labels, vendimia, write_labels
from measuring import bytes_in, measure, program
from mosaics import Mosaics

HERE = Path(__file__).resolve().parent
AUTOGLUON = [HERE / ".venv-autogluon/bin/python", HERE / "peers/multimodal.py"]
HEAP_TRIALS = (
    ("names", "logos"),
    ("unlisted", "logos"),
    ("hundred", "grape"),
    ("curves", "grape"),
    ("curves", "tomato"),
)
GROUP_TRIALS = (
    *(("edited", "tomato"), ("edited", "logos/Train"), ("leaves", "grape.csv"), ("raw", "logos"), ("raw", "tomato")),
    *(("burst", "grape"), ("rare", "grape"), ("rare", "logos/Train")),
)
KEPT = ("grape-quick", "grape-default")  # later contests use their workspaces
Figures = dict[str, dict[str, object]]


def _vendimia(workspace: Path, title: str, *args: object) -> dict[str, float]:
    return measure([*program(workspace), *args], workspace.parent / f"{title}.out")


def _run(workspace: Path, title: str, *options: object) -> dict[str, object]:
    measured = _vendimia(workspace, title, "run", *options, "--name", "set")
    scores = metrics(workspace, "set")
    return {**measured, "accuracy": scores["test"]["accuracy"], "winner": scores["winner"]}


def _peer(command: list[object], output: Path) -> dict[str, object]:
    return measure(command, output) | json.loads(output.read_text().splitlines()[-1])


def autogluon(table: Path, folder: Path, *, predicts: bool = False) -> Figures:
    labels = write_labels(folder / "labels.csv", read_labels(table))
    figures = {"run": _peer([*AUTOGLUON, "fit", labels, folder / "model"], folder / "fit.out")}
    if predicts:
        figures["predict"] = _peer([*AUTOGLUON, "predict", labels, folder / "model"], folder / "predict.out")
    return figures


def cold(table: Path, folder: Path, *options: str) -> Figures:
    return {"run": _run(folder / "ws", "run", table, *options)}


def quick(table: Path, folder: Path) -> Figures:
    """`quick` has AutoGluon's backbone."""
    files, figures = [row["file"] for row in read_labels(table)], cold(table, folder, "--preset", "quick")
    forward = [sys.executable, HERE / "peers/forward.py", folder / "ws", "set", len(files)]
    return figures | {
        "forward": _peer(forward, folder / "forward.out"),
        "predict": {**_vendimia(folder / "ws", "predict", "predict", "set", *files), "pictures": len(files)},
    }


def default_and_nights(table: Path, folder: Path) -> Figures:
    """A cold run, and nights that each bring 1% new pictures and push: five here, then three in fresh clones."""
    rows, workspace, remote, origin = read_labels(table), folder / "ws", folder / "remote", folder / "origin"
    figures, step = cold(table, folder / "whole"), len(rows) // 100
    random.Random(0).shuffle(rows)
    _run(workspace, "first", write_labels(folder / "labels.csv", rows[: -8 * step]))
    subprocess.run(["git", "init", "--quiet", "--bare", "--initial-branch=main", origin], check=True)
    subprocess.run(["git", "remote", "add", "origin", origin], cwd=workspace, check=True)
    subprocess.run([sys.executable, "-m", "dvc", "remote", "add", "-d", "store", remote], cwd=workspace, check=True)
    _run(workspace, "first-push")
    for night in range(1, 9):
        write_labels(folder / "labels.csv", rows[: len(rows) - (8 - night) * step])
        place, before = workspace if night <= 5 else folder / f"clone-{night}", bytes_in(remote)
        if night > 5:
            subprocess.run(["git", "clone", "--quiet", origin, place], check=True)
        figures[title := f"{'night' if night <= 5 else 'clone'} {night}"] = _run(place, f"night-{night}")
        figures[title]["uploaded_bytes"] = bytes_in(remote) - before
        if night <= 5:
            figures[f"unchanged {night}"] = _run(workspace, "unchanged")
    subprocess.run(["git", "remote", "remove", "origin"], cwd=workspace, check=True)  # or `serve` would follow it
    return figures


def scaling(table: Path, folder: Path) -> Figures:
    mosaics, figures = Mosaics(read_labels(table)), {}
    for numbers in (range(20_000), range(20_000, 200_000)):
        source = mosaics.write(folder / "pictures", numbers)
        figures[str(numbers.stop)] = _run(folder / "ws", str(numbers.stop), source, "--preset", "quick")
        shutil.rmtree(folder / "ws")
    return figures


def study(table: Path, folder: Path, *options: str) -> Figures:
    figures = cold(table, folder, *options)
    lines = metrics(folder / "ws", "set")["candidates"].items()
    return figures | {key: {split: line[split]["accuracy"] for split in ("val", "test")} for key, line in lines}


def _printed(folder: Path, *words: object) -> Figures:
    with contextlib.chdir(HERE.parent):
        measure([sys.executable, *words], folder / "trial.out")
    return {"printed": {"lines": (folder / "trial.out").read_text().splitlines()}}


def script(name: str, *args: object) -> Callable[[Path], Figures]:
    """One of the trials that print their own lines. SCRATCH stands for the contest's folder."""
    return lambda folder: _printed(folder, HERE / f"{name}.py", *(folder if arg == "SCRATCH" else arg for arg in args))


def tests(*args: str) -> Callable[[Path], Figures]:
    """Tests that print a figure."""
    return lambda folder: _printed(folder, "-m", "pytest", "-q", "-s", "--basetemp", folder / "tests", *args)


def loop(trained: Path, field: Path, folder: Path) -> Figures:
    workspace = shutil.copytree(trained, folder / "ws", symlinks=True)
    return _printed(folder, "-m", "tests.drills.test_loop", workspace, "set", field)


def with_splits(pictures: Path, scratch: Path) -> Path:
    """Class folders as a label table with Vendimia's split, so that a peer gets the same."""
    if not (table := scratch / f"{pictures.name}.csv").exists():
        vendimia(workspace := scratch / f"{pictures.name}-split", "run", pictures, "--name", "set", "--preset", "quick")
        rows = [
            row for row in csv.DictReader(io.StringIO(vendimia(workspace, "manifest", "set"))) if row["status"] == "ok"
        ]
        columns = ("label", "group", "split")
        write_labels(table, [{"file": str(pictures / row["file"]), **{k: row[k] for k in columns}} for row in rows])
    return table


def all_of(data: Path, scratch: Path) -> dict[str, Callable[[Path], Figures]]:
    """In the order in which they run. A few use the workspace that an earlier one left."""
    grape, logos, field = data / "grape.csv", data / "logos.csv", data / "field-grape"
    trained = scratch / "grape-default/whole/ws"

    def on_tomato(contest: Callable[..., Figures], *options: str) -> Callable[[Path], Figures]:
        return lambda folder: contest(with_splits(data / "tomato", scratch), folder, *options)

    def on(table: Path, contest: Callable[..., Figures], *options: str) -> Callable[[Path], Figures]:
        return lambda folder: contest(table, folder, *options)

    def sharing_features(contest: Callable[[Path], Figures]) -> Callable[[Path], Figures]:
        """For a contest that times no run. It may also download the weights that only it needs."""
        return mock.patch.dict(os.environ, VENDIMIA_CACHE=str(scratch / "cache"), HF_HUB_OFFLINE="0")(contest)

    timed = {
        "grape-autogluon": partial(autogluon, grape, predicts=True),
        "grape-quick": on(grape, quick),
        "logos-autogluon": on(logos, autogluon),
        "logos-quick": on(logos, quick),
        "tomato-autogluon": on_tomato(autogluon),
        "tomato-quick": on_tomato(quick),
        "grape-default": on(grape, default_and_nights),
        "logos-default": on(logos, default_and_nights),
        "tomato-default": on_tomato(cold),
        "tomato-best": on_tomato(cold, "--preset", "best"),
        "suite": script("suite", data, "SCRATCH", "test"),
        "cluster": on(grape, cluster.features),
        "scaling": on(grape, scaling),
        **{f"rows-{count}": partial(million.stages, grape, count) for count in (10_000, 100_000, 1_000_000)},
        "commands-100": partial(commands.time_all, grape, 100, None),
        "commands-100000": partial(commands.time_all, grape, 100_000, None),
        "commands-1000-classes": partial(commands.time_all, grape, 20_000, 1000),
    }
    others = {
        "choices": partial(choices.compare, data),
        "ablations": script("ablations", data, "SCRATCH"),
        "screenshots": lambda folder: screenshots.take(grape, data / "grape", folder, scratch),
        "study-photo": on(grape, study, "--only", "grape-cnn,resnet50", "--set", "split.by=photo"),
        "study-leaf": on(grape, study, "--only", "grape-cnn,resnet50"),
        "study-logos": on(logos, study, "--preset", "logo-study", "--only", "logo-cnn,inception-v3"),
        "oversampling": script("oversampling", grape, "SCRATCH"),
        "rates-grape": script("presets", "rates", "SCRATCH", grape),
        "rates-logos": script("presets", "rates", "SCRATCH", logos),
        "field": script("presets", "field", "SCRATCH", grape, field),
        "seeds-default": script("presets", "seeds", "SCRATCH", data / "tomato", "default"),
        "served": script("served", trained, "set", grape, data / "logos/Test"),
        "unknown-brands": script("unknown_brands", logos, "SCRATCH"),
        "flipped-labels": script("flipped_labels", grape, "SCRATCH", "--preset", "quick"),
        "server-speed-quick": script("serving", "speed", scratch / "grape-quick/ws", "set", data / "grape"),
        **{
            f"server-{trial}": script("serving", trial, scratch / "grape-default/ws", "set", data / "grape")
            for trial in ("speed", "switches", "soak")
        },
        "server-drift": script("serving", "drift", trained, "set", data / "grape", field),
        "loop": partial(loop, trained, field),
        "gate": tests("tests/evaluation/test_gate.py", "-k", "share_of_challengers or a_year"),
        "year": lambda folder: _printed(folder, "-m", "tests.year", logos, data / "tomato", folder, "365", "2"),
        "sorting-memory": tests("tests/drills/test_faults.py", "-m", "drill", "-k", "sorting_ten_times"),
        "kills": tests("tests/drills/test_kills.py", "-m", "drill"),
        **{f"heap-{trial}-{source}": script("heaps", trial, "SCRATCH", data / source) for trial, source in HEAP_TRIALS},
        "review-page": script("review_page", "SCRATCH", data / "grape"),
        **{
            f"{trial}-{Path(source).stem.lower()}": script("honest_scores", trial, "SCRATCH", data / source)
            for trial, source in GROUP_TRIALS
        },
    }
    return timed | {name: sharing_features(contest) for name, contest in others.items()}
