"""What a class is called today, however the setting `rename` has changed since it was named.

The setting is applied once, to the names in the source. Everything else (a person's label, a model's class, a sorted
folder) is in the names of its time, and is stored with the settings up to then. To translate such a name, go back to
the name that the source has for it, and apply today's setting to that.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from vendimia.config.schema import Dataset, suggestion
from vendimia.data.names import label_key, tidy
from vendimia.errors import UserError
from vendimia.files import read_json
from vendimia.layout import Workspace

Rename = Mapping[str, str]
Renames = Sequence[Rename]  # each value that the setting has had, oldest first; none if it was always empty


@dataclass(frozen=True)
class Naming:
    """A data set's class names at one time."""

    renames: Renames = ()
    in_source: Collection[str] = ()  # the names in the source and in the setting `classes`, before any renaming
    is_new: bool = False  # no run has taken today's setting yet

    @classmethod
    def of(cls, workspace: Workspace, name: str, dataset: Dataset | None) -> Self:
        """Today's. A data set that has left params.yaml has no `dataset`."""
        inputs = read_json(workspace.inputs) if workspace.inputs.exists() else {}
        return cls.recorded(inputs, name, dataset.rename if dataset else {})

    @classmethod
    def recorded(cls, inputs: Mapping[str, Any], name: str, rename: Rename) -> Self:
        """From the content of inputs.json, and the setting, which may have changed since a run wrote that file."""
        entry = inputs.get("sources", {}).get(name, {})
        renames = entry.get("renames", [])
        is_new = rename != _last(renames)
        return cls([*renames, dict(rename)] if is_new else renames, entry.get("names", []), is_new)

    @property
    def record(self) -> dict[str, Any]:
        """The keys that the source's entry in inputs.json gains, once anything has been renamed."""
        return {"renames": list(self.renames), "names": sorted(self.in_source)} if self.renames else {}

    def since(self, then: Renames, classes: Collection[str] = ()) -> Callable[[str], str]:
        """A function from a name of the time of `then` to today's, spelled as in `classes`, which exist today.

        A name stays as it is if it stood for several classes that have been parted again, none of which has it.
        """
        rename = _last(self.renames)
        later = [each for count, each in enumerate(self.renames[:-1], 1) if [*then[:count]] != [*self.renames[:count]]]
        steps = list(pairwise([_last(then), *later, rename]))
        spellings = {label_key(each): each for each in classes}
        targets, now = _keys(rename.values()), _applying(rename)
        own = _keys(self.in_source) | _keys(old for old, new in rename.items() if old == new)
        own |= spellings.keys() - targets - _keys(rename)
        present = _keys(map(now, own)) | spellings.keys()

        def successors(label: str, before: Rename, after: Rename) -> list[str]:
            """What a class may be called after one change of the setting, with any new name first."""
            origins = _origins(label, before)
            names = map(_applying(after), [each for each in origins if label_key(each) in own][:1] or origins)
            return sorted(names, key=lambda each: label_key(each) == label_key(label))

        @functools.cache
        def today(label: str) -> str:
            if origins := [each for each in _origins(label, _last(then)) if label_key(each) in own]:
                is_parted = label_key(origins[0]) != label_key(label) and len(_keys(map(now, origins))) > 1
                name = label if is_parted else now(origins[0])
            else:  # only labels know the class, or its folder was renamed too: follow it through each change
                names = [label]
                for step in steps:
                    names = list(dict.fromkeys(new for old in names for new in successors(old, *step)))
                found = (each for known in (present, targets) for each in names if label_key(each) in known)
                name = next(found, successors(label, _last(then), rename)[0])
            return spellings.get(label_key(name), name)

        return today

    def check_last_change(self) -> None:
        """Refuse a new entry that renames the result of an older one, as it would have no effect on the source."""
        rename, earlier, own = _last(self.renames), _last(self.renames[:-1]), _keys(self.in_source)
        added = {label_key(old): new for old, new in rename.items() if label_key(old) not in _keys(earlier) | own}
        for old, new in rename.items() if self.is_new else ():
            if earlier.get(old) == new and label_key(old) in own and (newer := added.get(label_key(new), new)) != new:
                raise UserError(
                    f"The setting 'rename' is applied once, to the source's names, and there '{new}' is called "
                    f"'{old}'. To call that class '{newer}', write `{old}: {newer}` in place of `{old}: {new}`."
                )

    def unused(self, labels: Iterable[str]) -> list[str]:
        """A sentence for each new entry that renames nothing. That is no error, as its class may be yet to come.

        `labels` are those of today's pictures, people's too, under their new names.
        """
        earlier, present = _last(self.renames[:-1]), _keys(labels)
        known = _keys([*self.in_source, *earlier, *earlier.values()])
        return [
            f"The setting 'rename' has '{old}', which is no class: {suggestion(old, sorted(self.in_source))}"
            for old, new in (_last(self.renames).items() if self.is_new else ())
            if label_key(old) not in known and label_key(new) not in present
        ]


def _last(renames: Renames) -> Rename:
    return renames[-1] if renames else {}


def _keys(labels: Iterable[str]) -> set[str]:
    return set(map(label_key, labels))


def _applying(rename: Rename) -> Callable[[str], str]:
    new_names = {label_key(old): tidy(new) for old, new in rename.items()}
    return lambda label: new_names.get(label_key(label), label)


def _origins(label: str, rename: Rename) -> list[str]:
    """The names that this setting turns into the label, its own first. An old name that is still used is its own."""
    renamed = _applying(rename)
    return [old for old in (label, *rename) if label_key(renamed(old)) == label_key(label)] or [label]
