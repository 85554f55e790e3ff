"""Sort one folder into another: classify the new files, and reclassify those that another model had sorted."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from vendimia import machine, progress, storage
from vendimia.config.params import load_params
from vendimia.data import spark
from vendimia.data.feedback import Batch as Labels
from vendimia.data.names import DECISIONS, UNSURE_FOLDER
from vendimia.data.naming import Naming
from vendimia.data.records import MODEL, PERSON, SOURCE
from vendimia.data.sources import locate
from vendimia.errors import TransientError, UserError
from vendimia.evaluation.drift import WINDOWS, Answer
from vendimia.layout import Workspace
from vendimia.listing import files_in, is_system_file
from vendimia.models.classifier import OK, UNFAMILIAR, UNREADABLE, UNSURE
from vendimia.parallel import chunks, ordered_map
from vendimia.sorting import deciding, filing
from vendimia.sorting.deciding import Decided
from vendimia.sorting.filing import content_hash
from vendimia.sorting.folders import place_key
from vendimia.sorting.journal import Batch, Decision, Journal, locked
from vendimia.sorting.kept import KeptFeatures
from vendimia.sorting.receipts import read_receipts
from vendimia.sorting.wording import Wording
from vendimia.storage import Listed
from vendimia.watching import status
from vendimia.watching.answers import AnswerLog
from vendimia.workspace import labels, renames, store
from vendimia.workspace.labels import Known
from vendimia.workspace.notes import note_sorted_folder
from vendimia.workspace.registry import Version

BATCH = 512
Decider = Callable[[str, list[Listed]], list[Decided]]
REASONS = {PERSON: "labelled by a person", SOURCE: "labelled in the source"}


@dataclass(frozen=True)
class Sorting:
    workspace: Workspace
    name: str
    version: Version  # fixed, so that a promotion midway changes nothing
    source: str
    destination: str
    gpu: bool = False

    @property
    def model(self) -> str:
        return f"{self.name}@{self.version.version}"

    @cached_property
    def _naming(self) -> Naming:
        return renames.naming_now(self.workspace, self.name)

    def preview(self) -> Iterator[Decision]:
        """The decisions that `run` would make."""
        journal = Journal(self.destination)
        waiting, present = self._waiting(journal)[0], storage.listing(self.destination)
        for decisions in self._decided(journal, waiting, present, keep_features=False):
            yield from decisions

    def run(self, *, move: bool = False) -> dict[str, int]:
        """Returns how many files each folder now holds, and how many were unreadable."""
        if move:
            _check_movable(self.workspace, self.source)
        with locked(self.workspace, self.destination):
            journal = Journal(self.destination)
            if not journal.length and storage.exists(storage.join(self.destination, DECISIONS)):
                raise UserError(f"{self.destination} has a {DECISIONS} that is not Vendimia's: choose another folder.")
            if journal.unfinished:
                filing.resume(journal, journal.unfinished)
            waiting, filed = self._waiting(journal)
            for decision in filed if move else ():
                filing.delete_original(self.source, self.destination, decision)
            moved, started, present = 0, journal.length, storage.listing(self.destination)
            for decisions in filter(None, self._decided(journal, waiting, present, keep_features=True)):
                filing.carry_out(journal, Batch(journal.length + 1, self.source, move, decisions, self._naming.renames))
                moved += sum(each.previous not in ("", each.destination) for each in decisions)
            if moved:
                progress.say(f"{moved:,} of the files sorted earlier went to another folder.")
            if journal.length:
                journal.publish()
                note_sorted_folder(self.workspace, self.name, self.destination)
            if journal.length > started:
                self._log([each for each in journal.decisions() if each.round == started])
                present = storage.listing(self.destination)
        places = [each.name.partition("/")[0] for each in present if "/" in each.name and not is_system_file(each.name)]
        places += [UNREADABLE for each in journal.decisions() if not each.destination]
        return dict(sorted(Counter(map(storage.printable, places)).items()))

    def _log(self, decisions: Sequence[Decision]) -> None:
        """In the order of their hashes, as a heap's own order may go class by class."""
        guessed = sorted((e for e in decisions if e.by == MODEL and e.status != UNREADABLE), key=lambda e: e.hash)
        answers = [(e.hash, Answer(e.guess, e.confidence, e.reason in UNFAMILIAR)) for e in guessed[: max(WINDOWS)]]
        with suppress(OSError, sqlite3.OperationalError):  # a read-only workspace can sort too
            (log := AnswerLog(self.workspace, self.name)).add(self.version, answers)
            if evidence := log.drift(self.version):
                progress.say(f"Recent pictures have drifted. {' '.join(evidence)}")
            status.show_in_report(self.workspace, self.name)

    def _waiting(self, journal: Journal) -> tuple[list[Listed], list[Decision]]:
        """The source's files without a decision, and the decisions of those that have one."""
        known = defaultdict(list)
        for decision in journal.decisions():
            if decision.reason not in filing.INTERRUPTED:
                known[decision.file].append(decision)
        waiting, filed = [], []
        for file in files_in(self.source):
            location = storage.join(self.source, file.name)
            if storage.is_within(location, self.destination):
                continue
            earlier = known.get(file.name, [])
            same = [each for each in earlier if each.stamp == file.stamp]
            if earlier and not same and file.size >= 0:  # touched or copied, perhaps not changed
                content = content_hash(location)
                same = [each for each in earlier if each.hash == content]
            filed += same[:1]
            waiting += [] if same else [file]
        if not waiting and not journal.length:
            raise UserError(f"There are no files to sort in {self.source}.")
        return waiting, filed

    def _outdated(
        self, journal: Journal, present: Sequence[Listed], known: Mapping[str, Known], stored: Sequence[Labels]
    ) -> list[tuple[Listed, Decision]]:
        """The sorted pictures whose model or label has changed since, except those that a person has moved."""
        filed = {place_key(each.destination): each for each in journal.decisions()}
        present = [entry for entry in present if not is_system_file(entry.name)]
        pairs = [(entry, filed[key]) for entry in present if (key := place_key(entry.name)) in filed]
        wording = Wording(self.workspace, self.name, journal)
        outdated = [(entry, each) for entry, each in pairs if self._is_outdated(each, known.get(each.hash), wording)]
        if not outdated:
            return []
        strays = [storage.join(self.destination, each.name) for each in present if place_key(each.name) not in filed]
        handled = {*read_receipts(self.destination, stored), *ordered_map(content_hash, strays)}
        return [(entry, each) for entry, each in outdated if each.hash not in handled]

    def _is_outdated(self, decision: Decision, known: Known | None, wording: Wording) -> bool:
        if decision.dataset != self.name:
            return False
        if wording.today(decision.label, decision) != decision.label:
            return True
        if known or decision.by != MODEL:
            return known != Known(decision.label, decision.by) or decision.status == UNSURE  # a label is never unsure
        return decision.model != self.model or decision.identity not in ("", self.version.identity)

    def _decided(
        self, journal: Journal, waiting: Sequence[Listed], present: Sequence[Listed], *, keep_features: bool
    ) -> Iterator[list[Decision]]:
        """Batches of decisions: first on the outdated files in the destination, then on the source's new ones."""
        today = renames.since(self.workspace, self.name, self.version, ())
        classes = list(map(today, self.version.record.get("classes", [])))
        try:
            stored = labels.batches(self.workspace, self.name)
            known = labels.known(self.workspace, self.name, stored, classes)
        except (UserError, TransientError) as error:
            progress.say(f"People's labels cannot be read, so the model alone files what is new. {error}")
            known, outdated = {}, []
        else:
            outdated = self._outdated(journal, present, known, stored)
        if not (total := len(outdated) + len(waiting)):
            progress.say("Nothing is new, and no earlier decision is outdated.")
            return
        names, started = filing.taken_names(journal, present), journal.length
        decider, size = self._decider(total, len(present), kept := KeptFeatures(self.workspace, self.destination))

        def decide(folder: str, files: list[Listed]) -> Iterator[Decision]:
            for part in decider(folder, files):
                if keep_features:
                    kept.add(part.features)
                yield from part.decisions

        def placed(decision: Decision) -> Decision:
            decision.model, decision.identity, decision.round = self.model, self.version.identity, started
            if decision.status == UNREADABLE:
                return decision
            decision.guess, decision.label = decision.label, today(decision.label)
            if given := known.get(decision.hash):
                decision = replace(
                    decision, label=given.label, by=given.by, confidence=1.0, status=OK, reason=REASONS[given.by]
                )
            folder = names.folder(decision.label) if decision.status == OK else UNSURE_FOLDER
            stays = decision.previous.partition("/")[0] == folder
            return replace(decision, destination=decision.previous if stays else names.free(folder, decision.file))

        done = 0
        progress.emit(progress.Event("Sorting", done, total))
        try:
            for pairs in chunks(outdated, size):
                yield [
                    placed(replace(new, file=old.file, stamp=old.stamp, previous=old.destination))
                    for new, (_, old) in zip(decide(self.destination, [file for file, _ in pairs]), pairs, strict=True)
                    if new.hash == old.hash and new.status != UNREADABLE
                ]
                progress.emit(progress.Event("Sorting", done := done + len(pairs), total))
            for files in chunks(waiting, size):
                yield [placed(decision) for decision in decide(self.source, files)]
                progress.emit(progress.Event("Sorting", done := done + len(files), total))
        finally:
            spark.stop()

    def _decider(self, count: int, filed: int, kept: KeptFeatures) -> tuple[Decider, int]:
        """A function that classifies files below a folder, and how many to give it at a time."""
        compute = load_params(self.workspace.params).compute
        # The destination's bucket first: it is the one that may be written to.
        site = spark.Site(
            compute, self.workspace, self.destination if storage.is_url(self.destination) else self.source
        )
        gpu = self.gpu and (not compute.spark_master or machine.has_gpu())  # a cluster's driver need not have one
        model = store.open_model(self.workspace, self.model, gpu=gpu, lazy=True)
        # A few-shot model is probably sorting the heap that it was trained on.
        new = count - (kept.trained_count(model.first) if model.bundle.is_few_shot else 0)
        if not site.repays(new, count + filed) or (gpu and not compute.spark_master):
            return lambda folder, files: [deciding.decide(model, folder, files, kept=kept)], deciding.FILES_PER_TASK
        shipped, session = site.ship(model.bundle.files, f"models/{model.bundle.identity}"), site.session()
        size = max(BATCH, 4 * deciding.FILES_PER_TASK * spark.slots(session))
        near = kept if spark.is_local(compute) else None  # other machines need not see the cache
        return partial(deciding.decide_on_spark, session, shipped, gpu=self.gpu, kept=near), size


