"""A sitting at the review page: guesses that follow the store, and labels that are saved at once."""

import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from vendimia.data import feedback, forgotten
from vendimia.data.feedback import Batch, Label
from vendimia.data.names import label_key, tidy
from vendimia.data.naming import Naming
from vendimia.data.records import NONE, PERSON
from vendimia.errors import TransientError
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
    batch: str = ""  # the batch or step that last named the picture, as far as the person could see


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

    def save(self, answers: Sequence[Answer], step: str = "") -> Saved:
        """Store a person's answers as one batch.

        `step` is the page's own id for them. It ends the batch's name, so answers whose reply was lost can be sent
        again without being stored again, and later answers and undos can refer to them before any reply has come.
        """
        pool = self.learner.pool
        contents: dict[str, bytes] = {}
        for content in ({each.hash for each in answers} & pool.entries.keys()) - forgotten.hashes(self.workspace):
            with suppress(TransientError):  # its file has moved since it was shown, and the others are still saved
                contents[content] = pool.read(content)
        columns = self._guesses[1].columns if self._guesses else pool.classes
        spellings = {label_key(label): label for label in (NONE, *columns)}
        with labels.inbox_lock(self.workspace):
            stored = feedback.read_batches(self._folder, inbox=True)
            earlier = next((batch for batch in stored if _is_called(batch.name, step)), None)
            taken = earlier.labels if earlier else {}
            overtaken = _overtaken(
                {each.hash: each.batch for each in answers if each.hash not in taken}, stored, pool.naming
            )
            if earlier:
                return Saved(earlier.name, {key: each.label for key, each in taken.items()}, overtaken)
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
            name = feedback.next_name(stored, sorted(new))
            batch = Batch(
                name=f"{name}-{step}" if step else name, labels=new, origin=ORIGIN, renames=pool.naming.renames
            )
            if new:
                feedback.write_to_inbox(self._folder, batch, contents.__getitem__)
        return Saved(batch.name if new else "", {key: each.label for key, each in new.items()}, overtaken)

    def undo(self, name: str, shown: Mapping[str, str]) -> dict[str, Label]:
        """Cancel one batch or step of the page's, if it is in force, and no later one.

        `shown` has the batch that the page expects each picture to fall back to, by hash. Returns the labels of those
        that were labelled elsewhere instead.
        """
        pool = self.learner.pool  # before the lock, which loading it takes too
        with labels.inbox_lock(self.workspace):
            stored = feedback.read_batches(self._folder, inbox=True)
            for batch in feedback.in_force(stored):
                if _is_called(batch.name, name) and batch.origin == ORIGIN:
                    stored.append(Batch(name=feedback.next_name(stored, batch.name), undoes=batch.name))
                    feedback.write_to_inbox(self._folder, stored[-1], pool.read)
        return _overtaken(shown, stored, pool.naming)

    def skip(self, hashes: Collection[str]) -> None:
        known = self.learner.pool.entries.keys() & hashes
        with editing_notes(self.workspace, self.name) as notes:
            notes.skipped = sorted({*notes.skipped, *known})

    def unskip(self, hashes: Collection[str] | None) -> None:
        """These, or all."""
        with editing_notes(self.workspace, self.name) as notes:
            notes.skipped = [] if hashes is None else sorted(set(notes.skipped) - set(hashes))


def _is_called(batch: str, name: str) -> bool:
    """Whether `name` is this batch's name, or the id of the step that it stores."""
    return name in (batch, *batch.split("-")[2:])


def _overtaken(shown: Mapping[str, str], stored: Sequence[Batch], naming: Naming) -> dict[str, Label]:
    """The labels that a person has given these pictures in another batch than the one that the page shows for each."""
    current = feedback.latest(feedback.renamed(stored, naming))
    return {
        key: now
        for key, batch in shown.items()
        if (now := current.get(key)) and now.label and now.by == PERSON and not _is_called(now.batch, batch)
    }
