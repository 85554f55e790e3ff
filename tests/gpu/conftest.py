"""Each test here has a `cuda` variant, which `make test-gpu` runs, and most have a `cpu` one for `make test`.

They need no download, Java, Spark, DVC or Prefect, and so use nothing from tests/conftest.py.
"""

import hashlib
import io
import zipfile
from functools import partial

import pytest
import torch

from vendimia import machine
from vendimia.data.records import Example
from vendimia.data.shards import shard_of
from vendimia.data.synthetic import draw_leaf
from vendimia.layout import Workspace
from vendimia.tables import write_rows
from vendimia.training import device as devices
from vendimia.training import job, loop, optimizers


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if item.config.option.markexpr != "gpu":
        pytest.skip("`make test-gpu` runs it")
    if not machine.has_gpu():
        pytest.exit(f"The CUDA tests need a card. {machine.gpu_problem() or 'This machine shows none.'}", returncode=1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request):
    """The kind of device that plays the GPU."""
    return request.param


@pytest.fixture
def train_in(card, monkeypatch):
    """A function that makes this machine a T4 (float16), a newer card (bfloat16) or one without a card (float32)."""
    choose = devices.choose

    def become(dtype):
        is_card = dtype != torch.float32
        if card == "cuda" and dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
            pytest.skip("this card has no bfloat16")
        monkeypatch.setattr(devices, "choose", choose if is_card else partial(torch.device, "cpu"))
        monkeypatch.setattr(devices, "precision", lambda device: dtype)
        monkeypatch.setattr(machine, "trains_on_gpu", lambda: is_card)
        if card == "cpu":
            monkeypatch.setattr(devices, "choose", partial(torch.device, "cpu"))
            monkeypatch.setattr(job, "_device", lambda: "cpu")
            monkeypatch.setattr(
                loop, "make_optimizer", lambda *args, fused: optimizers.make_optimizer(*args, fused=is_card)
            )

    return become


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    """A workspace with only the shards and examples of `leaves`. Each picture's file is in its root, by hash."""
    workspace, pack, examples = Workspace.at(tmp_path_factory.mktemp("drawn")), io.BytesIO(), []
    with zipfile.ZipFile(pack, "w") as archive:
        for label in ("mildew", "rot", "scorch"):
            for seed, split in enumerate(["train"] * 16 + ["val"] * 5 + ["test"] * 4):
                draw_leaf(label, seed).save(buffer := io.BytesIO(), "JPEG", quality=90)
                archive.writestr(content := hashlib.sha256(buffer.getvalue()).hexdigest(), buffer.getvalue())
                (workspace.root / content).write_bytes(buffer.getvalue())
                examples.append(Example(hash=content, label=label, group=content, split=split, repeats=1))
    paths = workspace.dataset("leaves")
    paths.shards.mkdir(parents=True)
    (paths.shards / "leaves.parquet").write_bytes(shard_of(pack.getvalue()))
    write_rows(paths.examples, examples)
    return workspace
