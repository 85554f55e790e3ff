"""Backbones, resumed runs and whole training jobs."""

import multiprocessing
import time

import numpy as np
import pytest
import torch

from tests.jobs import SCRATCH, examples_of, make_job, train
from vendimia import machine, progress
from vendimia.errors import UserError
from vendimia.evaluation import screening
from vendimia.evaluation.metrics import Outcome
from vendimia.files import read_json
from vendimia.models import networks
from vendimia.models.classifier import Classifier
from vendimia.models.engine import Engine
from vendimia.models.gpu_engine import TorchEngine
from vendimia.models.graph_cache import graph_files
from vendimia.tables import read_rows
from vendimia.training.batches import Row
from vendimia.training.checkpoints import Checkpoint
from vendimia.training.tuning import _body_and_batches, tune

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
VIT = {"architecture": "test_vit", "pretrained": False, "size": 64}
CNN = {"architecture": "resnet10t", "pretrained": False, "size": 32}
TUNED = {"recipe": "finetune", "views": 1, "unfreeze": 4, "epochs": 2, "batch_size": 16}
LEARNER = {**SCRATCH, "augment": False, "learning_rate": 0.002}


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [(VIT, 0.002), ({**CNN, **TUNED}, 0.002), ({**VIT, "precision": "int8"}, 0.04)],
    ids=["transformer", "cut-cnn", "int8"],
)
def test_the_gpus_engine_agrees_with_the_cpus(card, drawn, tmp_path, settings, tolerance):
    job = make_job(drawn, tmp_path, **settings)
    pixels = [job.spec.pixels(job.pictures[example.hash]) for example in job.examples[: TorchEngine.BATCH + 3]]
    weights = networks.restore(job.spec, job.start.path()).state_dict()
    last = list(weights)[-5:] if job.spec.tail_layers else []
    tuned = {key: 2 * weights[key].numpy() for key in last if key.endswith(".weight")}
    files = {name: path.read_bytes() for name, path in graph_files(job.spec, job.start, tuned, job.cache).items()}
    engines = Engine(job.spec, files.get), TorchEngine(job.spec, files.get, tuned)
    expected, found = (np.array(list(e.features(e.activations(lambda p: p, pixels))), float) for e in engines)
    assert {weight.device.type for weight in engines[1]._halves.parameters()} == {card}
    errors = np.linalg.norm((found - expected).reshape(len(pixels), -1), axis=1)
    assert (errors < tolerance * np.linalg.norm(expected.reshape(len(pixels), -1), axis=1)).all()


@pytest.mark.parametrize("optimizer", ["adamw", "momentum"])
@pytest.mark.parametrize(("first", "then"), [(BF16, FP16), (FP32, FP16), (FP16, BF16), (FP16, FP32)], ids=str)
def test_a_run_resumes_on_another_kind_of_device(drawn, tmp_path, train_in, first, then, optimizer):
    job = make_job(drawn, tmp_path, **{**LEARNER, "size": 16, "optimizer": optimizer})
    checkpoint = Checkpoint(str(tmp_path / "checkpoint"))

    def interrupt(event):
        if "epoch 2" in event.text:
            raise KeyboardInterrupt

    train_in(first)
    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        tune(job, checkpoint, tmp_path / "weights")
    before = checkpoint.load()
    train_in(then)
    curves = tune(job, checkpoint, tmp_path / "weights").curves
    after = checkpoint.load()
    assert curves[: len(before["curves"])] == before["curves"]
    losses = [point["loss"] for point in curves if point["split"] == "train"]
    assert losses[-1] < losses[0]
    assert bool(after["scaler"]) == (then == FP16)
    if optimizer == "adamw":  # a fresh one would have made at most the 12 steps of two epochs
        assert after["optimizer"]["state"][0]["step"] > 12


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({**LEARNER, "epochs": 8}, FP16),
        ({**VIT, "precision": "int8"}, BF16),
        ({**VIT, **TUNED, "architecture": "vit_tiny_patch16_224", "size": 32, "precision": "int8"}, BF16),
        ({**CNN, **TUNED, "head": "kernel", "members": {"screen": CNN, "partner": VIT}}, BF16),
    ],
    ids=["scratch", "frozen-int8", "tuned-int8", "cascade"],
)
def test_a_whole_job_reports_what_the_cpu_predictor_gives(
    card, drawn, tmp_path, train_in, monkeypatch, settings, dtype
):
    monkeypatch.setattr(screening, "MIN_PICTURES", 0)
    train_in(dtype if card == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False) else FP16)
    model = train(drawn, tmp_path, **settings)
    assert model.bundle.card.backbone.precision == settings.get("precision", "fp32")
    assert (model.bundle.card.lineage["machine"]["device"] == "cpu") == (card == "cpu")
    reported = [each for each in read_rows(tmp_path / "out/outcomes.parquet", Outcome) if each.split != "train"]
    predicted = model.predict([drawn.root / each.hash for each in reported])
    assert [(p.label, p.status == "unsure") for p in predicted] == [(o.predicted, o.unsure) for o in reported]
    assert [p.confidence for p in predicted] == pytest.approx([o.confidence for o in reported], abs=1e-5)
    if settings.get("recipe") == "scratch":  # the others' frozen layers are random
        assert np.mean([each.predicted == each.label for each in reported]) > 0.8


