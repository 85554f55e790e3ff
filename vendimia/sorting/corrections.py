"""`vendimia feedback`: store the decisions that a person made in a sorted folder, or undo them."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from vendimia import progress, storage
from vendimia.config.params import known_dataset, load_params
from vendimia.data import feedback
from vendimia.data.feedback import Batch, Change, Label
from vendimia.data.names import UNSURE_FOLDER, label_key, none_spellings
from vendimia.data.records import MIN_PER_CLASS, MODEL, PERSON
from vendimia.errors import UserError, describe, is_disk_full
from vendimia.layout import Workspace
from vendimia.sorting import moves
from vendimia.sorting.folders import folder_key, folder_of, label_of
from vendimia.sorting.journal import Decision, Journal, locked
from vendimia.sorting.moves import FoundFile, Move
from vendimia.sorting.receipts import Receipt, read_receipts, write_receipts
from vendimia.sorting.survey import survey, without_whole_folders
from vendimia.sorting.wording import Wording
from vendimia.workspace import labels, store
from vendimia.workspace.guard import exclusive
from vendimia.workspace.notes import note_sorted_folder


def learn(
    workspace: Workspace,
    name: str,
    folder: str,
    *,
    guesses: bool = False,
    whole_folders: bool = False,
    dry_run: bool = False,
) -> list[Change]:
    """Add the folder's new decisions to the data set. Returns what that changes."""
    datasets = load_params(workspace.params).datasets
    dataset = datasets[known_dataset(datasets, name)]
    with nullcontext() if dry_run else _locked(workspace, folder):
        wording = Wording(workspace, name, journal := _journal(name, folder))
        stored = feedback.renamed(labels.batches(workspace, name), wording.naming)
        decisions, earlier, receipts = journal.filed(), feedback.latest(stored), read_receipts(folder, stored)
        versions = store.open_registry(workspace, name).versions
        by_model = {f"{name}@{version.version}": version.record.get("classes", []) for version in versions}
        new_names = [new for rename in wording.naming.renames for new in rename.values()]
        by_model = {model: [*known, *new_names] if known else [] for model, known in by_model.items()}
        classes = [*dataset.rename, *(label for known in by_model.values() for label in known)]
        by_folder = _labels_by_folder(earlier, decisions, classes)

        found = survey(journal, name, by_folder)
        if not whole_folders:
            found = without_whole_folders(folder, found, [d for d in decisions if d.hash not in receipts], by_model)
        moved = _unambiguous(moves.find_moves(found, decisions, receipts))
        unmoved = _unmoved(found, decisions, {*moved, *receipts})

        # A sort leaves a moved picture alone, so its own last decision dates the move, unless it had moved before.
        last = max((each for each in decisions if each.dataset == name), key=lambda each: each.round)
        dated = {each.hash: each for each in decisions if each.hash not in receipts}

        def label(file: FoundFile, by: str) -> Label:
            given = _label(folder, by_folder, earlier, file, by)
            return replace(given, label=wording.today(given.label, dated.get(file.hash, last)))

        given = {key: label(move.targets[0], PERSON) for key, move in moved.items() if move.targets}
        taken = _taken_in_format_1({k: each for k, each in given.items() if k not in receipts}, decisions, stored)
        offered = {key: each for key, each in given.items() if key not in taken}
        if guesses:
            offered |= {key: label(file, MODEL) for key, file in unmoved.items()}
        new = {key: each for key, each in offered.items() if _is_worth_storing(each, earlier.get(key))}
        title, origin = feedback.next_name(stored, sorted(new)), storage.printable(folder)
        batch = Batch(name=title, labels=new, origin=origin, renames=wording.naming.renames)

        if not dry_run:
            holders = {key: each.batch for key, each in receipts.items() if key not in given}
            holders |= taken | dict.fromkeys(new, batch.name)
            _acknowledge(folder, {key: Receipt(move.net, holders.get(key, "")) for key, move in moved.items()})
            if new:
                labels.add(workspace, name, batch)
            note_sorted_folder(workspace, name, folder)
    _mention_outranked({key: label(unmoved[key], MODEL) for key in unmoved.keys() & earlier.keys()}, earlier)
    _mention_new_classes(earlier | new, classes, 1 if dataset.is_few_shot else MIN_PER_CLASS)
    return labels.changes_by(batch, stored)


def undo(workspace: Workspace, name: str, folder: str | None, *, dry_run: bool = False) -> list[Change]:
    """Cancel the last feedback, or the last from this folder. Returns what that changes."""
    known_dataset(load_params(workspace.params).datasets, name)
    with nullcontext() if dry_run else exclusive(workspace):
        stored = labels.batches(workspace, name)
        undoable = [
            each for each in feedback.in_force(stored) if not folder or each.origin == storage.printable(folder)
        ]
        if not undoable:
            where = f" from {folder}: without a folder, --undo takes the last from anywhere" if folder else ""
            raise UserError(f"'{name}' has no feedback to undo{where}.")
        last = undoable[-1]
        progress.say(
            f"That is the feedback of {last.time:%Y-%m-%d %H:%M} UTC, from {last.origin or 'a sorted folder'}."
        )
        batch = Batch(name=feedback.next_name(stored, last.name), undoes=last.name)
        if not dry_run:
            labels.add(workspace, name, batch)
    return labels.changes_by(batch, stored)


