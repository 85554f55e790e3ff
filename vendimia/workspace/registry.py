"""The model registry: GTO's Git tags, `NAME@v1.0.0` for a version and `NAME#prod#3` for each change of champion.

The tags are written with Git itself. GTO orders them by whole seconds, so each needs a later date
than the last, which GTO's own API cannot give it.
"""

import json
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vendimia.errors import UserError
from vendimia.layout import Workspace
from vendimia.workspace.git import Git
from vendimia.workspace.guard import writing

FORMAT = 1
PROD = "prod"
TAGS = "refs/tags"
SERVED_TAGS = "refs/vendimia/served-tags"  # the remote's, apart from the tags, which only a run may change
TAG = re.compile(r"(?P<name>[\w-]+)(?:@(?P<version>v\d+\.\d+\.\d+)|#prod#(?P<counter>\d+))")
_ROLLBACK, AFTER_FORGETTING = "Roll back", "After forgetting, move"
ROLLED_BACK = "it was rolled back"  # the verdict on a version that lost its promotions when it was renumbered


@dataclass(frozen=True)
class Version:
    version: str
    commit: str
    time: int
    # The tag's message: the bundle's identity, winner, scores, lineage and the gate's verdict.
    record: dict[str, Any] = field(default_factory=dict)

    @property
    def identity(self) -> str:
        """Its bundle's; empty for a version that was registered by hand."""
        return str(self.record.get("identity", ""))

    @property
    def gate(self) -> dict[str, Any]:
        """The verdict's fields; empty for a version that was registered by hand."""
        return dict(self.record.get("gate", {}))

    @property
    def number(self) -> int:
        return int(self.version[1:].partition(".")[0])


@dataclass(frozen=True, order=True)
class Assignment:
    """A change of champion."""

    time: int
    counter: int
    commit: str
    subject: str

    @property
    def is_rollback(self) -> bool:
        return self.subject.startswith(_ROLLBACK)