def test_the_gpu_takes_the_training_pictures_and_the_rate_is_the_cpu_predictors(drawn, tmp_path, train_in, monkeypatch):
    run_trunk, activations, on_gpu = Engine.run_trunk, TorchEngine.activations, []
    monkeypatch.setattr(Engine, "run_trunk", lambda *args: time.sleep(0.02) or run_trunk(*args))
    monkeypatch.setattr(
        TorchEngine, "activations", lambda self, load, items: on_gpu.extend(items) or activations(self, load, items)
    )
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    train_in(FP16)
    job = make_job(drawn, tmp_path, architecture="logo-cnn", pretrained=False, size=16)
    train(drawn, tmp_path, architecture="logo-cnn", pretrained=False, size=16)
    assert read_json(tmp_path / "out/result.json")["pictures_per_second"] <= 50
    assert sorted(on_gpu) == sorted(job.views(range(1), "train"))


def test_loader_workers_that_are_not_forked_get_the_same_batches(drawn, tmp_path, train_in):
    """Python 3.14 starts them by forkserver, and macOS by spawn. Both pickle the data set."""
    train_in(FP16)
    jobs = [make_job(drawn, tmp_path, **settings) for settings in (SCRATCH, {**CNN, **TUNED})]
    sources = [_body_and_batches(job, networks.restore(job.spec, job.start.path()))[1] for job in jobs]
    request = [Row(content, 0) for content, _ in jobs[0].views(range(1), "train")[:8]], 1
    with multiprocessing.get_context("forkserver").Pool(1) as worker:
        for batches in sources:
            assert np.array_equal(worker.apply(batches.inputs, request), batches.inputs(*request))


def test_a_cascade_predicts_on_the_gpu_as_on_the_cpu(card, drawn, tmp_path, train_in, monkeypatch):
    monkeypatch.setattr(screening, "MIN_PICTURES", 0)
    train_in(FP32)
    on_cpu = train(drawn, tmp_path, **CNN, members={"screen": {**CNN, "architecture": "logo-cnn"}})
    files = [*(drawn.root / each.hash for each in examples_of(drawn)), b"no picture"]
    expected = on_cpu.predict(files)
    if card == "cpu":
        with pytest.raises(UserError, match="GPU"):
            Classifier(on_cpu.bundle, gpu=True)
        monkeypatch.setattr(machine, "has_gpu", lambda: True)
    monkeypatch.setattr(Engine, "run_trunk", lambda *args: pytest.fail("the CPU's engine ran"))
    found = (on_gpu := Classifier(on_cpu.bundle, gpu=True)).predict(files)
    assert {weight.device.type for weight in on_gpu.first.engine._halves.parameters()} == {card}
    assert (found[-1].status, [each.label for each in found]) == ("unreadable", [each.label for each in expected])
    assert np.median([abs(a.confidence - b.confidence) for a, b in zip(found, expected, strict=True)]) < 0.01
