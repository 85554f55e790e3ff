"""The model registry: GTO's Git tags, `NAME@v1.0.0` for a version and `NAME#prod#3` for each change of champion.

The tags are written with Git itself. GTO orders them by whole seconds, so each needs a later date
than the last, which GTO's own API cannot give it.
"""

import json
import re
import time
from dataclasses import dataclass, field
from typing import Any

from vendimia.errors import UserError
from vendimia.layout import Workspace
from vendimia.workspace.git import Git
from vendimia.workspace.guard import writing

FORMAT = 1
PROD = "prod"
TAG = re.compile(r"(?P<name>[\w-]+)(?:@(?P<version>v\d+\.\d+\.\d+)|#prod#(?P<counter>\d+))")
_ROLLBACK = "Roll back"


@dataclass(frozen=True)
class Version:
    version: str
    commit: str
    time: int
    # The tag's message: the bundle's identity, winner, scores, lineage and the gate's verdict.
    record: dict[str, Any] = field(default_factory=dict)

    @property
    def number(self) -> int:
        return int(self.version[1:].partition(".")[0])


@dataclass(frozen=True, order=True)
class _Assignment:
    time: int
    counter: int
    commit: str
    subject: str


class Registry:
    """One data set's versions, as they were when this was made."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.workspace, self.name, self._git = workspace, name, Git(workspace.root)
        self.versions: list[Version] = []
        self._assignments: list[_Assignment] = []
        fields = "%00".join(
            f"%({f})"
            for f in ("refname:strip=2", "*objectname", "taggerdate:unix", "contents:subject", "contents:body")
        )
        listing = (
            self._git.run("for-each-ref", f"--format={fields}%01", "refs/tags")
            if (workspace.root / ".git").exists()
            else ""
        )
        for entry in listing.split("\x01")[:-1]:
            tag, commit, date, subject, body = entry.lstrip("\n").split("\0")
            match = TAG.fullmatch(tag)
            if match and match["name"] == name and commit:
                if match["version"]:
                    self.versions.append(Version(match["version"], commit, int(date), _record(tag, body)))
                else:
                    self._assignments.append(_Assignment(int(date), int(match["counter"]), commit, subject))
        self.versions.sort(key=lambda each: (each.number, each.time))
        self._assignments.sort()

    @property
    def reigns(self) -> list[Version]:
        """The champions in turn, less those that were rolled back. The last is today's."""
        by_commit = {each.commit: each for each in self.versions}
        reigns: list[Version] = []
        for assignment in self._assignments:
            if assignment.subject.startswith(_ROLLBACK):
                reigns = reigns[:-2]
            if assignment.commit in by_commit and reigns[-1:] != [by_commit[assignment.commit]]:
                reigns.append(by_commit[assignment.commit])
        return reigns

    @property
    def champion(self) -> Version | None:
        return next(reversed(self.reigns), None)

    def was_champion(self, version: Version) -> bool:
        return any(assignment.commit == version.commit for assignment in self._assignments)

    def holding(self, identity: str) -> Version | None:
        return next((each for each in self.versions if each.record.get("identity") == identity), None)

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
        raise UserError(f"'{self.name}' has no version '{wanted or PROD}'; it has {known}.")

    def next_version(self) -> str:
        return f"v{max((each.number for each in self.versions), default=0) + 1}.0.0"

    def register(self, record: dict[str, Any]) -> Version:
        """Make HEAD the next version."""
        version, body = self.next_version(), json.dumps({"format": FORMAT, **record}, indent=1)
        commit = self._git.run("rev-parse", "HEAD")
        date = self._tag(f"{self.name}@{version}", commit, f"Register {self.name} {version}\n\n{body}", self.versions)
        self.versions.append(Version(version, commit, date, json.loads(body)))
        return self.versions[-1]

    def promote(self, version: Version, verb: str = "Promote") -> None:
        counter = max((assignment.counter for assignment in self._assignments), default=0) + 1
        subject = f"{verb} {self.name} to {version.version}"
        date = self._tag(f"{self.name}#{PROD}#{counter}", version.commit, subject, self._assignments)
        self._assignments.append(_Assignment(date, counter, version.commit, subject))

    def rollback(self) -> Version:
        current = self.find()
        if len(self.reigns) < 2:
            raise UserError(f"'{self.name}' had no champion before {current.version} to roll back to.")
        self.promote(self.reigns[-2], _ROLLBACK)
        return self.reigns[-1]

    def _tag(self, tag: str, commit: str, message: str, earlier: list[Any]) -> int:
        date = max([int(time.time()), *(each.time + 1 for each in earlier)])
        text = f"object {commit}\ntype commit\ntag {tag}\ntagger {self._git.identity()} {date} +0000\n\n{message}\n"
        with writing(self.workspace):
            self._git.run("update-ref", f"refs/tags/{tag}", self._git.run("mktag", stdin=text), "")
        return date


def _record(tag: str, body: str) -> dict[str, Any]:
    """Empty for a version that somebody registered with GTO by hand."""
    record = json.loads(body) if body.startswith("{") else {}
    if record.get("format", FORMAT) != FORMAT:
        raise UserError(f"The version {tag} has format {record['format']}: upgrade Vendimia to read it.")
    return record
