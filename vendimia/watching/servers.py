"""What the running servers say about themselves, through files that they keep fresh."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vendimia.files import read_json
from vendimia.layout import Workspace
from vendimia.listing import visible

STALE_SECONDS = 30


@dataclass(frozen=True)
class Server:
    address: str
    version: str
    problem: str | None  # why it does not serve the champion, or cannot tell which that is


def folder_of(workspace: Workspace, name: str) -> Path:
    return workspace.state / "servers" / name


def running(workspace: Workspace, name: str) -> list[Server]:
    servers = []
    for file in visible(folder_of(workspace, name), "*.json"):
        with suppress(FileNotFoundError):
            if time.time() - file.stat().st_mtime < STALE_SECONDS:
                servers.append(Server(**read_json(file)))
    return servers
