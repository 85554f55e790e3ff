"""Keeps the best image classifier for a growing collection of labelled pictures."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from vendimia.errors import UserError

if TYPE_CHECKING:
    from vendimia.models.classifier import Classifier

__version__ = "0.2.0"
__all__ = ["UserError", "load"]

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


def load(name: str, workspace: str | os.PathLike[str] = ".") -> Classifier:
    """Open the champion of a data set, or one version of it as `name@version`."""
    from vendimia.layout import Workspace
    from vendimia.workspace.store import open_model

    return open_model(Workspace.at(workspace), name)
