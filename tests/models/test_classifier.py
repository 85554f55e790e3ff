import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import vendimia
from tests import bench, opencv
from tests.jobs import SCRATCH, examples_of, train
from vendimia.data.shards import Pictures
from vendimia.data.synthetic import draw_leaf
from vendimia.errors import UserError
from vendimia.evaluation.metrics import Outcome
from vendimia.images.decode import decode
from vendimia.models import export, networks
from vendimia.models.classifier import Classifier
from vendimia.models.engine import TRUNK, WEIGHTS
from vendimia.tables import read_rows
from vendimia.training import assembly, regression, weights

TUNED_VIT = {
    "architecture": "vit_tiny_patch16_224",
    "size": 32,
    "recipe": "finetune",
    "unfreeze": 7,
    "views": 0,
    "epochs": 1,
}


@pytest.fixture(scope="module")
def model(trained):
    return vendimia.load("leaves", workspace=trained.root)


def test_paths_bytes_and_pil_images_agree_alone_or_in_a_batch(model, tmp_path):
    leaf, exif = draw_leaf("mildew", 900), Image.Exif()
    exif[0x0112] = 6
    leaf.transpose(Image.Transpose.ROTATE_90).save(path := tmp_path / "sideways", "PNG", exif=exif)
    [alone] = model.predict(leaf)
    assert alone.label == "mildew"
    for each in model.predict([path, str(path), path.read_bytes(), Image.open(path)]):
        assert each.probabilities == pytest.approx(alone.probabilities, abs=1e-9)


def test_an_unreadable_file_gets_no_label_and_shifts_nothing(model, leaves):
    results = model.predict([b"", leaves / "rot/leaf-0001.jpg", "missing.jpg", leaves / "mildew/leaf-0001.jpg"])
    assert [(r.label, r.reason) for r in results[::2]] == [("", "empty file"), ("", "no such file")]
    assert [r.label for r in results[1::2]] == ["rot", "mildew"]


def test_what_is_unlike_anything_in_training_is_unsure_but_still_gets_a_guess(model):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
    for result in model.predict([noise, Image.new("RGB", (50, 50), "blue")]):
        assert (result.status, result.label in model.classes) == ("unsure", True)
        assert "unlike" in result.reason


def test_predicting_from_many_threads_leaves_the_hosts_blas_as_it_was(trained):
    script = """
import sys, vendimia
from concurrent.futures import ThreadPoolExecutor
from PIL import Image
from threadpoolctl import threadpool_info, threadpool_limits

models = [vendimia.load("leaves", sys.argv[1]) for _ in range(2)]
with ThreadPoolExecutor(1) as pool:  # threadpoolctl lets no other thread change a limit while its setter lives
    pool.submit(threadpool_limits, 3, "blas").result()
seen = set()
with ThreadPoolExecutor(8) as pool:
    for _ in range(40):
        list(pool.map(lambda turn: models[turn % 2].predict(Image.new("RGB", (32, 32))), range(16)))
        seen |= {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}
print(seen)
"""
    assert bench.command(sys.executable, "-c", script, trained.root).stdout == "{3}\n"


