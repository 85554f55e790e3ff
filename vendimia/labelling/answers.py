"""`vendimia feedback` with a table: a person's answers to the queue, or labels for any other pictures."""

import difflib
import hashlib
import posixpath
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from vendimia import progress, storage
from vendimia.data import feedback, label_tables
from vendimia.data.columns import known as known_columns
from vendimia.data.feedback import Batch, Change, Label
from vendimia.data.label_tables import Table
from vendimia.data.lookup import Files
from vendimia.data.names import FILE_COLUMNS, LABEL_COLUMNS, label_key, letters, listed, none_spellings, tidy
from vendimia.data.records import CHOSEN, DRAWN, PERSON, SUSPECTED
from vendimia.errors import UserError
from vendimia.images.decode import Unreadable, decode
from vendimia.labelling.guesses import AT_RANDOM, DOUBTED_LABEL
from vendimia.labelling.pool import Pool
from vendimia.layout import Workspace
from vendimia.models.classifier import content_of
from vendimia.parallel import ordered_map
from vendimia.workspace import labels
from vendimia.workspace.guard import exclusive
from vendimia.workspace.notes import editing_notes, read_notes

# What people type, unless a class has that name.
_SKIP_WORDS = ("", "skip", "?", "-", "unsure", "_unsure")


@dataclass(frozen=True)
class _Picture:
    hash: str
    name: str
    location: str = ""  # empty if it is the pool's


def take(workspace: Workspace, name: str, location: str, *, checked: bool, dry_run: bool) -> list[Change]:
    """Store the table's labels, or none of them. Returns what that changes."""
    if not storage.exists(location):
        raise UserError(f"There is no file {location}.")
    data, notes = storage.read(location, label_tables.MAX_BYTES + 1), read_notes(workspace, name)
    with nullcontext() if dry_run else exclusive(workspace):
        pool = Pool(workspace, name)
        stored = feedback.renamed(labels.batches(workspace, name), pool.naming)
        known = pool.labels(stored)
        table, files, answers = _read(data, posixpath.basename(location))
        if not checked:
            _check_not_guesses(table, files, answers, hashlib.sha256(data).hexdigest() in notes.printed)
        spellings = {label_key(each): each for each in (*(k.label for k in known.values()), *pool.classes)}
        spellings = dict.fromkeys(_SKIP_WORDS, "") | none_spellings(spellings.values()) | spellings
        classes = set(spellings.values()) | set(pool.dataset.rename)
        loosely = {_loose(each): each for each in sorted(classes - {""})}
        given = [spellings.setdefault(label_key(c), loosely.get(_loose(c), tidy(c))) for c in table.columns[answers]]
        pictures = _pictures(table, files, given, pool, location, notes.offered)

        reasons, earlier = known_columns(table.columns, ["reason"]), feedback.latest(stored)
        new: dict[str, Label] = {}
        for row, (picture, label) in enumerate(zip(pictures, given, strict=True)):
            if picture and label:
                if picture.hash in new and new[picture.hash].label != label:
                    raise UserError(
                        f"{table.place(row)}: an earlier row labels that picture '{new[picture.hash].label}'."
                    )
                picked = _picked(table.columns[reasons[0]][row]) if reasons else notes.picked.get(picture.hash, "")
                new[picture.hash] = Label(
                    label=label, by=PERSON, name=picture.name, location=picture.location, picked=picked
                )
        confirmed = feedback.confirmed(stored)
        new = {key: each for key, each in new.items() if _is_news(each, earlier.get(key), key in confirmed)}
        title, origin = feedback.next_name(stored, sorted(new)), storage.printable(location)
        batch = Batch(name=title, labels=new, origin=origin, renames=pool.naming.renames)
        if not dry_run:
            if new:
                labels.add(
                    workspace,
                    name,
                    batch,
                    lambda key: storage.read(at) if (at := new[key].location) else pool.read(key),
                )
            skipped = [each.hash for each, label in zip(pictures, given, strict=True) if each and not label]
            with editing_notes(workspace, name) as kept:
                kept.skipped = sorted({*kept.skipped, *(key for key in skipped if key in kept.picked)})
    for label in sorted(set(given) - classes):
        close = difflib.get_close_matches(label, classes - {""}, n=1)
        progress.say(
            f"'{label}' is a new class."
            + (f" If you meant '{close[0]}', correct it and run this again." if close else "")
        )
    return labels.changes_by(batch, stored)