def open_job(workspace: Workspace, reference: str, source: str, destination: str, *, gpu: bool = False) -> Sorting:
    source, destination = storage.absolute(source), storage.absolute(destination)
    if not storage.is_url(source) and not Path(source).is_dir():
        raise UserError(f"{source} is not a folder.")
    if not storage.is_url(destination) and Path(destination).is_file():
        raise UserError(f"{destination} is a file, not a folder to sort into.")
    if storage.is_within(source, destination):
        raise UserError(f"The heap {source} is inside the sorted folder: choose another destination.")
    name, version = store.resolve(workspace, reference)
    _check_destination(workspace, destination)
    if gpu and not load_params(workspace.params).compute.spark_master:
        machine.require_gpu()
    return Sorting(workspace, name, version, source, destination, gpu)


def _check_destination(workspace: Workspace, destination: str) -> None:
    for name, dataset in load_params(workspace.params).datasets.items():
        if storage.is_within(destination, storage.absolute(locate(dataset.source, workspace.root))):
            raise UserError(
                f"{destination} is in the source of '{name}', where the model's guesses would pass for people's "
                "labels: sort into another folder, and add them with `vendimia feedback --include-guesses`."
            )
        if any(
            storage.is_within(destination, storage.absolute(str(output))) for output in workspace.dataset(name).outputs
        ):
            raise UserError(f"{destination} is in a folder that the next run rewrites: choose another destination.")


def _check_movable(workspace: Workspace, source: str) -> None:
    for name, dataset in load_params(workspace.params).datasets.items():
        if dataset.classes and storage.is_within(source, storage.absolute(locate(dataset.source, workspace.root))):
            raise UserError(f"{source} is the source of '{name}', which every run reads: sort it without --move.")