def test_predict_imports_nothing_heavy_and_writes_nothing(workspace, leaves, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    shutil.rmtree(workspace.state)
    before, homes = files(), {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    done = bench.vendimia(workspace, "predict", "leaves@1", leaves / "healthy", PYTHONPROFILEIMPORTTIME="1", **homes)
    assert done.stdout.startswith("file,label,confidence,status\n")
    assert len(bench.rows(done.stdout)) == bench.LEAVES["healthy"]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert not {"prefect", "pyspark", "torch", "timm", "dvc"} & imported
    assert files() == before


def test_a_bundle_answers_the_same_after_the_code_that_made_it_changes(trained, tmp_path, monkeypatch):
    settings = {"architecture": "test_vit", "pretrained": False, "size": 64, "pooling": "both"}
    monkeypatch.setattr(regression, "WIDTH", 2.0)
    monkeypatch.setattr(assembly, "MAX_EMBEDDING", 32)
    monkeypatch.setattr(weights, "BOUND", 60 * 60)
    monkeypatch.setattr(weights, "MAX_ASPECT", 1)
    monkeypatch.setitem(networks.POOLINGS, "both", lambda *args: None)
    train(trained, tmp_path, **settings)
    monkeypatch.undo()
    shutil.rmtree(tmp_path / "cache")

    model, leaf = Classifier(tmp_path / "out/bundle"), draw_leaf("rot", 1, 300)
    assert model.bundle.tensors["kernel.width"] == 2
    wide = leaf.resize((300, 100))
    bounded = wide.resize((103, 34), Image.Resampling.BICUBIC, reducing_gap=3)
    squeezed = np.asarray(bounded.resize((64, 64), Image.Resampling.BICUBIC))

    def confidences(squares):
        return model.model.score(squares, lambda network, some: map(network.engine.run, some)).confidence.tolist()

    assert [each.confidence for each in model.predict(wide)] == confidences([squeezed])
    scored, pictures = (
        read_rows(tmp_path / "out/outcomes.parquet", Outcome),
        Pictures.at(trained.dataset("leaves").shards),
    )
    scored = [each for each in scored if not each.cross_validated]
    squares = [model.first.engine.spec.pixels(pictures[each.hash]) for each in scored]
    assert confidences(squares) == pytest.approx([each.confidence for each in scored])


@pytest.mark.parametrize(
    "settings",
    [{}, {"precision": "int8"}, {"precision": "int8", **TUNED_VIT}],
    ids=["fp32", "int8", "tuned"],
)
def test_a_frozen_backbone_is_stored_once_and_alike_in_every_version(trained, tmp_path, settings):
    settings = {"architecture": "test_vit", "pretrained": False, "size": 64, **settings}
    first = train(trained, tmp_path / "first", **settings).bundle
    second = train(trained, tmp_path / "second", examples=examples_of(trained)[3:], **settings).bundle
    assert first.identity != second.identity
    assert [first.read(name) for name in (TRUNK, WEIGHTS)] == [second.read(name) for name in (TRUNK, WEIGHTS)]
    graph = onnx.load(first.files[TRUNK], load_external_data=False).graph
    assert max(len(tensor.raw_data) for tensor in graph.initializer) < 1024
    [start] = (tmp_path / "first/cache/weights").glob("*.safetensors")
    assert (len(first.read(WEIGHTS)) < 0.7 * start.stat().st_size) == ("precision" in settings)


def test_a_bundle_holds_no_pickle_and_a_damaged_or_newer_one_is_refused(trained, tmp_path):
    folder = shutil.copytree(trained.dataset("leaves").model, tmp_path / "bundle", copy_function=shutil.copyfile)
    assert {path.suffix for path in folder.iterdir()} == {".json", ".onnx", ".safetensors"}
    for path in set(folder.iterdir()) - {folder / "bundle.json"}:
        whole = path.read_bytes()
        for broken in (b"cut", whole[:-999] + bytes(999)):
            path.write_bytes(broken)
            with pytest.raises(UserError, match="damaged"):
                Classifier(folder, tmp_path)
        path.write_bytes(whole)
    (folder / "bundle.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(UserError, match="upgrade Vendimia"):
        Classifier(folder, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        SCRATCH,
        {"architecture": "test_vit", "pretrained": False, "size": 64, "precision": "int8", "fit": "crop"},
        {**SCRATCH, "recipe": "finetune", "pretrained": False, "unfreeze": 2, "views": 0, "head": "hidden"},
    ],
    ids=["scratch", "int8", "tuned"],
)
def test_the_manuals_snippet_runs_the_export_to_the_same_answers(trained, leaves, tmp_path, monkeypatch, settings):
    model = train(trained, tmp_path, **settings)
    export.export(model, tmp_path / "grape.onnx")
    monkeypatch.chdir(tmp_path)
    draw_leaf("rot", 1, 1100).resize((1100, 700)).save("leaf.jpg")
    cut_out = draw_leaf("mildew", 1).convert("RGBA")
    cut_out.putalpha(cut_out.convert("L").point(lambda value: 255 * (value > 200)))
    cut_out.save("cut-out.png")
    snippet = {}
    exec(
        re.search(r"```python\n(import json.*?)```", (bench.ROOT / "docs/predicting.md").read_text(), re.S)[1], snippet
    )
    files = [*sorted(leaves.glob("*/*"))[::3], "leaf.jpg", "cut-out.png"]
    labels, confidences, doubts = zip(*map(snippet["classify"], files), strict=True)
    expected, is_rounded = model.predict(files), "precision" in settings  # int8 amplifies a pixel's last bit
    assert list(labels) == [each.label for each in expected]
    assert confidences == pytest.approx([each.confidence for each in expected], abs=0.05 if is_rounded else 2e-3)
    if is_rounded:  # so the flags are compared on the very squares that `predict` makes
        spec = model.first.engine.spec
        squares = np.stack([spec.pixels(decode(Path(file).read_bytes())) for file in files])
        doubts = snippet["session"].run(None, {"pixels": squares})[1]
    assert list(doubts) == [each.status == "unsure" for each in expected]

    pair = np.stack([np.asarray(Image.open(file)) for file in (files[0], files[-3])])
    probabilities, unsure = snippet["session"].run(None, {"pixels": pair})
    assert (probabilities.max(1).tolist(), unsure.shape) == (pytest.approx([confidences[0], confidences[-3]]), (2,))
    if not is_rounded:
        photos = [draw_leaf(label, 2).resize((512, 384)) for label in bench.LEAVES]
        opencv.assert_answers_as_onnx_runtime(tmp_path / "grape.onnx", photos)


def test_an_export_that_disagrees_with_pytorch_is_not_written(model, tmp_path, monkeypatch):
    gap = export._gap
    monkeypatch.setattr(export, "_gap", lambda graph, inputs, expected: gap(graph, inputs[::-1], expected))
    with pytest.raises(UserError, match="was not written"):
        export.export(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
