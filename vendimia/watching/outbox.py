"""Notifications that are not delivered yet, a file each, so that any process may add one without a lock."""

import time
from dataclasses import dataclass
from pathlib import Path

from vendimia.files import digest, read_json, remove, write_json
from vendimia.layout import Workspace

FORMAT = 1
REMIND_SECONDS = 7 * 86400


@dataclass(frozen=True)
class Message:
    subject: str
    body: str
    key: str = ""  # names a state that every run finds again: the messages with one key are sent once a week


class Outbox:
    def __init__(self, workspace: Workspace) -> None:
        self._folder = workspace.state / "outbox"

    def add(self, message: Message) -> None:
        """A message that is waiting already, or whose key was delivered lately, is not added again."""
        for mark in self._folder.glob("[0-9a-f]*.sent"):
            if time.time() - mark.stat().st_mtime > REMIND_SECONDS:
                mark.unlink()
        if not (file := self._file(message)).exists() and not file.with_suffix(".sent").exists():
            write_json(file, {"format": FORMAT, "message": vars(message)})

    def clear(self) -> None:
        remove(self._folder)

    def waiting(self) -> list[Message]:
        """The oldest first."""
        files = sorted(self._folder.glob("[0-9a-f]*.json"), key=lambda file: file.stat().st_mtime_ns)
        return [Message(**read_json(file)["message"]) for file in files]

    def delivered(self, message: Message) -> None:
        """This takes no room on the disk."""
        if message.key and self._folder.exists():
            self._file(message).with_suffix(".sent").touch()
        self._file(message).unlink(missing_ok=True)

    def _file(self, message: Message) -> Path:
        return self._folder / f"{digest(message.key or vars(message))}.json"
