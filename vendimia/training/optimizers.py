"""Optimizers and learning-rate schedules, by their names in params.yaml."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import optim

from vendimia.config.schema import Candidate

# SGD is never fused: that kernel leaves its momentum uninitialised when the loss scaler skips the first step.
OPTIMIZERS: dict[str, Callable[[Candidate, bool], Callable[..., optim.Optimizer]]] = {
    "sgd": lambda c, fused: optim.SGD,
    "momentum": lambda c, fused: partial(optim.SGD, momentum=c.momentum),
    "nesterov": lambda c, fused: partial(optim.SGD, momentum=c.momentum, nesterov=True),
    "rmsprop": lambda c, fused: partial(optim.RMSprop, alpha=0.9),
    "adagrad": lambda c, fused: optim.Adagrad,
    "adadelta": lambda c, fused: optim.Adadelta,
    "adam": lambda c, fused: partial(optim.Adam, fused=fused),
    "adamw": lambda c, fused: partial(optim.AdamW, fused=fused),
    "nadam": lambda c, fused: optim.NAdam,
}
WARM_UP_SHARE, WARM_UP_FROM = 0.05, 0.1
PLATEAU_EPOCHS, PLATEAU_FACTOR = 2, 0.3


def make_optimizer(candidate: Candidate, groups: list[dict[str, Any]], *, fused: bool) -> optim.Optimizer:
    create = OPTIMIZERS[candidate.optimizer](candidate, fused)
    return create(groups, lr=candidate.learning_rate, weight_decay=candidate.weight_decay)


def rate_factor(schedule: str, done: float, val_losses: Sequence[float]) -> float:
    """The share of the learning rate to use when `done` of training is over.

    It depends only on the history, so a resumed run needs no scheduler state.
    """
    if schedule == "cosine":
        return min(1.0, WARM_UP_FROM + done / WARM_UP_SHARE) * (1 + math.cos(math.pi * done)) / 2
    factor, best, waited = 1.0, math.inf, 0
    for loss in val_losses if schedule == "plateau" else ():
        best, waited = (loss, 0) if loss < best else (best, waited + 1)
        if waited == PLATEAU_EPOCHS:
            factor, waited = factor * PLATEAU_FACTOR, 0
    return factor
