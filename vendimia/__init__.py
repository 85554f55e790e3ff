"""Keeps the best image classifier for a growing collection of labelled pictures."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from vendimia.errors import UserError
from vendimia.parallel import cores, cpu_limit

if TYPE_CHECKING:
    from vendimia.models.classifier import Classifier
    from vendimia.report.evaluating import Evaluation
    from vendimia.report.results import RunResult

__version__ = "0.2.0"
__all__ = ["UserError", "evaluate", "load", "run"]

# The Hub's client crashes on a timeout of over 24 days, which is how some set-ups say "never". A day does as well.
for _name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if os.environ.get(_name, "").isdecimal():
        os.environ[_name] = str(min(int(os.environ[_name]), 86400))
# The libraries read these when they are imported, and child processes inherit them.
os.environ.update(
    DO_NOT_TRACK="1",
    DVC_NO_ANALYTICS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    ORT_DISABLE_TELEMETRY="1",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
)
if cpu_limit():  # PyTorch, OpenBLAS and Arrow would each start a thread for every core of the host
    os.environ.setdefault("OMP_NUM_THREADS", str(cores()))


def load(name: str, workspace: str | os.PathLike[str] = ".", *, gpu: bool = False) -> Classifier:
    """Open the champion of a data set, or one version of it as `name@version`."""
    from vendimia.layout import Workspace
    from vendimia.workspace.store import open_model

    return open_model(Workspace.at(workspace), name, gpu=gpu)


def evaluate(
    name: str,
    source: str | os.PathLike[str],
    workspace: str | os.PathLike[str] = ".",
    *,
    save_as: str | None = None,
    settings: Mapping[str, str] | None = None,
) -> Evaluation:
    """Do what `vendimia evaluate` does, for a data set's champion or for `name@version`."""
    from vendimia.layout import Workspace
    from vendimia.report import evaluating

    return evaluating.evaluate(Workspace.at(workspace), name, os.fspath(source), save_as, settings)


def run(
    source: str | os.PathLike[str] | None = None,
    workspace: str | os.PathLike[str] = ".",
    *,
    name: str | None = None,
    classes: str | Sequence[str] | Mapping[str, str] | None = None,
    preset: str | None = None,
    only: str | Sequence[str] | None = None,
    budget: str | None = None,
    settings: Mapping[str, object] | None = None,
    update_presets: bool = False,
    accept_shrink: bool = False,
) -> dict[str, RunResult]:
    """Do what `vendimia run` does, with `settings` for --set. Returns each data set's result, by its name."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from vendimia.config.params import Changes
    from vendimia.flows import launch
    from vendimia.layout import Workspace

    changes = Changes(
        name=name,
        source=None if source is None else os.fspath(source),
        classes=classes,
        preset=preset,
        only=only if only is None or isinstance(only, str) else ",".join(only),
        budget=budget,
        update_presets=update_presets,
        values=settings or {},
    )
    return launch.run(Workspace.at(workspace), changes, accept_shrink=accept_shrink)
