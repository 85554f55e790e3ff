"""Cards that PyTorch cannot use. The driver's answers are made up, as they cannot be had without the cards."""

import pytest
import torch

from vendimia import machine, progress
from vendimia.cli import checks
from vendimia.training import device

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def install(monkeypatch):
    def cards(*capabilities, starts=True, built=CUDA_13, cuda="13.0"):
        monkeypatch.setattr(machine, "gpus", lambda: [str(index) for index in range(len(capabilities))])
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: starts)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index=0: capabilities[index])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index=0: f"Card {index}")

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    machine.trains_on_gpu.cache_clear()
    yield cards
    machine.trains_on_gpu.cache_clear()


def doctor():
    return checks._try("GPU", checks._gpu)


@pytest.mark.parametrize(
    ("capability", "built"), [((7, 5), CUDA_13), ((8, 9), CUDA_13), ((12, 1), CUDA_13), ((13, 0), ["compute_120"])]
)
def test_a_card_that_pytorch_has_kernels_for_is_used(install, capability, built):
    install(capability, built=built)
    assert (doctor().ok, doctor().text, device.choose().type) == (True, "Card 0", "cuda")


@pytest.mark.parametrize(
    ("capability", "settings", "reason"),
    [
        ((7, 0), {}, "Card 0 has compute capability 7.0, and this PyTorch is built for sm_75, "),
        ((13, 0), {}, "Card 0 has compute capability 13.0"),
        ((8, 6), {"starts": False}, "cannot start CUDA 13.0: install a driver that supports it (580 or newer"),
        ((8, 6), {"starts": False, "cuda": None}, "built without CUDA"),
    ],
    ids=["old-card", "new-card", "old-driver", "cpu-build"],
)
def test_any_other_card_fails_doctor_and_a_run_says_once_why_it_uses_the_cpu(install, capability, settings, reason):
    install(capability, **settings)
    assert not doctor().ok
    assert reason in doctor().text
    said = []
    with progress.listening(said.append):
        assert [device.choose().type for _ in range(2)] == ["cpu", "cpu"]
    assert [event.text for event in said] == [f"Training uses the CPU. {doctor().text}"]
    assert machine.gpu_speed() is None


def test_doctor_looks_at_every_card(install):
    install((8, 6), (6, 1))
    assert doctor().text.startswith("Card 1 has compute capability 6.1")
