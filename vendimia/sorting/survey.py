"""List and hash the pictures of a sorted folder, for `feedback`."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from vendimia import progress, storage
from vendimia.data.names import DECISIONS
from vendimia.images.decode import Unreadable, decode
from vendimia.listing import files_in
from vendimia.models.classifier import content_of
from vendimia.parallel import ordered_map
from vendimia.sorting import moves
from vendimia.sorting.folders import folder_key, folder_of
from vendimia.sorting.journal import Decision, Journal
from vendimia.sorting.moves import FoundFile


def survey(journal: Journal, name: str, known: Collection[str]) -> list[FoundFile]:
    """Leaves out in-place edits and other data sets' pictures. `known` holds the classes' folders."""
    decisions = journal.filed()
    sorted_here = {decision.hash for decision in decisions}

    def identify(path: str) -> FoundFile | None:
        content = content_of(storage.join(journal.destination, path))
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

    paths = _paths(journal.destination)
    found = [file for file in progress.track(ordered_map(identify, paths), "Reading", len(paths)) if file]
    edited = moves.edited_in_place(found, decisions)
    for file in edited:
        progress.say(
            f"{storage.printable(file.path)} looks like an edit of a picture that `sort` put there, so it is not used. "
            "To give it that label, name it anew."
        )
    for folder in sorted(shared := moves.shared_folders(found, decisions)):
        progress.say(
            f"{storage.printable(folder)}/ holds two classes whose names differ only in letter case, which this disk "
            "ignores, so its pictures are not used. Sort into a new folder, where each gets its own."
        )
    ignored = {*edited, *moves.stale_copies(found, decisions, journal.vacated)}
    ignored |= {file for file in found if file.folder in shared}
    foreign = sorted_here - {decision.hash for decision in decisions if decision.dataset == name}
    return [file for file in found if file not in ignored and file.hash not in foreign]


def _paths(folder: str) -> list[str]:
    paths = [entry.name for entry in files_in(folder) if "/" in entry.name]
    inner = tuple(path.removesuffix(DECISIONS) for path in paths if path.endswith(f"/{DECISIONS}"))
    for other in inner:
        progress.say(f"{storage.printable(other)} is another sorted folder: give it a `feedback` of its own.")
    return [path for path in paths if not path.startswith(inner)]


def without_whole_folders(
    folder: str, found: Sequence[FoundFile], decisions: Sequence[Decision], classes: Mapping[str, Sequence[str]]
) -> list[FoundFile]:
    """Renaming or copying a class folder must not turn the model's guesses into a person's labels.

    `classes` holds each model version's. A deleted version is assumed to have had those of all the others.
    """
    empty = [] if storage.is_url(folder) else [path.name for path in Path(folder).iterdir()]
    present = set(map(folder_key, {*empty, *(file.folder for file in found)}))
    every = {label for labels in classes.values() for label in labels}
    models = {each.model for each in decisions}
    keys = {model: {folder_key(folder_of(label)) for label in classes.get(model) or every} for model in models}
    whole = moves.whole_folders(found, decisions, keys, present)
    for new, old in whole.items():
        progress.say(
            f"{storage.printable(new)}/ looks like {old}/ renamed or copied, so its pictures are not used. If you did "
            "check that they are of that new class, add --whole-folders. To rename a class, use the setting 'rename'."
        )
    skipped = {file.hash for file in found if file.folder in whole}
    return [file for file in found if file.hash not in skipped]
