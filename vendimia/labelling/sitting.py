"""A sitting at the review page: guesses that follow the store, and labels that are saved at once."""

import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from vendimia.data import feedback
from vendimia.data.feedback import Batch, Label
from vendimia.data.names import label_key, tidy
from vendimia.data.records import NONE, PERSON
from vendimia.errors import TransientError, UserError
from vendimia.labelling.guesses import Guesses
from vendimia.labelling.learner import Learner
from vendimia.labelling.pool import Pool, stamp_of
from vendimia.layout import Workspace
from vendimia.workspace import labels
from vendimia.workspace.notes import editing_notes, read_notes

ORIGIN = "the review page"


@dataclass(frozen=True, kw_only=True)
class Answer:
    hash: str
    label: str
    picked: str = ""
    batch: str = ""  # the last that named the picture, as far as the person could see


@dataclass(frozen=True)
class Saved:
    batch: str  # empty if nothing was saved
    labels: dict[str, str]  # as they are spelled in the store
    overtaken: dict[str, Label]  # the pictures that got a label elsewhere in the meantime, which stands


class Sitting:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self.workspace, self.name = workspace, name
        self._folder = workspace.dataset(name).feedback
        self._fitting = threading.Lock()
        self._learner: Learner | None = None
        self._guesses: tuple[object, Guesses] | None = None

    @property
    def learner(self) -> Learner:
        if not self._learner:
            self.guesses()
        assert self._learner
        return self._learner

    def guesses(self) -> Guesses:
        """Fitted again if a label, a skip or the champion has changed, here or anywhere else."""
        with self._fitting:
            if not self._learner or self._learner.pool.stamp != stamp_of(self.workspace, self.name):
                self._learner, self._guesses = Learner(Pool(self.workspace, self.name)), None
            with labels.inbox_lock(self.workspace):
                stored = feedback.read_batches(self._folder, inbox=True)
            skipped = set(read_notes(self.workspace, self.name).skipped)
            state = [batch.name for batch in stored], skipped
            if not self._guesses or self._guesses[0] != state:
                guesses = self.learner.guesses(stored, skipped)
                if not guesses.waiting:  # labels have made room for more of the pictures outside the workspace
                    self.learner.pool.add_outside(self.learner.pool.labels(stored))
                    guesses = self.learner.guesses(stored, skipped)
                self._guesses = state, guesses
            return self._guesses[1]

    def save(self, answers: Sequence[Answer]) -> Saved:
        pool = self.learner.pool
        if not all(tidy(each.label) for each in answers):
            raise UserError("A label cannot be blank.")
        contents: dict[str, bytes] = {}
        for each in answers:
            with suppress(TransientError):  # its file has moved since it was shown, and the others are still saved
                contents |= {each.hash: pool.read(each.hash)} if each.hash in pool.entries else {}
        columns = self._guesses[1].columns if self._guesses else pool.classes
        spellings = {label_key(label): label for label in (NONE, *columns)}
        with labels.inbox_lock(self.workspace):
            stored = feedback.read_batches(self._folder, inbox=True)
            current = feedback.latest(stored)
            overtaken = _overtaken(answers, current)
            new = {
                each.hash: Label(
                    label=spellings.setdefault(label_key(each.label), tidy(each.label)),
                    by=PERSON,
                    name=PurePosixPath(pool.entries[each.hash].file).name,
                    location=pool.entries[each.hash].file,
                    picked=each.picked,
                )
                for each in answers
                if each.hash in contents and each.hash not in overtaken
            }
            batch = Batch(name=feedback.next_name(stored, sorted(new)), labels=new, origin=ORIGIN)
            if new:
                feedback.write_to_inbox(self._folder, batch, contents.__getitem__)
        return Saved(batch.name if new else "", {key: each.label for key, each in new.items()}, overtaken)

    def undo(self, name: str) -> None:
        """Cancel one batch of the page's, and no later one."""
        pool = self.learner.pool  # before the lock, which loading it takes too
        with labels.inbox_lock(self.workspace):
            stored = feedback.read_batches(self._folder, inbox=True)
            if any(batch.name == name and batch.origin == ORIGIN for batch in feedback.in_force(stored)):
                batch = Batch(name=feedback.next_name(stored, name), undoes=name)
                feedback.write_to_inbox(self._folder, batch, pool.read)

    def skip(self, hashes: Collection[str]) -> None:
        known = self.learner.pool.entries.keys() & hashes
        with editing_notes(self.workspace, self.name) as notes:
            notes.skipped = sorted({*notes.skipped, *known})

    def unskip(self, hashes: Collection[str] | None) -> None:
        """These, or all."""
        with editing_notes(self.workspace, self.name) as notes:
            notes.skipped = [] if hashes is None else sorted(set(notes.skipped) - set(hashes))


def _overtaken(answers: Sequence[Answer], current: Mapping[str, Label]) -> dict[str, Label]:
    labels = ((each, current.get(each.hash)) for each in answers)
    return {a.hash: now for a, now in labels if now and now.label and now.by == PERSON and now.batch != a.batch}
