"""Copy or move the files of a batch of decisions, and resume an interrupted batch. Nothing is overwritten."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vendimia import storage
from vendimia.errors import TransientError
from vendimia.files import draft_owner
from vendimia.models.classifier import UNREADABLE
from vendimia.parallel import ordered_map
from vendimia.sorting.folders import Names, place_key
from vendimia.sorting.journal import Batch, Decision, Journal
from vendimia.storage import Listed

VANISHED, CHANGED = INTERRUPTED = ("vanished while sorting", "changed while sorting")


def content_hash(location: str) -> str:
    """Empty for a file that cannot be read."""
    try:
        return hashlib.sha256(storage.read(location)).hexdigest()
    except OSError:
        return ""


def carry_out(journal: Journal, batch: Batch, copied: Collection[int] = ()) -> None:
    """`copied` holds the positions of the decisions whose files are in the sorted folder already."""
    journal.begin(batch)

    def place(numbered: tuple[int, Decision]) -> Decision | None:
        position, decision = numbered
        if decision.previous:
            return decision if _refile(journal.destination, decision) else None
        if decision.destination and position not in copied and (problem := _copy(batch, journal, decision)):
            return replace(decision, status=UNREADABLE, reason=problem, destination="")
        if batch.move:
            delete_original(batch.source, journal.destination, decision)
        return decision

    outcomes = [decision for decision in ordered_map(place, enumerate(batch.decisions), threads=4) if decision]
    if outcomes != batch.decisions:
        journal.begin(replace(batch, decisions=outcomes))
    journal.finish()


def _copy(batch: Batch, journal: Journal, decision: Decision) -> str:
    """Returns why the file was not copied, if it was not."""
    original = storage.join(batch.source, decision.file)
    target = storage.join(journal.destination, decision.destination)
    if storage.exists(target):
        raise TransientError(f"{target} appeared during the sort.")
    try:
        storage.copy(original, target, keep_time=True)
    except FileNotFoundError:
        return VANISHED
    with suppress(FileNotFoundError):
        if storage.stamp(original) == decision.stamp:
            return ""
    if content_hash(target) == decision.hash:
        return ""
    storage.delete(target)  # not the picture that was classified
    return CHANGED


def _refile(destination: str, decision: Decision) -> bool:
    """Move a sorted picture to its new place, unless a person has moved or changed it."""
    if decision.previous == decision.destination:
        return True
    old, new = (storage.join(destination, place) for place in (decision.previous, decision.destination))
    is_there = content_hash(old) == decision.hash
    if not storage.exists(new):
        if is_there:
            storage.move(old, new)
        return is_there
    was_moved = content_hash(new) == decision.hash  # before a kill
    if was_moved and is_there:
        storage.delete(old)
    return was_moved


def delete_original(source: str, destination: str, decision: Decision) -> None:
    """Delete a source file, but only if its sorted copy is another file with the same bytes."""
    original, copy = storage.join(source, decision.file), storage.join(destination, decision.destination)
    is_distinct = decision.destination and not storage.is_same_file(original, copy)
    if is_distinct and content_hash(copy) == content_hash(original) != "":
        storage.delete(original)


def taken_names(journal: Journal, present: Iterable[Listed]) -> Names:
    """Whether the disk ignores letter case shows in the journal's folder, which a sort has made before it files."""
    taken = [*(entry.name for entry in present), *(each.destination for each in journal.decisions())]
    ignores_case = Path(journal.destination, storage.STAGING.upper()).exists()
    return Names(taken, ignores_case=ignores_case)


def resume(journal: Journal, batch: Batch) -> None:
    """Finish a batch that was cut short. A person may have used the folder since."""
    copies = {position: each for position, each in enumerate(batch.decisions) if not each.previous}
    wanted = {storage.folded(Path(each.destination).name) for each in copies.values()}
    settled = {place_key(each.destination) for each in journal.finished()}
    places, present = {}, storage.listing(journal.destination)
    for entry in present:
        location = storage.join(journal.destination, entry.name)
        if draft_owner(Path(entry.name).name):
            storage.delete(location)
        elif storage.folded(Path(entry.name).name) in wanted and place_key(entry.name) not in settled:
            places[place_key(entry.name)] = content_hash(location)
    copied = {position for position, each in copies.items() if places.get(place_key(each.destination)) == each.hash}
    spare = Counter(places.values()) - Counter(copies[position].hash for position in copied)
    names = taken_names(journal, present)
    for position, each in copies.items():
        if position not in copied and spare[each.hash] > 0:  # copied, then moved by hand
            spare[each.hash] -= 1
            copied.add(position)
        elif position not in copied and place_key(each.destination) in places:
            each.destination = names.free(each.folder, each.file)
    carry_out(journal, batch, copied)
