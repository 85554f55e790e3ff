import json
import re
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from tests.bench import ROOT, command
from tests.jobs import SCRATCH, examples_of, make_job, train
from vendimia import progress
from vendimia.config.schema import Candidate
from vendimia.errors import UserError
from vendimia.files import read_json
from vendimia.models.spec import BackboneSpec
from vendimia.models.task import SingleLabel
from vendimia.training import batches, device, tuning
from vendimia.training.batches import Row, shuffled, steps_per_epoch
from vendimia.training.checkpoints import Checkpoint
from vendimia.training.compiling import Compiler
from vendimia.training.loop import Learner, Loop
from vendimia.training.optimizers import OPTIMIZERS, rate_factor
from vendimia.training.tuning import tune

FINETUNE = {**SCRATCH, "recipe": "finetune", "pretrained": False}


def validations(folder):
    return [point for point in read_json(folder / "out/result.json")["curves"] if point["split"] == "val"]


def small_loop(**settings):
    torch.manual_seed(0)
    body = nn.Linear(4, 4)
    learner = Learner(body=body, head=nn.Linear(4, 2), layers=[body], whole=True, task=SingleLabel([]))
    return Loop(learner, None, Candidate(**{**FINETUNE, "learning_rate": 0.05, **settings}), 0, "loop")


def batch():
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
    return inputs, (inputs[:, 0] > 0).long()


def test_the_seed_alone_decides_the_model_even_across_an_interruption(trained, tmp_path, monkeypatch):
    whole = train(trained, tmp_path / "whole", **SCRATCH).bundle
    assert train(trained, tmp_path / "other", **SCRATCH, seed=1).bundle.card.sha256 != whole.card.sha256

    def interrupt(event):
        if "epoch 3" in event.text and event.done == 2:
            raise KeyboardInterrupt

    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        train(trained, tmp_path / "broken", **SCRATCH)
    assert not (tmp_path / "broken/out").exists()
    monkeypatch.setattr(device, "loader_workers", lambda device: 2)
    events = []
    with progress.listening(events.append):
        assert train(trained, tmp_path / "broken", **SCRATCH).bundle.identity == whole.identity
    assert {event.text for event in events if "epoch" in event.text} == {"job resumes after epoch 2.", "job epoch 3/3"}


def test_the_best_epoch_is_kept_and_patience_stops_early(trained, tmp_path, monkeypatch):
    scores, states = iter([0.5, 0.9, 0.6, 0.7, 1.0]), []

    def validate(self, rows):
        states.append(self.learner.head[0].weight.detach().numpy().copy())
        return {"loss": 1.0, "accuracy": 0.5, "macro_f1": next(scores)}

    monkeypatch.setattr(Loop, "validate", validate)
    model = train(trained, tmp_path, **{**SCRATCH, "epochs": 9, "patience": 2})
    assert len(validations(tmp_path)) == 4
    assert np.array_equal(model.bundle.tensors["dense.0.weight"], states[1])


def test_a_loss_that_is_not_finite_aborts(trained, tmp_path):
    with pytest.raises(UserError, match="no longer a finite number"):
        train(trained, tmp_path, **SCRATCH, optimizer="sgd", learning_rate=1e30)
    assert not (tmp_path / "out").exists()


def test_only_the_last_layers_learn_and_frozen_batch_norm_stays_frozen(trained, tmp_path):
    job = make_job(trained, tmp_path, **FINETUNE, unfreeze=2, frozen_epochs=1, learning_rate=0.002)
    result = tune(job, Checkpoint(str(tmp_path / "checkpoint")), tmp_path / "weights")
    before, after = (
        safetensors.numpy.load_file(path) for path in (job.start.path(), result.backbone["backbone.safetensors"])
    )
    assert {key.partition(".")[0] for key in before if not np.array_equal(before[key], after[key])} == {"8", "9"}
    steps = [point["step"] for point in result.curves if point["split"] == "val"]
    assert after["9.num_batches_tracked"] in (steps[0], 2 * steps[0])


def test_a_last_batch_of_one_picture_does_not_stop_training(trained, tmp_path):
    rows = sum(example.repeats for example in examples_of(trained) if example.split == "train")
    train(trained, tmp_path, **{**SCRATCH, "architecture": "resnet10t", "epochs": 1, "batch_size": rows - 1})
    assert [point["step"] for point in validations(tmp_path)] == [1]
    assert steps_per_epoch([Row("", 0)] * 2842, 32) == 88


def test_each_repeat_and_epoch_is_augmented_afresh_and_validation_never(trained, tmp_path):
    job = make_job(trained, tmp_path, **SCRATCH)
    source = batches.PixelBatches(job.pictures, job.spec, job.cache, 0, augment=True)
    rows = [Row(job.examples[0].hash, 0, n) for n in (0, 1)]
    assert len({view.tobytes() for epoch in (0, 1) for view in source.inputs(rows, epoch)}) == 4
    assert np.array_equal(source.inputs(rows, None)[1], job.spec.pixels(job.pictures[rows[0].hash]))
    many = [Row(str(n), 0) for n in range(20)]
    assert next(shuffled(many, 5, 0, 0))[0] != next(shuffled(many, 5, 0, 1))[0]


