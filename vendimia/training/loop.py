"""The training loop: epochs of steps, validated and checkpointed after each."""

import ctypes
import multiprocessing
import platform
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from vendimia import progress
from vendimia.config.schema import Candidate
from vendimia.errors import UserError
from vendimia.models.task import Task
from vendimia.parallel import chunks
from vendimia.training import device as devices
from vendimia.training.batches import Batches, Request, Row, shuffled, steps_per_epoch
from vendimia.training.checkpoints import Checkpoint
from vendimia.training.compiling import Compiler
from vendimia.training.optimizers import make_optimizer, rate_factor
from vendimia.training.recipes import Point

# Reading a loss makes the CPU wait for the GPU, so it is done for a few steps at a time.
STEPS_PER_POINT = 4


@dataclass(frozen=True, kw_only=True)
class Learner:
    body: nn.Module
    head: nn.Module
    layers: Sequence[nn.Module]  # those of the body that learn, once the frozen epochs are over
    whole: bool  # whether that is all of them
    task: Task


class Loop:
    def __init__(self, learner: Learner, batches: Batches, candidate: Candidate, seed: int, title: str) -> None:
        self.learner, self.batches, self.candidate, self.seed, self.title = learner, batches, candidate, seed, title
        self.device = devices.choose()
        _keep_freed_memory()
        self.network = nn.Sequential(learner.body, learner.head).to(self.device, memory_format=torch.channels_last)
        self.tuned = [weight for layer in learner.layers for weight in layer.parameters(recurse=False)]
        head_factor = candidate.head_rate_factor if candidate.recipe == "finetune" else 1
        groups = [{"params": list(learner.head.parameters()), "factor": head_factor}]
        groups += [{"params": self.tuned, "factor": 1}] if self.tuned else []
        self.optimizer = make_optimizer(candidate, groups, fused=self.device.type == "cuda")
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=devices.precision(self.device) == torch.float16)
        self.compiler = Compiler(self.network, enabled=self.device.type == "cuda")
        self.micro_batch = candidate.batch_size
        self._requests: list[Request] = []
        self.curves: list[Point] = []

    def run(self, training: Sequence[Row], validation: Sequence[Row], checkpoint: Checkpoint) -> list[Point]:
        """Train, leave the network at its best epoch on validation, and return the curves."""
        parts = {"network": self.network, "optimizer": self.optimizer, "scaler": self.scaler}
        best = None
        if saved := checkpoint.load():
            self._restore(saved)
            best = saved["best"]
            progress.say(f"{self.title} resumes after epoch {len(self._validations())}.")
        while not self._finished():
            epoch = len(self._validations())
            self.train_epoch(training, epoch)
            self.curves.append({**self.curves[-1], "split": "val", **self.validate(validation)})
            if self._best_epoch() == epoch:
                best = {key: value.to("cpu", copy=True) for key, value in self.network.state_dict().items()}
            checkpoint.save(
                {name: part.state_dict() for name, part in parts.items()} | {"best": best, "curves": self.curves}
            )
        self.network.load_state_dict(best)
        self.network.to("cpu", memory_format=torch.contiguous_format).eval()
        return self.curves

    def _restore(self, saved: dict[str, Any]) -> None:
        """The checkpoint may come from another kind of device, with another precision."""
        self.network.load_state_dict(saved["network"])
        # The groups say whether the optimizer is fused, which is this device's choice.
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({"state": saved["optimizer"]["state"], "param_groups": groups})
        if saved["scaler"]:  # empty unless it was training in float16
            self.scaler.load_state_dict(saved["scaler"])
        self.curves = saved["curves"]

    def train_epoch(self, rows: Sequence[Row], epoch: int) -> None:
        torch.manual_seed(self.seed * 100_003 + epoch)
        frozen = epoch < self.candidate.frozen_epochs
        self._set_modes(frozen=frozen)
        steps = steps_per_epoch(rows, self.candidate.batch_size)
        losses = [point["loss"] for point in self._validations()[self.candidate.frozen_epochs :]]
        batches = self._load(shuffled(rows, self.candidate.batch_size, self.seed, epoch))
        title = f"{self.title} epoch {epoch + 1}/{self.candidate.epochs}"
        recent = []
        for step, batch in enumerate(progress.track(batches, title, steps), epoch * steps):
            factor = rate_factor(self.candidate.schedule, step / (steps * self.candidate.epochs), losses)
            for group in self.optimizer.param_groups:
                group["lr"] = self.candidate.learning_rate * group["factor"] * factor
            started = time.monotonic()
            recent.append(self.step(*batch))
            if not frozen:
                self.compiler.stepped(started, steps * self.candidate.epochs - step)
            if len(recent) >= max(STEPS_PER_POINT, steps // 25) or (step + 1) % steps == 0:
                loss, accuracy = _finite(torch.stack(recent).mean(0)).tolist()
                self.curves.append(
                    {"split": "train", "epoch": epoch + 1, "step": step + 1, "loss": loss, "accuracy": accuracy}
                )
                recent = []

    def step(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """One update; returns its loss and accuracy. Out of memory, it sums the gradients of smaller parts."""
        while True:
            self.optimizer.zero_grad()
            try:
                totals = self._backward(inputs, targets)
                break
            except torch.OutOfMemoryError:
                if self.micro_batch < 4:
                    raise UserError("Even two pictures do not fit in the GPU's memory: lower 'size'.") from None
                self.micro_batch //= 2
            except Exception as error:  # such as a machine without a C compiler
                if not self.compiler.is_compiled:
                    raise
                self.compiler.give_up(error)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return totals

    def _backward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        task, parts = self.learner.task, max(1, len(targets) // self.micro_batch)
        totals = torch.zeros(2, device=self.device)
        for some_inputs, some_targets in zip(inputs.tensor_split(parts), targets.tensor_split(parts), strict=True):
            with devices.mixed_precision(self.device):
                logits = self.compiler(some_inputs)
            loss = task.training_loss(logits.float(), some_targets) / len(targets)
            self.scaler.scale(loss).backward()
            totals += torch.stack([loss.detach(), (task.decide(logits) == some_targets).sum() / len(targets)])
        return totals

    def validate(self, rows: Sequence[Row]) -> Point:
        self.network.eval()
        requests = [(chunk, None) for chunk in chunks(rows, self.micro_batch)]
        batches = progress.track(self._load(requests), f"{self.title} validating", len(requests))
        with torch.no_grad(), devices.mixed_precision(self.device):
            logits = torch.cat([self.network(inputs).float() for inputs, _ in batches]).cpu()
        task, targets = self.learner.task, torch.tensor([row.target for row in rows])
        truth, answers = targets.numpy(), task.decide(logits).numpy()
        return {
            "loss": _finite(task.training_loss(logits, targets)).item() / len(rows),
            "accuracy": task.metrics(truth, answers)["accuracy"],
            "macro_f1": task.metrics(truth, answers, np.array([row.share for row in rows]))["macro_f1"],
        }

    @cached_property
    def _loader(self) -> torch.utils.data.DataLoader:
        """One for the whole run: on a GPU, starting its workers can take longer than an epoch."""
        workers = devices.loader_workers(self.device)
        multiprocessing.set_forkserver_preload([Batches.__module__])  # or each worker would import PyTorch anew
        return torch.utils.data.DataLoader(
            self.batches,
            sampler=self._requests,
            batch_size=None,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=self.device.type == "cuda",
        )

    def _load(self, requests: Iterable[Request]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        self._requests[:] = requests
        for inputs, targets in self._loader:
            yield inputs.to(self.device, non_blocking=True), targets.to(self.device, non_blocking=True)

    def _set_modes(self, *, frozen: bool) -> None:
        """A frozen layer is also in evaluation mode, or its batch norm would go on learning."""
        self.learner.head.train()
        self.learner.body.requires_grad_(False).train(self.learner.whole and not frozen)
        for layer in self.learner.layers:
            layer.training = not frozen
        for weight in self.tuned:
            weight.requires_grad_(not frozen)

    def _validations(self) -> list[Point]:
        return [point for point in self.curves if point["split"] == "val"]

    def _best_epoch(self) -> int:
        ranks = [(point["macro_f1"], -point["loss"]) for point in self._validations()]
        return ranks.index(max(ranks))

    def _finished(self) -> bool:
        done, patience = len(self._validations()), self.candidate.patience
        waited = done and done - max(self._best_epoch() + 1, self.candidate.frozen_epochs)
        return done >= self.candidate.epochs or (patience is not None and waited >= patience)


def _finite(values: torch.Tensor) -> torch.Tensor:
    if not torch.isfinite(values).all():
        raise UserError("The loss is no longer a finite number, so training was aborted: lower 'learning_rate'.")
    return values


def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel and faults it in again, a quarter of a CPU step's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
