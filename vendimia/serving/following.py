"""Keep the champion loaded, as this workspace's registry or its Git remote's names it."""

import math
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from vendimia import machine, progress
from vendimia.errors import UserError, describe
from vendimia.layout import Workspace
from vendimia.models.classifier import Classifier
from vendimia.workspace import dvc, store
from vendimia.workspace.git import Git, GitError
from vendimia.workspace.registry import SERVED_TAGS, TAGS, Version, newest_registry

LOOK_SECONDS, RETRY_SECONDS = 0.5, 15
# How long the start waits for the Git remote if a champion is at hand, and a later fetch runs before it is a problem.
START_SECONDS, STALLED_SECONDS = 3, 60


@dataclass(frozen=True)
class Loaded:
    version: Version
    model: Classifier


class Follower:
    def __init__(self, workspace: Workspace, name: str, *, gpu: bool = False) -> None:
        """If the champion cannot be loaded, it starts with the one before.

        It waits a little for the Git remote, so as not to start with a champion that was rolled back there.
        """
        self._workspace, self._name, self._git = workspace, name, Git(workspace.root)
        self._gpu = gpu
        if gpu:
            machine.require_gpu()
        self._failed: tuple[Version, float, str] | None = None
        self._unreachable: str | None = None
        self._remote = dvc.has_remote(workspace) and self._git.usual_remote()
        store.open_registry(workspace, name)
        self._git_folder = workspace.root / (self._git.ask("rev-parse", "--git-common-dir") or ".git")
        self._stamp: object = None
        self._stalls_at = math.inf  # when the fetch that is running becomes a problem
        self._first_fetch = threading.Thread(target=self.fetch, args=(START_SECONDS,), daemon=True)
        self._first_fetch.start()
        for patience in (START_SECONDS, None):
            self._first_fetch.join(patience)
            is_fetched, registry = not self._first_fetch.is_alive(), newest_registry(workspace, name)
            if loaded := next(filter(None, map(self._load, reversed(registry.history[-3:]))), None):
                self.current = loaded
                return
            if is_fetched:
                break
        registry.find()
        raise UserError(str(self.problem))

    @property
    def problem(self) -> str | None:
        if self._failed:
            return self._failed[2]
        cause = "it does not answer" if time.monotonic() > self._stalls_at else self._unreachable
        return cause and f"It cannot follow the Git remote '{self._remote}' ({cause})."

    def start(self, stop: threading.Event, fetch_seconds: float) -> None:
        """On two threads, so that a stalled remote does not hold up a promotion here."""

        def follow() -> None:
            while not stop.wait(LOOK_SECONDS):
                self.look()

        def fetch() -> None:
            self._first_fetch.join()
            while not stop.wait(fetch_seconds):
                self.fetch(STALLED_SECONDS)

        for loop in (follow, fetch):
            threading.Thread(target=loop, daemon=True).start()

    def fetch(self, patience: float) -> None:
        """Get the remote's tags. If that takes more seconds than `patience`, `problem` says so meanwhile."""
        if self._remote:
            self._stalls_at = time.monotonic() + patience
            options = "--no-tags", "--prune", "--no-write-fetch-head", "--no-auto-gc"
            try:
                self._git.run("fetch", *options, self._remote, f"+{TAGS}/*:{SERVED_TAGS}/*")
                self._unreachable = None
            except GitError as error:
                self._unreachable = str(error)
            finally:
                self._stalls_at = math.inf

    def look(self) -> None:
        """The new model is whole, and has answered once, before it takes the old one's place."""
        try:
            champion = self._champion()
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

    def _champion(self) -> Version:
        """The registry is read only after its tags have changed, as it holds each version's whole record."""
        if (stamp := _stamp_of_tags(self._git_folder)) != self._stamp:
            self._named, self._stamp = newest_registry(self._workspace, self._name).find(), stamp
        return self._named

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


def _stamp_of_tags(git_folder: Path) -> object:
    """A value that changes whenever a tag does, without starting Git.

    Git keeps tags as loose files, in one packed file or in a reftable, and writes each by renaming a new file. The
    names show a new tag even where a disk's clock is too coarse to.
    """
    stamp = []
    for path in (git_folder / place for place in (TAGS, SERVED_TAGS, "packed-refs", "reftable")):
        with suppress(FileNotFoundError):
            found, names = path.stat(), os.listdir(path) if path.is_dir() else None  # noqa: PTH208
            stamp.append((found.st_ino, found.st_mtime_ns, found.st_size, names))
    return stamp