def _loose(label: str) -> str:
    """The same for a label typed without its accents, in full-width letters, or with a full stop."""
    return re.sub(r"[\u0300-\u036f]|\.$", "", unicodedata.normalize("NFKD", label_key(label)))


def _read(data: bytes, title: str) -> tuple[Table, str, str]:
    """The table, and the headings of its files and its labels."""
    table = label_tables.parse(data, title, lambda cell: False)
    headings = list(table.columns)
    if not table.numbers:
        raise UserError(f"{title} has no rows.")
    files = known_columns(headings, FILE_COLUMNS) or headings[:1]
    answers = known_columns(headings, LABEL_COLUMNS) or [each for each in headings if each != files[0]]
    if len(answers) != 1:
        raise UserError(f"{title} needs one column 'file' and one column 'label'; it has {listed(headings)}.")
    if broken := [row for row, cell in enumerate(table.columns[answers[0]]) if "\n" in cell]:
        raise UserError(
            f"{table.place(broken[0])}: a label runs over several lines; look for a quote that is not closed."
        )
    return table, files[0], answers[0]


def _check_not_guesses(table: Table, files: str, answers: str, is_unchanged: bool) -> None:
    advice = "If a person has checked every row's label, add --checked."
    others = {letters(h): h for h, cells in table.columns.items() if h not in (files, answers) and any(cells)}
    if is_unchanged:
        raise UserError(f"{table.name} is the queue as it was printed, so its labels are the model's guesses. {advice}")
    if {"confidence", "status"} <= others.keys():
        raise UserError(f"{table.name} looks like the output of `predict` or `sort`: the model's guesses. {advice}")
    if "confidence" in others and (extra := sorted(others.keys() - {"confidence", "reason"})):
        raise UserError(
            f"{table.name} has a column '{others[extra[0]]}' beside the queue's, and only '{answers}' is read. Put the "
            f"answers there. {advice}"
        )


def _pictures(
    table: Table, heading: str, given: Sequence[str], pool: Pool, location: str, offered: Mapping[str, str]
) -> list[_Picture | None]:
    """A path is taken from the table's folder, and otherwise matched with the end of the data set's paths."""
    cells, by_file = table.columns[heading], {entry.file: entry.hash for entry in pool.entries.values()}
    by_file = {file: content for file, content in offered.items() if content in pool.entries} | by_file
    folder = posixpath.dirname(location)
    on_disk = Files(list, Path("/") if storage.is_url(folder) else Path(folder)).find(cells, "")
    in_pool = Files(lambda: by_file)

    def picture(row: int) -> _Picture | None:
        cell, where = cells[row], table.place(row)
        found = [str(Path(folder, each)) for each in on_disk[row]]
        if not found and storage.is_url(cell) and cell not in by_file and storage.exists(cell):
            found = [cell]
        if not (matches := found or (in_pool.find([cell], "")[0] if cell else [])):
            if given[row]:
                raise UserError(f"{where}: '{cell}' is neither a file nor one of the pictures of '{pool.name}'.")
            return None
        if len(matches) > 1 and (found or len({by_file[each] for each in matches}) > 1):
            raise UserError(f"{where}: '{cell}' matches several files ({listed(matches, 3)}). Write more of its path.")
        name = storage.printable(posixpath.basename(matches[0]))
        if not found:
            return _Picture(by_file[matches[0]], name)
        try:
            if isinstance(data := content_of(found[0]), Unreadable):
                raise data
            if (content := hashlib.sha256(data).hexdigest()) not in pool.entries:
                decode(data)
        except Unreadable as reason:
            if given[row]:
                raise UserError(f"{where}: '{cell}' is unreadable: {reason}.") from None
            return None
        return _Picture(content, name, found[0])

    return list(ordered_map(picture, range(len(cells))))


def _picked(reason: str) -> str:
    text = reason.casefold()
    return DRAWN if text == AT_RANDOM else SUSPECTED if text.startswith(DOUBTED_LABEL) else CHOSEN if text else ""


def _is_news(label: Label, before: Label | None, is_confirmed: bool) -> bool:
    """Saying the same again is stored only to settle a suspicion."""
    if not before or (before.by, label_key(before.label)) != (PERSON, label_key(label.label)):
        return True
    return label.picked == SUSPECTED and not is_confirmed
