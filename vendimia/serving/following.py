"""Keep the champion loaded, as this workspace's registry or its Git remote's names it."""

import threading
import time
from dataclasses import dataclass

from PIL import Image

from vendimia import machine, progress
from vendimia.errors import UserError, describe
from vendimia.layout import Workspace
from vendimia.models.classifier import Classifier
from vendimia.workspace import dvc, store
from vendimia.workspace.git import Git, GitError
from vendimia.workspace.registry import SERVED_TAGS, TAGS, Version, newest_registry

LOOK_SECONDS, RETRY_SECONDS = 0.5, 15


@dataclass(frozen=True)
class Loaded:
    version: Version
    model: Classifier


class Follower:
    def __init__(self, workspace: Workspace, name: str, *, gpu: bool = False) -> None:
        """If the champion cannot be loaded, it starts with the one before."""
        self._workspace, self._name, self._git = workspace, name, Git(workspace.root)
        self._gpu = gpu
        if gpu:
            machine.require_gpu()
        self._failed: tuple[Version, float, str] | None = None
        self._unreachable: str | None = None
        self._remote = dvc.has_remote(workspace) and self._git.usual_remote()
        store.open_registry(workspace, name)
        self.fetch()
        (registry := newest_registry(self._workspace, self._name)).find()
        if not (loaded := next(filter(None, map(self._load, reversed(registry.history[-3:]))), None)):
            raise UserError(str(self.problem))
        self.current = loaded

    @property
    def problem(self) -> str | None:
        return self._failed[2] if self._failed else self._unreachable

    def start(self, stop: threading.Event, fetch_seconds: float) -> None:
        """On two threads, so that a stalled remote does not hold up a promotion here."""

        def follow() -> None:
            while not stop.wait(LOOK_SECONDS):
                self.look()

        def fetch() -> None:
            while not stop.wait(fetch_seconds):
                self.fetch()

        for loop in (follow, fetch):
            threading.Thread(target=loop, daemon=True).start()

    def fetch(self) -> None:
        if self._remote:
            options = "--no-tags", "--prune", "--no-write-fetch-head", "--no-auto-gc"
            try:
                self._git.run("fetch", *options, self._remote, f"+{TAGS}/*:{SERVED_TAGS}/*")
                self._unreachable = None
            except GitError as error:
                self._unreachable = f"It cannot follow the Git remote '{self._remote}' ({error})."

    def look(self) -> None:
        """The new model is whole, and has answered once, before it takes the old one's place."""
        try:
            champion = newest_registry(self._workspace, self._name).find()
        except Exception as error:
            self._failed = self.current.version, 0, f"The registry cannot be read. {describe(error)}"
            return
        if champion == self.current.version:
            self._failed = None
        elif not self._failed or self._failed[0] != champion or time.monotonic() > self._failed[1]:
            self._failed = self._failed if self._failed and self._failed[0] == champion else None
            if loaded := self._load(champion):
                self.current, self._failed = loaded, None
                progress.say(f"Now serving {self._name}@{champion.version}.")

    def _load(self, version: Version) -> Loaded | None:
        try:
            model = Classifier(
                store.bundle(self._workspace, self._name, version),
                self._workspace.cache,
                version.version,
                gpu=self._gpu,
            )
            model.predict(Image.new("RGB", (64, 64), "grey"))
        except Exception as error:
            cause = f"The champion {version.version} cannot be loaded. {describe(error)}"
            if not self._failed:
                progress.say(cause)
            if not self._failed or self._failed[0] == version:
                self._failed = version, time.monotonic() + RETRY_SECONDS, cause
            return None
        return Loaded(version, model)