def test_an_epoch_shows_one_frame_of_a_burst_and_every_other_picture():
    rows = [Row(str(n), int(n >= 19), share=1 if n < 19 else 1 / 500) for n in range(519)]
    epochs = [[row for batch, _ in shuffled(rows, 5, 0, epoch) for row in batch] for epoch in range(3)]
    assert [(len(shown), sum(row.target for row in shown)) for shown in epochs] == [(20, 1)] * 3
    assert len({row for shown in epochs for row in shown}) == 22


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_lowers_the_loss(name):
    loop = small_loop(optimizer=name)
    losses = [loop.step(*batch())[0] for _ in range(20)]
    assert losses[-1] < losses[0]


def test_the_head_learns_faster(trained, tmp_path):
    class Fixed(batches.Batches):
        def __getitem__(self, request):
            return batch()

    loop = small_loop(schedule="constant")
    loop.batches = Fixed()
    loop.train_epoch([Row("", 0)] * 8, 0)
    assert [group["lr"] for group in loop.optimizer.param_groups] == [0.5, 0.05]
    assert loop.optimizer.param_groups[0]["params"][0] is loop.learner.head.weight


def test_the_rate_falls_after_two_epochs_without_progress():
    factors = [rate_factor("plateau", 0.5, [1.0, 0.8, 0.9, 0.85, 0.7, 0.7, 0.7][:n]) for n in range(8)]
    assert factors == pytest.approx([1, 1, 1, 1, 0.3, 0.3, 0.3, 0.09])


def test_out_of_memory_shrinks_the_micro_batch_and_keeps_the_update():
    roomy, tight = small_loop(optimizer="sgd"), small_loop(optimizer="sgd")

    def small_card(module, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    tight.network.register_forward_pre_hook(small_card)
    assert torch.allclose(roomy.step(*batch()), tight.step(*batch()))
    assert tight.micro_batch == 2
    assert torch.allclose(roomy.learner.body.weight, tight.learner.body.weight)


def test_a_picture_is_decoded_once_for_all_epochs_and_a_full_disk_changes_nothing(trained, tmp_path, monkeypatch):
    decoded, square = [], BackboneSpec.square
    monkeypatch.setattr(BackboneSpec, "square", lambda self, image: decoded.append(1) or square(self, image))

    def weights(folder):
        decoded.clear()
        job = make_job(trained, folder, **SCRATCH)
        return (
            tune(job, Checkpoint(str(folder / "checkpoint")), folder / "weights")
            .backbone["backbone.safetensors"]
            .read_bytes()
        )

    cached = weights(tmp_path / "roomy")
    assert len(decoded) == (count := sum(example.split != "test" for example in examples_of(trained)))
    monkeypatch.setattr(batches, "MAX_SHARE_OF_FREE_DISK", 0)
    assert weights(tmp_path / "full") == cached
    assert len(decoded) > 3 * count


@pytest.mark.parametrize(("steps_left", "repays"), [(1000, False), (10_000, True)])
def test_only_a_long_run_is_compiled(monkeypatch, steps_left, repays):
    monkeypatch.setattr(torch, "compile", lambda network: nn.Sequential(network))
    compiler = Compiler(nn.Linear(1, 1), enabled=True)
    for step in range(40):
        compiler.stepped(time.monotonic() - (60 if step == 0 else 0.1), steps_left)
    assert compiler.is_compiled == repays


@pytest.mark.parametrize("works", [True, False])
def test_a_compiled_step_is_the_same_update_and_a_broken_compiler_is_left_aside(monkeypatch, works):
    def backend(graph, inputs):
        if not works:
            raise RuntimeError("no C compiler")
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    eager, compiled = small_loop(optimizer="sgd"), small_loop(optimizer="sgd")
    compiled.compiler.compile()
    assert torch.allclose(eager.step(*batch()), compiled.step(*batch()))
    assert torch.allclose(eager.learner.body.weight, compiled.learner.body.weight)
    assert compiled.compiler.is_compiled == works


def test_the_gpu_benchmark_runs_without_the_orchestration():
    options = ("--architecture", "resnet10t", "--size", 32, "--batch-size", 8, "--steps", 2, "--no-compile")
    done = command("python", ROOT / "benchmarks/gpu.py", *options, PYTHONPROFILEIMPORTTIME="1")
    assert json.loads(done.stdout)["eager"]["fed"] > 0
    assert not re.search(r"\| +(prefect|pyspark|dvc)$", done.stderr, re.M)


@pytest.mark.parametrize("oversample", [True, False])
def test_without_oversampling_an_epoch_shows_every_picture_of_a_burst(trained, tmp_path, oversample):
    examples = [replace(e, group="burst", repeats=1) if e.label == "rot" else e for e in examples_of(trained)]
    job = make_job(trained, tmp_path, **SCRATCH, examples=examples, oversample=oversample)
    shown = [row for batch, _ in shuffled(tuning._rows(job, "train"), 1, 0, 0) for row in batch]
    burst = {each.hash for each in examples if (each.group, each.split) == ("burst", "train")}
    assert sum(row.hash in burst for row in shown) == (1 if oversample else len(burst))
