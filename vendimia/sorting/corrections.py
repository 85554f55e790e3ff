"""`vendimia feedback`: store the decisions that a person made in a sorted folder, or undo them."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from vendimia import progress, storage
from vendimia.config.params import known_dataset, load_params
from vendimia.data import feedback
from vendimia.data.feedback import Batch, Change, Label
from vendimia.data.names import UNSURE_FOLDER, label_key
from vendimia.data.records import MIN_PER_CLASS, MODEL, PERSON
from vendimia.errors import UserError, describe, is_disk_full
from vendimia.images.decode import Unreadable, decode
from vendimia.layout import Workspace
from vendimia.models.classifier import content_of
from vendimia.parallel import ordered_map
from vendimia.sorting import moves
from vendimia.sorting.folders import folder_of, label_of
from vendimia.sorting.heap import files_in
from vendimia.sorting.journal import Decision, Journal, locked
from vendimia.sorting.moves import FoundFile, Move, folder_key
from vendimia.sorting.receipts import Receipt, read_receipts, write_receipts
from vendimia.workspace import labels, store
from vendimia.workspace.guard import exclusive


def learn(
    workspace: Workspace, name: str, folder: str, *, guesses: bool = False, dry_run: bool = False
) -> list[Change]:
    """Add the folder's new decisions to the data set. Returns what that changes."""
    datasets = load_params(workspace.params).datasets
    rename = datasets[known_dataset(datasets, name)].rename
    _decisions(name, folder)  # before a lock is made in what may be any folder
    with ExitStack() as locks:
        if not dry_run:
            locks.enter_context(exclusive(workspace))
            with suppress(OSError):  # no sort can write to a read-only folder either
                locks.enter_context(locked(workspace, folder))
        decisions, stored = _decisions(name, folder), labels.batches(workspace, name)
        earlier, receipts = feedback.latest(stored), read_receipts(folder, stored)
        versions = store.open_registry(workspace, name).versions
        by_model = {f"{name}@{version.version}": version.record.get("classes", []) for version in versions}
        classes = [*rename, *(label for known in by_model.values() for label in known)]
        spellings = [*(each.label for each in earlier.values()), *(each.label for each in decisions), *classes]
        by_folder = {folder_key(folder_of(label)): label for label in dict.fromkeys(spellings) if label} | {
            UNSURE_FOLDER: ""
        }

        def label(file: FoundFile, by: str) -> Label:
            text = by_folder.get(folder_key(file.folder), label_of(storage.printable(file.folder)))
            location = storage.join(folder, file.path)
            return Label(label=text, by=by, name=storage.printable(Path(file.path).name), location=location)

        found = _without_renames(folder, _survey(folder, decisions, by_folder), decisions, by_model)
        moved = _unambiguous(moves.find_moves(found, decisions, receipts))
        given = {key: label(move.targets[0], PERSON) for key, move in moved.items() if move.targets}
        unmoved = _unmoved(name, found, decisions, {*moved, *receipts})
        if guesses:
            given |= {key: label(file, MODEL) for key, file in unmoved.items() if _may_guess(earlier.get(key))}
        new = {key: each for key, each in given.items() if _is_news(each, earlier.get(key))}
        batch = Batch(name=feedback.next_name(stored, sorted(new)), labels=new, origin=storage.printable(folder))

        if not dry_run:
            _acknowledge(folder, moved, batch, earlier, receipts)
            if new:
                labels.add(workspace, name, batch)
    _mention_outranked({key: label(file, MODEL) for key, file in unmoved.items()}, earlier)
    _mention_small_classes(earlier | new, classes)
    return labels.changes_by(batch, stored)


def undo(workspace: Workspace, name: str, folder: str | None, *, dry_run: bool = False) -> list[Change]:
    """Cancel the last feedback, or the last from this folder. Returns what that changes."""
    known_dataset(load_params(workspace.params).datasets, name)
    with ExitStack() as locks:
        if not dry_run:
            locks.enter_context(exclusive(workspace))
        candidates = feedback.in_force(labels.batches(workspace, name))
        if folder:
            candidates = [batch for batch in candidates if batch.origin in ("", storage.printable(folder))]
        if not candidates:
            where = f" from {folder}: without a folder, --undo takes the last from anywhere" if folder else ""
            raise UserError(f"'{name}' has no feedback to undo{where}.")
        return labels.undo(workspace, name, candidates[-1], dry_run=dry_run)


def _decisions(name: str, folder: str) -> list[Decision]:
    journal = Journal(folder)
    decisions = [decision for decision in journal.decisions() if decision.destination]
    if not any(decision.dataset == name for decision in decisions):
        raise UserError(f"{folder} was not sorted with '{name}': name the DEST of a `vendimia sort {name}`.")
    if journal.unfinished and any(decision.previous for decision in journal.unfinished.decisions):
        raise UserError(f"A sort is moving files within {folder}, or was cut short: let it end, or run it again.")
    return decisions


