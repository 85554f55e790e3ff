"""What a server does beside answering: log the answers, look for drift, collect pictures, and say how it is."""

import hashlib
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from vendimia import progress
from vendimia.caching import mark_used
from vendimia.data import feedback, forgotten
from vendimia.errors import UserError, describe
from vendimia.evaluation.drift import Answer
from vendimia.files import remove, write_json
from vendimia.images.decode import Unreadable
from vendimia.images.sketch import sketch_of
from vendimia.layout import Workspace
from vendimia.models.classifier import UNFAMILIAR, UNSURE
from vendimia.serving.batching import Answered, Picture
from vendimia.serving.following import Follower
from vendimia.watching import servers, status
from vendimia.watching.answers import KEPT, AnswerLog
from vendimia.watching.collected import Collected
from vendimia.workspace.registry import Version

TICK_SECONDS, SWEEP_SECONDS = 0.5, 30
MAX_PENDING_BYTES = 64 * 2**20  # of pictures to collect


class Watcher:
    def __init__(
        self,
        workspace: Workspace,
        name: str,
        follower: Follower,
        address: str,
        alert: Callable[[], None],
        *,
        collect: bool,
    ) -> None:
        """`alert` is called for as long as there is drift, and must not block."""
        self._workspace, self._name, self._follower, self._address, self._alert = (
            workspace,
            name,
            follower,
            address,
            alert,
        )
        self._log, self._collected = AnswerLog(workspace, name), Collected(workspace, name) if collect else None
        self._answers: deque[tuple[Version, str, Answer, bytes]] = deque(maxlen=KEPT)
        self._pictures: deque[tuple[str, str, bytes]] = deque()
        self._file = servers.folder_of(workspace, name) / f"{secrets.token_hex(4)}.json"
        self._labelled: set[str] = set()
        self._swept, self._shown, self._complaint = -float("inf"), object(), ""
        self.drift: list[str] = []

    @property
    def state(self) -> servers.Server:
        return servers.Server(self._address, self._follower.current.version.version, self._follower.problem)

    def note(self, pictures: Sequence[Picture], answered: Answered) -> None:
        for data, each, seen in zip(pictures, answered.predictions, answered.looked, strict=True):
            if isinstance(data, bytes) and not isinstance(seen, Unreadable):
                content, answer = (
                    hashlib.sha256(data).hexdigest(),
                    Answer(each.label, each.confidence, each.reason in UNFAMILIAR),
                )
                self._answers.append((answered.loaded.version, content, answer, sketch_of(seen[0])))
                kind = self._collected and self._collected.kind_of(content, is_unsure=each.status == UNSURE)
                if kind and sum(len(waiting[2]) for waiting in list(self._pictures)) < MAX_PENDING_BYTES:
                    self._pictures.append((kind, content, data))

    def run(self, stop: threading.Event) -> None:
        while True:
            is_last = stop.wait(TICK_SECONDS)
            try:
                self._tick()
            except Exception as error:  # such as a read-only or full disk, which may pass
                self._pictures.clear()
                if describe(error) != self._complaint:
                    self._complaint = describe(error)
                    progress.say(f"Answers are not logged, so drift would go unseen. {self._complaint}")
            if is_last:
                with suppress(OSError):
                    remove(self._file)
                return

    def _tick(self) -> None:
        write_json(self._file, vars(state := self.state))
        mark_used(self._file)
        by_commit, versions, sketches = defaultdict(list), {}, {}
        for _ in range(len(self._answers)):
            version, content, answer, sketch = self._answers.popleft()
            sketches[content] = sketch
            by_commit[version.commit].append((content, answer))
            versions[version.commit] = version
        for commit, answers in by_commit.items():
            self._log.add(versions[commit], answers, sketches)
        if self._collected:
            self._collect(self._collected)
        if by_commit or self._shown != (state, bool(self.drift)):
            self.drift = self._log.drift(self._follower.current.version)
        if self._shown != (state, bool(self.drift)):
            self._shown = state, bool(self.drift)
            status.show_in_report(self._workspace, self._name)
            if self.drift:
                progress.say(f"Recent pictures have drifted. {' '.join(self.drift)}")
        if self.drift and by_commit:
            self._log.extend_alert(self._follower.current.version)
        if self.drift:
            self._alert()

    def _collect(self, collected: Collected) -> None:
        if time.monotonic() - self._swept > SWEEP_SECONDS:
            self._swept = time.monotonic()
            with suppress(UserError):  # a fresh clone lacks the feedback
                batches = feedback.read_batches(self._workspace.dataset(self._name).feedback, inbox=True)
                self._labelled = {key for key, each in feedback.latest(batches).items() if each.label}
            collected.sweep(self._labelled | forgotten.hashes(self._workspace))
        unwanted = self._labelled | forgotten.hashes(self._workspace) if self._pictures else set()
        for _ in range(len(self._pictures)):
            kind, content, data = self._pictures.popleft()
            if content not in unwanted:
                collected.add(kind, content, data)