@contextmanager
def _locked(workspace: Workspace, folder: str) -> Iterator[None]:
    with exclusive(workspace), ExitStack() as locks:
        if storage.is_url(folder) or Path(folder, storage.STAGING).is_dir():
            with suppress(OSError):  # no sort can write to a read-only folder either
                locks.enter_context(locked(workspace, folder))
        yield


def _journal(name: str, folder: str) -> Journal:
    journal = Journal(folder)
    if not any(decision.dataset == name for decision in journal.filed()):
        raise UserError(f"{folder} was not sorted with '{name}': name the DEST of a `vendimia sort {name}`.")
    if journal.unfinished and any(decision.previous for decision in journal.unfinished.decisions):
        raise UserError(f"A sort is moving files within {folder}, or was cut short: let it end, or run it again.")
    return journal


def _labels_by_folder(
    earlier: Mapping[str, Label], decisions: Sequence[Decision], classes: Sequence[str]
) -> dict[str, str]:
    """The label that each known folder stands for, by `folder_key`."""
    spellings = [*(each.label for each in earlier.values()), *(each.label for each in decisions), *classes]
    known = {folder_key(folder_of(label)): label for label in dict.fromkeys(spellings) if label}
    return none_spellings(known.values()) | known | {UNSURE_FOLDER: ""}


def _label(folder: str, by_folder: Mapping[str, str], earlier: Mapping[str, Label], file: FoundFile, by: str) -> Label:
    text = by_folder.get(folder_key(file.folder), label_of(storage.printable(file.folder)))
    name = storage.printable(Path(file.path).name)
    if name in earlier:  # one of the store's own copies, which are named by their hash
        name = earlier[name].name
    return Label(label=text, by=by, name=name, location=storage.join(folder, file.path))


def _unambiguous(moved: Mapping[str, Move]) -> dict[str, Move]:
    for move in moved.values():
        if len(move.targets) > 1:
            paths = " and ".join(storage.printable(file.path) for file in move.targets)
            progress.say(f"{paths} are one picture in several classes' folders, so it is not used.")
    return {key: move for key, move in moved.items() if len(move.targets) <= 1}


def _taken_in_format_1(
    given: Mapping[str, Label], decisions: Sequence[Decision], stored: Sequence[Batch]
) -> dict[str, str]:
    """For each move that release 0.1.0 already stored, the batch that holds it. That release wrote no receipts.

    It could also overwrite a label without a person's move. Such a move is left out, so that it is stored again.
    """
    old = [batch for batch in feedback.in_force(stored) if not batch.origin]
    filed, last = {decision.hash for decision in decisions if not decision.identity}, feedback.latest(old)
    relabelled = {key for batch in feedback.in_force(stored) if batch.origin for key in batch.labels}
    return {
        key: batch.name
        for batch in old
        for key, each in batch.labels.items()
        if key in given and key in filed and (each.by, label_key(each.label)) == (PERSON, label_key(given[key].label))
        if key in relabelled or each is last[key]
    }


def _unmoved(
    found: Sequence[FoundFile], decisions: Sequence[Decision], handled: Collection[str]
) -> dict[str, FoundFile]:
    """The pictures that lie where the model put them, by content hash."""
    guessed = {(each.hash, folder_key(each.folder)) for each in decisions if each.by == MODEL}
    return {f.hash: f for f in found if f.hash not in handled and (f.hash, folder_key(f.folder)) in guessed}


def _is_worth_storing(new: Label, before: Label | None) -> bool:
    """A withdrawal needs a label to withdraw, and a guess replaces only a different guess."""
    if not new.label and not (before and before.label):
        return False
    return new.by == PERSON or before is None or (before.by == MODEL and before.label != new.label)


def _acknowledge(folder: str, receipts: Mapping[str, Receipt]) -> None:
    try:
        if receipts:
            write_receipts(folder, receipts)
    except (OSError, UserError) as error:
        if is_disk_full(error):
            raise
        progress.say(f"{folder} is read-only ({describe(error)}), so another `feedback` would take its moves again.")


def _mention_outranked(unmoved: Mapping[str, Label], earlier: Mapping[str, Label]) -> None:
    given = {key: earlier[key].label for key in unmoved if earlier[key].by == PERSON}
    if count := sum(label_key(label) not in ("", label_key(unmoved[key].label)) for key, label in given.items()):
        progress.say(
            f"A person's label stands against where the model put {count:,} of the pictures. Sorting into this folder "
            "again files them under it."
        )


def _mention_new_classes(current: Mapping[str, Label], classes: Collection[str], needed: int) -> None:
    known = {"", *map(label_key, classes)}
    new = [each.label for each in current.values() if each.by == PERSON and label_key(each.label) not in known]
    sizes = Counter(map(label_key, new))
    for label in sorted(set(new)):
        if (size := sizes[label_key(label)]) < needed:
            progress.say(f"The new class '{label}' needs at least {needed} pictures. Its labels are kept until then.")
        else:
            progress.say(f"'{label}' is a new class, of {size:,} pictures.")