class Registry:
    """One data set's versions, as they were when this was made."""

    def __init__(self, workspace: Workspace, name: str, refs: str = TAGS) -> None:
        self.workspace, self.name, self._git = workspace, name, Git(workspace.root)
        self.versions: list[Version] = []
        self.assignments: list[Assignment] = []
        fields = "%00".join(
            f"%({f})" for f in ("refname", "*objectname", "taggerdate:unix", "contents:subject", "contents:body")
        )
        listing = (
            self._git.run("for-each-ref", f"--format={fields}%01", refs) if (workspace.root / ".git").exists() else ""
        )
        for entry in listing.split("\x01")[:-1]:
            tag, commit, date, subject, body = entry.lstrip("\n").removeprefix(f"{refs}/").split("\0")
            match = TAG.fullmatch(tag)
            if match and match["name"] == name and commit:
                if match["version"]:
                    self.versions.append(Version(match["version"], commit, int(date), _record(tag, body)))
                else:
                    self.assignments.append(Assignment(int(date), int(match["counter"]), commit, subject))
        self.versions.sort(key=lambda each: (each.number, each.time))
        self.assignments.sort()

    @property
    def history(self) -> list[Version]:
        """The champions, oldest first, without those that were rolled back."""
        by_commit = {each.commit: each for each in self.versions}
        history: list[Version] = []
        for assignment in self.assignments:
            if assignment.is_rollback:
                history = history[:-2]
            if assignment.commit in by_commit and history[-1:] != [by_commit[assignment.commit]]:
                history.append(by_commit[assignment.commit])
        return history

    @property
    def champion(self) -> Version | None:
        return next(reversed(self.history), None)

    def was_champion(self, version: Version) -> bool:
        return any(assignment.commit == version.commit for assignment in self.assignments)

    def was_rolled_back(self, version: Version) -> bool:
        if version in self.history:
            return False
        return self.was_champion(version) or version.gate.get("reason") == ROLLED_BACK

    @property
    def manual_promotion(self) -> Assignment | None:
        """The last change of champion, unless the gate made it."""
        if not self.assignments:
            return None
        *earlier, last = self.assignments
        passed = any(each.commit == last.commit and each.gate.get("promote") for each in self.versions)
        return None if passed and all(each.commit != last.commit for each in earlier) else last

    def holding(self, identity: str) -> Version | None:
        return next((each for each in reversed(self.versions) if each.identity == identity), None)

    @staticmethod
    def is_reference(word: str) -> bool:
        """Whether it has the form of what `find` takes."""
        return bool(re.fullmatch(rf"v?[\d.]*|{PROD}|latest", word.strip().lower()))

    def find(self, wanted: str = "") -> Version:
        """A version as `v2.0.0`, `v2` or `2`; or `prod` or nothing, for the champion; or `latest`."""
        if not self.versions:
            raise UserError(f"'{self.name}' has no model yet: `vendimia run` trains one.")
        word = wanted.strip().lower()
        named = {"": self.champion, PROD: self.champion, "latest": self.versions[-1]}
        matches = (each for each in self.versions if f"{each.version[1:]}.".startswith(f"{word.removeprefix('v')}."))
        if found := named[word] if word in named else next(matches, None):
            return found
        known = ", ".join(each.version for each in self.versions[-10:])
        if word in named:
            raise UserError(f"'{self.name}' has no champion: choose one of {known} with `vendimia promote`.")
        raise UserError(f"'{self.name}' has no version '{wanted}'; it has {known}.")

    def next_version(self) -> str:
        return f"v{max((each.number for each in self.versions), default=0) + 1}.0.0"

    def tag_of(self, entry: Version | Assignment) -> str:
        return f"{self.name}@{entry.version}" if isinstance(entry, Version) else f"{self.name}#{PROD}#{entry.counter}"

    def tags(self) -> dict[str, Version | Assignment]:
        entries: list[Version | Assignment] = [*self.versions, *self.assignments]
        return {self.tag_of(entry): entry for entry in entries}

    def register(self, record: dict[str, Any]) -> Version:
        """Make HEAD the next version."""
        self._create(*self.draft_version(self.next_version(), self._git.run("rev-parse", "HEAD"), record))
        return self.versions[-1]

    def amend(self, version: Version, record: dict[str, Any]) -> Version:
        """Give a version another record. Only for one that is not published, as other clones keep the first."""
        amended = self.versions[self.versions.index(version)] = replace(version, record=record)
        with writing(self.workspace):
            self._git.update_refs(TAGS, {self.tag_of(version): self._version_object(amended)})
        return amended

    def promote(self, version: Version, verb: str = "Promote") -> None:
        self._create(*self.draft_promotion(version, verb))

    def draft_version(self, number: str, commit: str, record: dict[str, Any]) -> tuple[str, str]:
        """Add a version to this listing, and return its tag's name and object for the caller to store."""
        stored = json.loads(json.dumps({"format": FORMAT, **record})) if record else {}
        self.versions.append(version := Version(number, commit, _after(self.versions), stored))
        return self.tag_of(version), self._version_object(version)

    def draft_promotion(self, version: Version, verb: str = "Promote") -> tuple[str, str]:
        """Like `draft_version`, for a change of champion."""
        counter = max((assignment.counter for assignment in self.assignments), default=0) + 1
        subject = f"{verb} {self.name} to {version.version}"
        self.assignments.append(assignment := Assignment(_after(self.assignments), counter, version.commit, subject))
        return self.tag_of(assignment), self._object(assignment, subject)

    def previous(self) -> Version:
        """The champion before this one."""
        current = self.find()
        if len(self.history) < 2:
            raise UserError(f"'{self.name}' had no champion before {current.version} to roll back to.")
        return self.history[-2]

    def rollback(self) -> Version:
        self.promote(self.previous(), _ROLLBACK)
        return self.history[-1]

    def _version_object(self, version: Version) -> str:
        body = f"\n\n{json.dumps(version.record, indent=1)}" if version.record else ""
        return self._object(version, f"Register {self.name} {version.version}{body}")

    def _object(self, entry: Version | Assignment, message: str) -> str:
        header = f"object {entry.commit}\ntype commit\ntag {self.tag_of(entry)}"
        return self._git.run(
            "mktag", stdin=f"{header}\ntagger {self._git.identity()} {entry.time} +0000\n\n{message}\n"
        )

    def _create(self, tag: str, target: str) -> None:
        with writing(self.workspace):
            self._git.run("update-ref", f"{TAGS}/{tag}", target, "")


def newest_registry(workspace: Workspace, name: str) -> Registry:
    """This clone's, or the Git remote's as a server last fetched it: whichever changed its champion last."""
    ours, theirs = (Registry(workspace, name, refs) for refs in (TAGS, SERVED_TAGS))
    return theirs if theirs.assignments[-1:] > ours.assignments[-1:] else ours


def dataset_names(tags: Iterable[str]) -> list[str]:
    """The data sets that these tags belong to."""
    return sorted({match["name"] for match in map(TAG.fullmatch, tags) if match})


def _after(earlier: Sequence[Version | Assignment]) -> int:
    return max([int(time.time()), *(each.time + 1 for each in earlier)])


def _record(tag: str, body: str) -> dict[str, Any]:
    """Empty for a version that somebody registered with GTO by hand."""
    record = json.loads(body) if body.startswith("{") else {}
    if record.get("format", FORMAT) != FORMAT:
        raise UserError(f"The version {tag} has format {record['format']}: upgrade Vendimia to read it.")
    return record
