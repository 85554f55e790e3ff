"""A known output for each version number in cache_keys.py.

If one fails, the code now gives another result: raise that number, and record the new output under it.
"""

import hashlib
import io
import zipfile
from dataclasses import astuple, replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from PIL import Image

from tests.scenes import scene
from vendimia import cache_keys
from vendimia.config.schema import Candidate, Filter
from vendimia.data.records import Example
from vendimia.data.shards import Pictures, shard_of
from vendimia.evaluation.metrics import Outcome
from vendimia.features.augment import augmentation
from vendimia.images.decode import decode
from vendimia.images.keypoints import keypoints
from vendimia.images.matching import match
from vendimia.models.classifier import Classifier
from vendimia.models.engine import Engine
from vendimia.models.graph_cache import graph_files
from vendimia.tables import read_rows
from vendimia.training import job as jobs
from vendimia.training.cost import measure
from vendimia.training.recipes import Job
from vendimia.training.weights import spec_of, starting_weights

CNN = Candidate(architecture="logo-cnn", pretrained=False, size=32)
BACKBONES = [
    CNN,
    Candidate(architecture="resnet10t", pretrained=False, size=32, pooling="stages", fit="crop"),
    Candidate(architecture="test_vit", pretrained=False, size=64, pooling="both"),
]
KNOWN = {
    ("shards", 3): [104.35, -83.664, 103.67, -8.9619, 175.51, -62.159, 176.72, 39.474],
    ("squares", 1): [107.35, -41.536, 107.3, 6.5364],
    ("views", 1): [150.23, 100.71],
    ("weights", 1): [0.033079, 0.010419],
    ("features", 2): [0.068329, -0.040692, 0.1082, -0.31632, 0.73942, 0.50484],
    ("links", 1): [1, -1],
    ("costs", 1): [0.0056033, 0.0, 0.0, 28672.0, 0.0, 23584.0],
    ("models", 5): [0.49749, 0.91688, 0.72837, 0.90748, 0.0, 0.030552, 0.5071, 0.72837, 0.90748, 0.0],
}


def picture(seed=0, size=(60, 40), mode="RGB"):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 6, len(mode)), np.uint8)
    coarse[..., seed % 2] //= 3
    buffer = io.BytesIO()
    Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR).save(buffer, "PNG")
    return buffer.getvalue()


def shard(pictures):
    with zipfile.ZipFile(pack := io.BytesIO(), "w") as archive:
        for data in pictures:
            archive.writestr(hashlib.sha256(data).hexdigest(), data)
    return shard_of(pack.getvalue())


def summary(values):
    """Two numbers that a change of scale, order or position moves."""
    values = np.asarray(values, float).ravel()
    weights = np.random.default_rng(0).normal(size=len(values))
    return [np.abs(values).mean(), values @ weights / len(values) ** 0.5]


def shards(folder):
    numbers = []
    for row in pq.read_table(io.BytesIO(shard([picture(size=(900, 500)), picture(mode="RGBA")]))).to_pylist():
        numbers += [*summary(list(row["dhash"] + row["thumbnail"])), *summary(decode(row["image"]))]
    return numbers


def squares(folder):
    return [n for each in BACKBONES[:2] for n in summary(spec_of(each).square(decode(picture(size=(90, 30)))))]


def views(folder):
    return summary(augmentation(0, "picture", 1)(np.asarray(decode(picture()))))


def weights(folder):
    tensors = safetensors.numpy.load_file(starting_weights(CNN, 0, folder, folder).path())
    return summary(np.concatenate([value.ravel() for _, value in sorted(tensors.items())]))


def features(folder):
    numbers = []
    for candidate in BACKBONES:
        spec = spec_of(candidate, [Filter(name="gaussian")])
        files = graph_files(spec, starting_weights(candidate, 0, folder, folder), {}, folder)
        engine = Engine(spec, lambda name, files=files: files[name].read_bytes())
        numbers += summary(engine.run_trunk(spec.pixels(decode(picture()))))
    return numbers


def links(folder):
    first, second = (scene(seed) for seed in (0, 1))
    found = [match(keypoints(first), keypoints(each)) for each in (first.rotate(20), second)]
    return [each.points > 18 if each else -1 for each in found]


def costs(folder):
    return list(astuple(measure(spec_of(CNN), folder)))


def models(folder):
    pictures = [picture(seed) for seed in range(24)]
    (folder / "a.parquet").write_bytes(shard(pictures))
    examples = [
        Example(hash=hashlib.sha256(b).hexdigest(), label="ab"[n % 2], group=str(n), split=split, repeats=1)
        for n, (b, split) in enumerate(zip(pictures, ["train"] * 14 + ["val"] * 6 + ["test"] * 4, strict=True))
    ]
    numbers = []
    # No dropout, whose masks PyTorch may draw in another way on another maker's processor.
    hidden = CNN.model_copy(update={"head": "hidden", "epochs": 2, "batch_size": 14, "dropout": 0})
    for number, candidate in enumerate([CNN, hidden]):
        start, output = starting_weights(candidate, 0, folder, folder), folder / str(number)
        inputs = {"examples": examples, "pictures": Pictures.at(folder), "start": start, "cache": folder}
        jobs.train(Job(title="job", candidate=candidate, seed=0, filters=[], **inputs), str(folder), output)
        tensors = Classifier(output / "bundle", folder).bundle.tensors
        numbers.append(summary(tensors["dense.1.weight" if number else "kernel.weights"])[0])
        outcomes = read_rows(output / "outcomes.parquet", Outcome)
        numbers += [
            summary([getattr(each, key) for each in outcomes])[0]
            for key in ("confidence", "support", "similarity", "suspicion")
        ]
    return numbers


@pytest.mark.parametrize("kind", cache_keys.CACHED)
def test_the_output_is_the_one_known_for_its_number(kind, tmp_path):
    output = globals()[kind](tmp_path)
    assert output == pytest.approx(KNOWN[kind, cache_keys.CACHED[kind].number], rel=5e-3, abs=1e-4)


def test_a_new_number_outdates_what_is_made_from_it_and_nothing_else(monkeypatch):
    before = {kind: cache_keys.version_of(kind) for kind in cache_keys.CACHED}
    monkeypatch.setitem(cache_keys.CACHED, "squares", replace(cache_keys.CACHED["squares"], number=0))
    changed = {kind for kind, version in before.items() if cache_keys.version_of(kind) != version}
    assert changed == {"squares", "features", "links", "costs", "models"}
