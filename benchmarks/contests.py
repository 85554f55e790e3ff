"""What `make bench` measures. Each contest starts from an empty folder, and returns its figures by name."""

import json
import random
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from common import Row, metrics, read_labels, write_labels
from measuring import bytes_in, measure
from PIL import Image

HERE = Path(__file__).resolve().parent
AUTOGLUON = [HERE / ".venv-autogluon/bin/python", HERE / "peers/multimodal.py"]
Figures = dict[str, dict[str, object]]


def _vendimia(workspace: Path, title: str, *args: object) -> dict[str, float]:
    return measure([sys.executable, "-P", "-m", "vendimia", "-C", workspace, *args], workspace.parent / f"{title}.out")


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


def plain_loop(table: Path, folder: Path) -> Figures:
    for number, row in enumerate(read_labels(table)):
        link = folder / "pictures" / row["split"] / row["label"] / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(row["file"])
    return {"run": _peer([sys.executable, HERE / "peers/plain_loop.py", folder / "pictures"], folder / "loop.out")}


def cold(table: Path, folder: Path, *options: str) -> Figures:
    return {"run": _run(folder / "ws", "run", table, *options)}


def quick_and_predict(table: Path, folder: Path) -> Figures:
    """`quick` has AutoGluon's backbone."""
    files = [row["file"] for row in read_labels(table)]
    figures = cold(table, folder, "--preset", "quick")
    return figures | {
        "predict": {**_vendimia(folder / "ws", "predict", "predict", "set", *files), "pictures": len(files)}
    }


def default_and_nightly(table: Path, folder: Path) -> Figures:
    """After the cold run: one with nothing changed, then one with 1% new pictures that pushes to a DVC remote."""
    rows, workspace, remote = read_labels(table), folder / "ws", folder / "remote"
    figures = cold(write_labels(folder / "labels.csv", rows), folder)
    subprocess.run([sys.executable, "-m", "dvc", "remote", "add", "-d", "store", remote], cwd=workspace, check=True)
    _run(workspace, "first-push")
    figures["unchanged"] = _run(workspace, "unchanged")

    before = bytes_in(remote)
    rows += [_mirrored(row, folder / f"new-{n}.jpg") for n, row in enumerate(_some(rows, -(-len(rows) // 100)))]
    write_labels(folder / "labels.csv", rows)
    figures["grown"] = _run(workspace, "grown")
    data = sum(Path(row["file"]).stat().st_size for row in rows)
    figures["grown"] |= {"uploaded_bytes": bytes_in(remote) - before, "data_bytes": data}
    return figures


def _some(rows: list[Row], count: int) -> list[Row]:
    return random.Random(0).sample(rows, count)


def _mirrored(row: Row, target: Path) -> Row:
    """A new picture of the same subject, so in the same group and split. It is compressed as the original is."""
    with Image.open(row["file"]) as picture:
        mirrored = picture.convert("RGB").transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        mirrored.save(target, qtables=getattr(picture, "quantization", None))
    return row | {"file": str(target)}


def scaling(table: Path, folder: Path) -> Figures:
    """`quick` on 4,000 and on 40,000 distinct pictures: mosaics of four quarters of pictures of one class."""
    classes: dict[str, list[list[Image.Image]]] = {}
    corners = [(x, y) for x in (0, 128) for y in (0, 128)]
    for row in _some(rows := read_labels(table), min(len(rows), 2000)):
        with Image.open(row["file"]) as picture:
            square = picture.convert("RGB").resize((256, 256))
        classes.setdefault(row["label"], []).append([square.crop((x, y, x + 128, y + 128)) for x, y in corners])
    labels, draw, mosaics = [label for label, each in classes.items() for _ in each], random.Random(0), []
    for number in range(40_000):
        label, mosaic = draw.choice(labels), Image.new("RGB", (256, 256))
        for corner in corners:
            mosaic.paste(draw.choice(draw.choice(classes[label])), corner)
        (path := folder / "pictures" / str(number // 1000) / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        mosaic.save(path, quality=85)
        mosaics.append({"file": str(path), "label": label})

    def quick(count: int) -> dict[str, object]:
        source = write_labels(folder / f"{count}.csv", mosaics[:count])
        return _run(folder / f"ws-{count}", str(count), source, "--preset", "quick")

    return {"small": quick(4_000), "large": quick(40_000)}


def all_of(grape: Path, logos: Path) -> dict[str, Callable[[Path], Figures]]:
    return {
        "grape-autogluon": partial(autogluon, grape, predicts=True),
        "logos-autogluon": partial(autogluon, logos),
        "grape-plain": partial(plain_loop, grape),
        "logos-plain": partial(plain_loop, logos),
        "grape-quick": partial(quick_and_predict, grape),
        "logos-quick": lambda folder: cold(logos, folder, "--preset", "quick"),
        "grape-default": partial(default_and_nightly, grape),
        "logos-default": partial(cold, logos),
        "grape-budget": lambda folder: cold(grape, folder, "--budget", "5m"),
        "logos-budget": lambda folder: cold(logos, folder, "--budget", "5m"),
        "logos-best": lambda folder: cold(logos, folder, "--preset", "best"),
        "scaling": partial(scaling, grape),
    }
