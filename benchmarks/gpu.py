"""Training speed on a GPU: through Vendimia's input pipeline, on tensors already on the card, and in a plain loop.

Usage: python benchmarks/gpu.py [--help]

It draws its own pictures and starts from random weights, so it needs no download, and neither Prefect,
Spark nor DVC. Without a GPU it runs on the CPU, which only shows that it works.
"""

import argparse
import hashlib
import io
import json
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from peers import plain_loop
from torch import nn

from vendimia.config.schema import Candidate
from vendimia.data.shards import Pictures, shard_of
from vendimia.data.synthetic import DEMO, draw_leaf
from vendimia.machine import has_gpu
from vendimia.models import networks
from vendimia.models.task import SingleLabel
from vendimia.training.batches import PixelBatches, Row
from vendimia.training.loop import Learner, Loop
from vendimia.training.weights import spec_of

PER_CLASS = 128


def draw(folder: Path, count: int) -> list[Row]:
    """JPEGs of 256 px, as a shard and as class folders. Each is repeated, so that there are `count` rows."""
    pack, rows = io.BytesIO(), []
    with zipfile.ZipFile(pack, "w") as archive:
        for target, label in enumerate(DEMO):
            (folder / "classes" / label).mkdir(parents=True)
            for seed in range(min(PER_CLASS, count // len(DEMO))):
                draw_leaf(label, seed, 256).save(buffer := io.BytesIO(), "JPEG", quality=90)
                archive.writestr(content := hashlib.sha256(buffer.getvalue()).hexdigest(), buffer.getvalue())
                (folder / content).write_bytes(buffer.getvalue())
                rows.append(Row(content, target))
    (folder / "shard.parquet").write_bytes(shard_of(pack.getvalue()))
    repeated = [Row(rows[n % len(rows)].hash, rows[n % len(rows)].target, n) for n in range(count)]
    for row in repeated:
        (folder / "classes" / list(DEMO)[row.target] / f"{row.repeat}.jpg").symlink_to(folder / row.hash)
    return repeated


def rate(epoch: Callable[[], object], pictures: int) -> float:
    """Pictures a second in the second epoch. The first tunes kernels, compiles, and starts workers."""
    for _ in range(2):
        started = time.perf_counter()
        epoch()
        if has_gpu():
            torch.cuda.synchronize()
    return round(pictures / (time.perf_counter() - started), 1)


def ours(candidate: Candidate, folder: Path, rows: list[Row], *, compiled: bool) -> dict[str, float]:
    spec = spec_of(candidate)
    backbone = networks.build(spec)
    with torch.no_grad():
        head = nn.Linear(backbone(torch.zeros(1, 3, spec.size, spec.size)).shape[1], len(DEMO))
    layers = list(networks.last_layers(backbone, None).values())
    learner = Learner(
        body=nn.Sequential(networks.Normalise(spec), backbone),
        head=head,
        layers=layers,
        whole=True,
        task=SingleLabel([]),
    )
    batches = PixelBatches(Pictures.at(folder), spec, folder / "cache", 0, augment=True)
    batches.cache(sorted({row.hash for row in rows}), "")
    loop = Loop(learner, batches, candidate, 0, "")
    if compiled:
        loop.compiler.compile()
    fed = rate(lambda: loop.train_epoch(rows, 0), len(rows))
    batch = [part.to(loop.device) for part in loop.batches[rows[: candidate.batch_size], 0]]
    on_card = rate(lambda: [loop.step(*batch) for _ in range(len(rows) // candidate.batch_size)], len(rows))
    return {"fed": fed, "on_card": on_card, "share": round(fed / on_card, 3), "compiled": loop.compiler.is_compiled}


def plain(candidate: Candidate, folder: Path, count: int) -> float:
    torch.backends.cudnn.benchmark = False  # as PyTorch comes
    network = timm.create_model(candidate.architecture, num_classes=len(DEMO)).to(plain_loop.DEVICE)
    optimizer = torch.optim.AdamW(network.parameters(), 3e-4)
    batches = plain_loop.loader(folder / "classes", candidate.batch_size, candidate.size)
    return rate(lambda: plain_loop.train_epoch(network, optimizer, batches), count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"architecture": "resnet50", "size": 224, "batch-size": 128, "steps": 200}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="Also time it compiled.")
    options = parser.parse_args()
    candidate = Candidate(
        architecture=options.architecture, recipe="scratch", size=options.size, batch_size=options.batch_size, epochs=1
    )
    with tempfile.TemporaryDirectory() as scratch:
        rows = draw(folder := Path(scratch), options.steps * options.batch_size)
        figures = {
            "device": torch.cuda.get_device_name() if has_gpu() else "cpu",
            "plain_loop": (baseline := plain(candidate, folder, len(rows))),
        }
        for mode in ("eager", "compiled") if options.compile else ("eager",):
            measured = ours(candidate, folder, rows, compiled=mode == "compiled")
            figures[mode] = measured | {"times_plain_loop": round(measured["fed"] / baseline, 2)}
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