def _survey(folder: str, decisions: Sequence[Decision], known: Collection[str]) -> list[FoundFile]:
    """The pictures in the folder's subfolders, less those that were edited where they lay."""
    paths = [entry.name for entry in files_in(folder) if "/" in entry.name]
    sorted_here = {decision.hash for decision in decisions}

    def identify(path: str) -> FoundFile | None:
        content = content_of(storage.join(folder, path))
        try:
            if isinstance(content, Unreadable):
                raise content
            key = hashlib.sha256(content).hexdigest()
            if key not in sorted_here:  # brought in by hand
                decode(content)
        except Unreadable as reason:
            progress.say(f"{storage.printable(path)} is unreadable: {reason}.")
            return None
        return FoundFile(path, key, moves.class_folder(path, known))

    found = [file for file in progress.track(ordered_map(identify, paths), "Reading", len(paths)) if file]
    edited = set(moves.edited_in_place(found, decisions))
    for file in sorted(edited, key=lambda file: file.path):
        progress.say(f"{storage.printable(file.path)} has changed where `sort` put it, so it is not used.")
    return [file for file in found if file not in edited]


def _without_renames(
    folder: str, found: Sequence[FoundFile], decisions: Sequence[Decision], classes: Mapping[str, Sequence[str]]
) -> list[FoundFile]:
    """Renaming a class folder moves no picture: it must not turn all the model's guesses into a person's labels."""
    empty = [] if storage.is_s3(folder) else [path.name for path in Path(folder).iterdir()]
    present = set(map(folder_key, {*empty, *(file.folder for file in found)}))
    keys = {
        model: {folder_key(folder_of(label)) for label in classes.get(model, ())}
        for model in {each.model for each in decisions}
    }
    former = moves.renamed_folders(found, decisions, keys, present)
    for new, old in sorted({(file.folder, old) for file, old in former.items()}):
        progress.say(
            f"{new}/ looks like {old}/ under another name, so it counts as that. To rename the class, use the setting "
            f"'rename'. If you did move these pictures to a new class, make the folder {old}/ again."
        )
    return [replace(file, folder=former.get(file, file.folder)) for file in found]


def _unambiguous(moved: Mapping[str, Move]) -> dict[str, Move]:
    for move in moved.values():
        if len(move.targets) > 1:
            paths = " and ".join(storage.printable(file.path) for file in move.targets)
            progress.say(f"{paths} are one picture in several classes' folders, so it is not used.")
    return {key: move for key, move in moved.items() if len(move.targets) <= 1}


def _unmoved(
    name: str, found: Sequence[FoundFile], decisions: Sequence[Decision], handled: Collection[str]
) -> dict[str, FoundFile]:
    """The pictures that lie where this data set's model put them, by content hash."""
    guessed = {(each.hash, folder_key(each.folder)) for each in decisions if each.by == MODEL and each.dataset == name}
    return {f.hash: f for f in found if f.hash not in handled and (f.hash, folder_key(f.folder)) in guessed}


def _may_guess(before: Label | None) -> bool:
    return before is None or before.by == MODEL


def _is_news(label: Label, before: Label | None) -> bool:
    if before is None or not before.label:
        return bool(label.label)
    return (label_key(label.label), label.by) != (label_key(before.label), before.by)


def _acknowledge(
    folder: str, moved: Mapping[str, Move], batch: Batch, earlier: Mapping[str, Label], receipts: Mapping[str, Receipt]
) -> None:
    """Write the receipts, each in the name of the batch that holds what the person decided."""

    def holder(key: str) -> str:
        if key in batch.labels:
            return batch.name
        before = earlier.get(key) if moved[key].targets else receipts.get(key)
        return before.batch if before else ""

    try:
        if moved:
            write_receipts(folder, {key: Receipt(move.net, holder(key)) for key, move in moved.items()})
    except (OSError, UserError) as error:
        if is_disk_full(error):
            raise
        progress.say(f"{folder} is read-only ({describe(error)}), so another `feedback` would take its moves again.")


def _mention_outranked(guesses: Mapping[str, Label], earlier: Mapping[str, Label]) -> None:
    given = {key: earlier[key].label for key in guesses.keys() & earlier.keys() if earlier[key].by == PERSON}
    if count := sum(label_key(label) not in ("", label_key(guesses[key].label)) for key, label in given.items()):
        progress.say(
            f"{count:,} of the pictures that lie where the model put them have another label from a person, and keep "
            "it. Sorting into this folder again files them under it."
        )


def _mention_small_classes(current: Mapping[str, Label], classes: Collection[str]) -> None:
    known = {"", *map(label_key, classes)}
    new = [each.label for each in current.values() if each.by == PERSON and label_key(each.label) not in known]
    sizes = Counter(map(label_key, new))
    for label in sorted({label for label in new if sizes[label_key(label)] < MIN_PER_CLASS}):
        progress.say(
            f"The new class '{label}' needs at least {MIN_PER_CLASS} pictures. Its labels are kept until then."
        )
