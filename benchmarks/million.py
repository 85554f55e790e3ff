"""The real stages from grouping to selection, on generated rows: fingerprints and features without pictures.

Each of 20,000 kinds of picture has one of ten labels, so the head's accuracy depends on how many kinds it can hold.
One picture in fifty is a near-copy of the one before.
"""

import hashlib
import io
import shutil
from pathlib import Path

import numpy as np
from common import metrics, read_labels, vendimia, write_labels
from measuring import measure, program
from PIL import Image

import vendimia as library
from vendimia.data import shards
from vendimia.data.records import SourceFile
from vendimia.features.extraction import cache_of
from vendimia.images.keypoints import CORNER, keypoints
from vendimia.layout import Workspace
from vendimia.tables import write_rows

KINDS, LABELS, LATENT, PER_SHARD = 20_000, 10, 48, 256
STAGES = (("group",), ("split",), ("oversample",), ("race",), ("train", "mobilenet"), ("select",))


def generate(workspace: Workspace, table: Path, count: int) -> None:
    """Replace a small run's files, shards and features."""
    rows = [row | {"group": "", "split": ""} for row in read_labels(table)[::16]]
    vendimia(workspace.root, "run", write_labels(workspace.root.parent / "set.csv", rows), "--preset", "quick")
    model, paths, rng = library.load("set", workspace.root), workspace.dataset("set"), np.random.default_rng(0)
    sketches = [keypoints(Image.open(row["file"])) for row in rows]
    corners = np.concatenate([np.frombuffer(each, CORNER, each[0], 1) for each in sketches])
    grey = sketches[0][1 + sketches[0][0] * CORNER.itemsize :]
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "PNG")
    kinds = rng.normal(size=(KINDS, LATENT))
    mixing = rng.normal(size=(LATENT, model.bundle.centres.values.shape[1])).astype(np.float32)
    shutil.rmtree(paths.shards)
    paths.shards.mkdir()
    paths.ledger.unlink()
    files = []
    for start in range(0, count, PER_SHARD):
        numbers, stored = range(start, min(count, start + PER_SHARD)), []
        # A few kinds are common and most are rare.
        kind = (KINDS * rng.random(len(numbers)) ** 3).astype(int)
        drawn = corners[rng.integers(0, len(corners), (len(numbers), 100))]
        noisy = drawn["descriptor"] + 12 * rng.standard_normal(drawn["descriptor"].shape, np.float32)
        drawn["descriptor"] = 127 * noisy / np.linalg.norm(noisy, axis=2, keepdims=True)
        drawn["angle"] = rng.integers(0, 256, drawn.shape)
        for row, number in enumerate(numbers):
            content = hashlib.sha256(str(number).encode()).hexdigest()
            prints = {"dhash": rng.bytes(32), "thumbnail": rng.bytes(24 * 24 * 3), "image": image.getvalue()}
            prints |= {"keypoints": bytes([100]) + drawn[row].tobytes() + grey, "problem": ""}
            if row % 50 == 49:
                prints, kind[row] = stored[-1], kind[row - 1]
            stored.append(prints | {"hash": content})
            label = f"class-{kind[row] % LABELS}"
            files.append(SourceFile(file=f"{label}/IMG_{number}.jpg", hash=content, label=label))
        (paths.shards / f"{stored[0]['hash'][:20]}-00000000.parquet").write_bytes(shards.serialised(stored))
        features = (kinds[kind] + 0.5 * rng.normal(size=(len(kind), LATENT))).astype(np.float32) @ mixing
        hashes = [each["hash"] for each in stored]
        cache_of(model.first.engine.key, workspace.cache).add(zip(hashes, features.astype(np.float16), strict=True))
    write_rows(paths.files, files)


def stages(table: Path, count: int, folder: Path) -> dict[str, dict[str, float]]:
    generate(workspace := Workspace.at(folder / "ws"), table, count)
    figures = {
        stage: measure([*program(workspace.root), "stage", stage, "set", *more], folder / f"{stage}.out")
        for stage, *more in STAGES
    }
    figures["train"]["accuracy"] = metrics(workspace.root, "set")["test"]["accuracy"]
    return figures
