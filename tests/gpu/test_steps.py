"""Single updates: loss scaling, running out of memory, and compilation."""

import shutil

import pytest
import torch
from torch import nn

from vendimia.config.schema import Candidate
from vendimia.models.task import SingleLabel
from vendimia.training.loop import Learner, Loop
from vendimia.training.optimizers import OPTIMIZERS


def small_loop(*, width=8, batch_size=8, optimizer="sgd"):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)]
    body = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    learner = Learner(body=body, head=nn.Linear(width, 2), layers=layers, whole=True, task=SingleLabel([]))
    settings = {"optimizer": optimizer, "batch_size": batch_size, "learning_rate": 0.01}
    loop = Loop(learner, None, Candidate(architecture="grape-cnn", recipe="scratch", **settings), 0, "loop")
    set_scale(loop, 1024.0)
    return loop


def set_scale(loop, scale):
    loop.scaler.load_state_dict({**loop.scaler.state_dict(), "scale": scale})


def weights(loop):
    return torch.cat([weight.detach().flatten() for weight in loop.network.parameters()]).cpu()


def update(loop, *, steps=1, side=8):
    """How these steps change the weights. A picture's class is its brightness."""
    before, targets = weights(loop), torch.arange(loop.candidate.batch_size) % 2
    noise = torch.randn(len(targets), 3, side, side, generator=torch.Generator().manual_seed(0))
    for _ in range(steps):
        loop.step((noise + 2 * targets.view(-1, 1, 1, 1) - 1).to(loop.device), targets.to(loop.device))
    return weights(loop) - before


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.fixture
def uninitialised_memory_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_first_step_that_the_loss_scaler_skips_leaves_no_trace(
    card, train_in, uninitialised_memory_is_nan, optimizer
):
    train_in(torch.float16)
    plain, overflowing = small_loop(optimizer=optimizer), small_loop(optimizer=optimizer)
    set_scale(overflowing, 2.0**40)
    assert not update(overflowing).any()
    assert (overflowing.device.type, overflowing.scaler.get_scale()) == (card, 2.0**39)
    set_scale(overflowing, 1024.0)
    assert relative_error(update(overflowing, steps=3), update(plain, steps=3)) < 0.02


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_mixed_precision_update_is_close_to_the_cpus(train_in, dtype):
    train_in(torch.float32)
    expected = update(small_loop(optimizer="momentum"), steps=3)
    train_in(dtype)
    assert 0 < relative_error(update(small_loop(optimizer="momentum"), steps=3), expected) < 0.05


@pytest.fixture
def limit_memory(card):
    """A function that leaves a loop too little memory for its batch. On a card the allocator really refuses."""

    def refuse(module, inputs):
        if len(inputs[0]) > 16:
            raise torch.OutOfMemoryError

    def limit(loop):
        if card == "cpu":
            loop.network.register_forward_pre_hook(refuse)
            return
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)

    yield limit
    if card == "cuda":
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_out_of_memory_shrinks_the_micro_batch_and_keeps_the_update(card, train_in, limit_memory, dtype):
    train_in(dtype)
    width, side = (64, 256) if card == "cuda" else (8, 8)  # on a card, half a GiB for each layer's output
    roomy, tight = (small_loop(width=width, batch_size=64) for _ in range(2))
    expected = update(roomy, side=side)
    limit_memory(tight)
    assert relative_error(update(tight, side=side), expected) < 0.05
    assert tight.micro_batch < roomy.micro_batch == 64


@pytest.mark.gpu
@pytest.mark.skipif(not (shutil.which("gcc") or shutil.which("clang")), reason="Triton needs a C compiler")
def test_a_compiled_step_is_the_same_update():
    eager, compiled = small_loop(), small_loop()
    compiled.compiler.compile()
    assert relative_error(update(compiled, steps=3), update(eager, steps=3)) < 0.05
    assert compiled.compiler.is_compiled
