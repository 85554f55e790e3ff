"""Read a person's decisions off a sorted folder: whatever is no longer where the model put it."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vendimia import progress, storage
from vendimia.config.params import known_dataset, load_params
from vendimia.data import feedback
from vendimia.data.feedback import Label
from vendimia.data.names import UNSURE_FOLDER, label_key
from vendimia.data.records import MODEL, PERSON
from vendimia.data.scan import MIN_PER_CLASS
from vendimia.errors import UserError
from vendimia.images.decode import Unreadable, decode
from vendimia.layout import Workspace
from vendimia.models.classifier import content_of
from vendimia.parallel import ordered_map
from vendimia.sorting.folders import folder_of, label_of
from vendimia.sorting.heap import files_in
from vendimia.sorting.journal import Journal
from vendimia.workspace import setup, state, store
from vendimia.workspace.guard import exclusive


@dataclass(frozen=True)
class Sighting:
    """One copy of a picture in the sorted folder."""

    label: str  # empty in _unsure/
    location: str


def labels_from(
    sightings: Mapping[str, Sequence[Sighting]],
    guesses: Mapping[str, Collection[str]],
    earlier: Mapping[str, Label],
    *,
    with_guesses: bool,
) -> dict[str, Label]:
    """What is new, by hash. `guesses` holds where the model put each picture: a label, or '' for _unsure/."""
    labels = {}
    for content, seen in sightings.items():
        before = earlier.get(content)
        moved = {each.label: each for each in seen if each.label not in guesses.get(content, ())}
        if len(moved.keys() - {""}) > 1:
            progress.say(f"{seen[0].location} is in several classes' folders, so it is not used.")
            continue
        place = max(moved.values() or seen, key=lambda each: each.label)
        # Moving a picture back undoes a correction, and is a person's decision too.
        by = PERSON if moved or (before and before.by == PERSON) else MODEL
        unchanged = (place.label, by) == (before.label, before.by) if before else not place.label
        if not unchanged and (by == PERSON or with_guesses):
            name = storage.printable(Path(place.location).name)
            labels[content] = Label(label=place.label, by=by, name=name, location=place.location)
    return labels


def learn(workspace: Workspace, name: str, folder: str, *, guesses: bool) -> str:
    """Add the folder's corrections to the data set, and say what that came to."""
    datasets = load_params(workspace.params).datasets
    dataset = datasets[known_dataset(datasets, name)]
    journal = Journal(folder)
    decisions = [decision for decision in journal.decisions() if decision.destination]
    if not any(decision.model.startswith(f"{name}@") for decision in decisions):
        raise UserError(f"{folder} was not sorted with '{name}': name the DEST of a `vendimia sort {name}`.")
    classes = [
        label
        for version in store.open_registry(workspace, name).versions
        for label in version.record.get("classes", [])
    ]
    by_folder = {folder_of(label): label for label in classes} | {UNSURE_FOLDER: ""}
    placed = defaultdict(set)
    for decision in decisions:
        placed[decision.hash].add(by_folder.get(decision.destination.partition("/")[0], decision.label))

    with exclusive(workspace):
        state.restore_feedback(workspace)
        earlier = feedback.current_labels(workspace.dataset(name).feedback)
        labels = labels_from(_sightings(folder, by_folder, placed), placed, earlier, with_guesses=guesses)
        labels = _without_thin_classes(labels, earlier, [*classes, *dataset.rename])
        if labels:
            feedback.add_batch(workspace.dataset(name).feedback, labels)
            setup.track_feedback(workspace, name)
            setup.commit(workspace, f"Add feedback to {name}")
    counts = Counter(each.by if each.label else "" for each in labels.values())
    kinds = {PERSON: "labelled by a person", MODEL: "model-labelled, for training only", "": "withdrawn"}
    summary = ", ".join(f"{counts[key]:,} {text}" for key, text in kinds.items() if counts[key])
    return f"{name}: {summary}. The next run uses them." if labels else f"{name}: no new decisions in {folder}."


def _sightings(folder: str, by_folder: Mapping[str, str], sorted_here: Collection[str]) -> dict[str, list[Sighting]]:
    names = [entry.name for entry in files_in(folder) if "/" in entry.name]
    spelled = {label_key(key): label for key, label in by_folder.items()}

    def identify(name: str) -> str:
        content = content_of(storage.join(folder, name))
        try:
            if isinstance(content, Unreadable):
                raise content
            key = hashlib.sha256(content).hexdigest()
            if key not in sorted_here:  # brought in by hand
                decode(content)
        except Unreadable as reason:
            progress.say(f"{name} is unreadable: {reason}.")
            return ""
        return key

    sightings = defaultdict(list)
    for name, key in zip(names, progress.track(ordered_map(identify, names), "Reading", len(names)), strict=True):
        top = storage.printable(name.partition("/")[0])
        if key:
            sightings[key].append(Sighting(spelled.get(label_key(top), label_of(top)), storage.join(folder, name)))
    return sightings


def _without_thin_classes(labels: dict[str, Label], earlier: dict[str, Label], known: list[str]) -> dict[str, Label]:
    """A new class with too few pictures would stop every run, so it waits until it has enough."""
    keys = {"", *map(label_key, known)}
    counts = Counter(label_key(each.label) for each in (earlier | labels).values())
    thin = {key for key, count in counts.items() if key not in keys and count < MIN_PER_CLASS}
    for label in sorted({each.label for each in labels.values() if label_key(each.label) in thin}):
        progress.say(f"The new class '{label}' needs at least {MIN_PER_CLASS} pictures, so it is not added yet.")
    withdrawn = {
        key: replace(each, label="") for key, each in (earlier | labels).items() if label_key(each.label) in thin
    }
    return {key: each for key, each in (labels | withdrawn).items() if each.label or key in earlier}
