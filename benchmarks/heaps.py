"""Start from a heap and a list of names, with the truth standing in for the person.

Usage: python benchmarks/heaps.py TRIAL SCRATCH FOLDER, where each picture below FOLDER lies in its class's folder.

names     the names alone
unlisted  40 labels, with two classes left off the list; five choices
hundred   100 labels; five seeds
curves    chosen against random labels, and the estimate's interval; five seeds and twenty
"""

import csv
import hashlib
import io
import itertools
import random
import shutil
import sys
from pathlib import Path
from statistics import fmean

from common import Row, vendimia, write_labels

from vendimia.data.records import NONE
from vendimia.labelling.sitting import Answer, Sitting
from vendimia.layout import Workspace

BATCH, SEEDS = 20, range(5)
MARKS = (20, 40, 60, 80, 100, 120, 160, 200)


class Heap:
    def __init__(self, folder: Path, scratch: Path) -> None:
        """The pictures in one folder, under names that give nothing away."""
        self.folder, self.scratch, self.truth = scratch / f"{folder.name}-heap", scratch, {}
        self.folder.mkdir(parents=True, exist_ok=True)
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            name = hashlib.sha256(file.read_bytes()).hexdigest()
            shutil.copyfile(file, self.folder / name)
            self.truth[name] = file.parent.name
        self.classes = sorted(set(self.truth.values()))

    def start(self, classes: list[str], seed: int = 0) -> Path:
        shutil.rmtree(workspace := self.scratch / "ws", ignore_errors=True)
        vendimia(
            workspace, "run", self.folder, "--name", "heap", "--classes", ",".join(classes), "--set", f"seed={seed}"
        )
        return workspace

    def label(self, workspace: Path, classes: list[str], count: int) -> None:
        for _ in range(count // BATCH):
            rows = list(csv.DictReader(io.StringIO(vendimia(workspace, "queue", "heap", "--count", BATCH))))
            for row in rows:
                row["label"] = truth if (truth := self.truth[Path(row["file"]).name]) in classes else NONE
            vendimia(workspace, "feedback", "heap", write_labels(self.scratch / "answers.csv", rows))
        vendimia(workspace, "run")

    def sort(self, workspace: Path) -> list[Row]:
        """The model's decisions on the pictures that no person labelled."""
        table = vendimia(workspace, "sort", "heap", self.folder, self.scratch / "sorted", "--dry-run")
        rows = (row for row in csv.DictReader(io.StringIO(table)) if "person" not in row["reason"])
        return [row | {"truth": self.truth[row["file"]]} for row in rows]


def show(title: str, rows: list[Row], classes: list[str]) -> None:
    listed, others = ([row for row in rows if (row["truth"] in classes) == side] for side in (True, False))
    filed = [row["label"] == row["truth"] for row in listed if row["status"] == "ok"]
    parts = [
        f"{fmean(row['label'] == row['truth'] for row in listed):.1%} right",
        f"{len(filed) / len(listed):.1%} filed",
    ]
    parts += [f"{1 - fmean(filed):.1%} of those wrong"] if filed else []
    parts += (
        [f"{fmean(row['status'] != 'ok' or row['label'] == NONE for row in others):.1%} of the others in no class"]
        if others
        else []
    )
    print(f"{title}: {', '.join(parts)}", flush=True)


def names(heap: Heap) -> None:
    show("Names alone", heap.sort(heap.start(heap.classes)), heap.classes)


def unlisted(heap: Heap) -> None:
    for seed in SEEDS:
        classes = sorted(random.Random(seed).sample(heap.classes, len(heap.classes) - 2))
        workspace, title = heap.start(classes, seed), f"Without {sorted(set(heap.classes) - set(classes))}"
        show(f"{title}, names alone", heap.sort(workspace), classes)
        heap.label(workspace, classes, 40)
        show(f"{title}, 40 labels", heap.sort(workspace), classes)


def hundred(heap: Heap) -> None:
    for seed in SEEDS:
        heap.label(workspace := heap.start(heap.classes, seed), heap.classes, 100)
        show(f"Seed {seed}", heap.sort(workspace), heap.classes)


def curve(heap: Heap, workspace: Workspace, seed: int, *, chosen: bool) -> tuple[list[float], list[bool]]:
    """Through the review page's own code. Scored on 30% of the groups, which are never offered."""
    shutil.rmtree(workspace.dataset("heap").feedback, ignore_errors=True)
    shutil.rmtree(workspace.state / "queue", ignore_errors=True)
    sitting, rng = Sitting(workspace, "heap"), random.Random(seed)
    first = sitting.guesses()
    is_held_out = {group: rng.random() < 0.3 for group in sorted({entry.group for entry in first.waiting})}
    held_out = {entry.hash for entry in first.waiting if is_held_out[entry.group]}
    sitting.skip(held_out)
    order, accuracies, holds = rng.sample(sorted(heap.truth.keys() - held_out), MARKS[-1]), [], []
    for given in range(0, MARKS[-1], BATCH):
        asked = [(offer.entry.hash, offer.picked, offer.batch) for offer in sitting.guesses().queue(BATCH)]
        asked = asked if chosen else [(key, "", "") for key in order[given : given + BATCH]]
        sitting.save([Answer(hash=key, label=heap.truth[key], picked=why, batch=batch) for key, why, batch in asked])
        if given + BATCH in MARKS:
            guesses = sitting.guesses()
            best = zip(first.waiting, guesses.fit.scores(first.pictures)[:, :-1].argmax(1), strict=True)
            right = {entry.hash: heap.truth[entry.hash] == guesses.columns[column] for entry, column in best}
            accuracies.append(fmean(right[key] for key in held_out))
            unlabelled = fmean(right[key] for key in right.keys() - {each.entry.hash for each in guesses.labelled})
            holds += [found.low <= unlabelled <= found.high] if (found := guesses.estimate()) else []
    return accuracies, holds


def curves(heap: Heap) -> None:
    workspace, chosen, drawn, holds = Workspace.at(heap.start(heap.classes)), [], [], []
    settings = workspace.params.read_text()
    for seed in range(4 * len(SEEDS)):
        workspace.params.write_text(settings.replace("seed: 0", f"seed: {seed}"))
        accuracies, held = curve(heap, workspace, seed, chosen=True)
        holds += held
        chosen.append(accuracies)
        drawn.append(curve(heap, workspace, seed, chosen=False)[0])
    print("Labels", *MARKS, sep="\t")
    for count, (title, runs) in itertools.product((len(SEEDS), len(chosen)), (("Chosen", chosen), ("Random", drawn))):
        print(f"{title}, {count} seeds", *(f"{fmean(each):.1%}" for each in zip(*runs[:count], strict=True)), sep="\t")
    print(f"The interval holds the accuracy in {sum(holds)} of {len(holds)} looks, over {4 * len(SEEDS)} seeds.")


if __name__ == "__main__":
    trial = {each.__name__: each for each in (names, unlisted, hundred, curves)}[sys.argv[1]]
    trial(Heap(Path(sys.argv[3]).resolve(), Path(sys.argv[2]).resolve()))
