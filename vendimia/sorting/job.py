"""Sort one heap into one destination, from wherever an earlier try stopped."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from vendimia import progress, storage
from vendimia.config.params import load_params
from vendimia.data import spark
from vendimia.data.names import UNSURE_FOLDER
from vendimia.errors import PassingError, UserError
from vendimia.files import PARTIAL, digest, remove
from vendimia.layout import Workspace
from vendimia.models.classifier import OK, UNREADABLE
from vendimia.parallel import chunks, ordered_map
from vendimia.sorting import deciding
from vendimia.sorting.folders import TABLE, Names, folder_of
from vendimia.sorting.heap import files_in
from vendimia.sorting.journal import Batch, Decision, Journal
from vendimia.storage import Listed
from vendimia.workspace import store

# From this many files, Spark repays the time that it takes to start.
SPARK_FROM = 1000
BATCH = 512


@dataclass(frozen=True)
class Sorting:
    workspace: Workspace
    model: str  # with its version, so that a promotion midway changes nothing
    source: str
    destination: str

    def preview(self) -> Iterator[Decision]:
        """The decisions that `run` would make."""
        journal = Journal(self.destination)
        for decisions in self._decided(self._waiting(journal)[0], self._names(journal)):
            yield from decisions

    def run(self, *, move: bool = False) -> dict[str, int]:
        """Returns how many files went where, earlier tries included."""
        with self._alone():
            journal = Journal(self.destination)
            if not journal.length and storage.exists(storage.join(self.destination, TABLE)):
                raise UserError(f"{self.destination} has a {TABLE} that is not Vendimia's: choose another folder.")
            if batch := journal.unfinished():
                self._resume(journal, batch)
            waiting, filed = self._waiting(journal)
            for decision in filed if move else ():
                _release(self.source, self.destination, decision)
            for decisions in self._decided(waiting, self._names(journal)):
                self._file(journal, Batch(journal.length + 1, self.source, move, decisions))
            if journal.length:
                journal.publish()
            places = Counter(each.destination.partition("/")[0] or UNREADABLE for each in journal.decisions())
        return dict(sorted(places.items()))

    def _waiting(self, journal: Journal) -> tuple[list[Listed], list[Decision]]:
        """The files without a decision, and the decisions of those that have one."""
        known = defaultdict(list)
        for decision in journal.decisions():
            known[decision.file].append(decision)
        waiting, filed = [], []
        for file in files_in(self.source):
            location = storage.join(self.source, file.name)
            if location.startswith(f"{self.destination}/"):
                continue
            earlier = known.get(file.name, [])
            same = [each for each in earlier if each.stamp == file.stamp]
            if earlier and not same and file.size >= 0:  # touched or copied, perhaps not changed
                content = _hash(location)
                same = [each for each in earlier if each.hash == content]
            filed += same[:1]
            waiting += [] if same else [file]
        if not waiting and not known:
            raise UserError(f"There are no files to sort in {self.source}.")
        return waiting, filed

    def _names(self, journal: Journal) -> Names:
        names = Names()
        for decision in journal.decisions():
            names.take(decision.destination)
        if storage.is_s3(self.destination) or Path(self.destination).exists():
            for entry in storage.walk(self.destination):
                names.take(entry.name)
        return names

    def _decided(self, files: Sequence[Listed], names: Names) -> Iterator[list[Decision]]:
        if not files:
            return
        decide, size = self._decider(len(files))
        done = 0
        progress.emit(progress.Event("Sorting", done, len(files)))
        try:
            for part in chunks(files, size):
                decisions = decide(part)
                for decision in decisions:
                    decision.model = self.model
                    folder = folder_of(decision.label) if decision.status == OK else UNSURE_FOLDER
                    decision.destination = "" if decision.status == UNREADABLE else names.free(folder, decision.file)
                yield decisions
                done += len(part)
                progress.emit(progress.Event("Sorting", done, len(files)))
        finally:
            spark.stop()

    def _decider(self, count: int) -> tuple[Callable[[list[Listed]], list[Decision]], int]:
        model, compute = store.open_model(self.workspace, self.model), load_params(self.workspace.params).compute
        if count < SPARK_FROM and not compute.spark_master:
            return lambda files: deciding.decide(model, self.source, files), deciding.FILES_PER_TASK
        # The destination's bucket first: it is the one that may be written to.
        near = self.destination if storage.is_s3(self.destination) else self.source
        shipped = deciding.ship(model, spark.staging(compute, self.workspace.root, near))
        session = spark.session(compute, self.workspace.state)
        size = max(BATCH, 4 * deciding.FILES_PER_TASK * session.sparkContext.defaultParallelism)
        return lambda files: deciding.decide_on_spark(session, shipped, self.source, files), size

    def _resume(self, journal: Journal, batch: Batch) -> None:
        """Finish a batch that was cut short. A person may have used the folder since."""
        present: Counter[str] = Counter()
        wanted = {Path(each.destination).name for each in batch.decisions}
        settled = {each.destination for n in range(1, batch.number) for each in journal.batch(n).decisions}
        places = {}
        for entry in storage.walk(self.destination):
            location = storage.join(self.destination, entry.name)
            if entry.name.endswith(PARTIAL) and Path(entry.name).name.startswith("."):
                remove(Path(location))
            elif Path(entry.name).name in wanted and entry.name not in settled:
                places[entry.name] = _hash(location)
                present[places[entry.name]] += 1
        names = self._names(journal)
        in_place = [each for each in batch.decisions if places.get(each.destination) == each.hash]
        present.subtract(each.hash for each in in_place)
        done = {id(each) for each in in_place}
        for each in batch.decisions:
            if id(each) not in done and present[each.hash] > 0:  # copied, then moved by hand
                present[each.hash] -= 1
                done.add(id(each))
            elif id(each) not in done and each.destination in places:
                each.destination = names.free(each.destination.partition("/")[0], each.file)
        self._file(journal, batch, done)

    def _file(self, journal: Journal, batch: Batch, done: Collection[int] = ()) -> None:
        journal.begin(batch)

        def file(decision: Decision) -> bool:
            target = storage.join(self.destination, decision.destination)
            if decision.destination and id(decision) not in done:
                if storage.exists(target):
                    raise PassingError(f"{target} appeared during the sort.")
                try:
                    storage.copy(storage.join(batch.source, decision.file), target, keep_time=True)
                except FileNotFoundError:
                    decision.status, decision.reason, decision.destination = UNREADABLE, "vanished while sorting", ""
                    return False
            if batch.move:
                _release(batch.source, self.destination, decision)
            return True

        if not all(list(ordered_map(file, batch.decisions, threads=4))):
            journal.begin(batch)
        journal.finish()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """A folder holds its own lock. For S3 it is in the workspace, so it guards this machine only."""
        local = Path(self.destination) / storage.STAGING / "lock"
        path = self.workspace.state / f"sort-{digest(self.destination)}" if storage.is_s3(self.destination) else local
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(path, timeout=0):
                yield
        except Timeout:
            raise UserError(f"Another sort is filling {self.destination}: wait for it to end.") from None


def _hash(location: str) -> str:
    try:
        return hashlib.sha256(storage.read(location)).hexdigest()
    except OSError:
        return ""


def _release(source: str, destination: str, decision: Decision) -> None:
    """Remove a file from the heap, but only while its filed copy holds the very same bytes."""
    original, copy = storage.join(source, decision.file), storage.join(destination, decision.destination)
    if decision.destination and _hash(copy) == _hash(original) != "":
        storage.delete(original)


def open_job(workspace: Workspace, reference: str, source: str, destination: str) -> Sorting:
    source, destination = storage.absolute(source), storage.absolute(destination)
    if not storage.is_s3(source) and not Path(source).is_dir():
        raise UserError(f"{source} is not a folder.")
    if not storage.is_s3(destination) and Path(destination).is_file():
        raise UserError(f"{destination} is a file, not a folder to sort into.")
    if f"{source}/".startswith(f"{destination}/"):
        raise UserError(f"The heap {source} is inside the sorted folder: choose another destination.")
    name, version = store.resolve(workspace, reference)
    return Sorting(workspace, f"{name}@{version.version}", source, destination)
