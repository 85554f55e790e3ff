"""The model registry: GTO's Git tags, `NAME@v1.0.0` for a version and `NAME#prod#3` for each change of champion.

The tags are written with Git itself. GTO orders them by whole seconds, so each needs a later date
than the last, which GTO's own API cannot give it.
"""

import functools
import json
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vendimia.errors import UserError
from vendimia.layout import Workspace
from vendimia.workspace import clones
from vendimia.workspace.git import Git
from vendimia.workspace.guard import writing

FORMAT = 1
PROD = "prod"
TAGS = "refs/tags"
SERVED_TAGS = "refs/vendimia/served-tags"  # the remote's, apart from the tags, which only a run may change
TAG = re.compile(r"(?P<name>[\w-]+)(?:@(?P<version>v\d+\.\d+\.\d+)|#prod#(?P<counter>\d+))")
_TAG_OBJECT = re.compile(
    r"object (?P<commit>\w+)\n.*?\ntagger [^\n]* (?P<time>\d+) \S+\n\n?(?P<subject>[^\n]*)(?P<body>.*)", re.DOTALL
)
_SPARE_SECONDS = 5  # to wait for a silent remote that is probably not needed
_ROLLBACK, AFTER_FORGETTING = "Roll back", "After forgetting, move"
ROLLED_BACK = "it was rolled back"  # the verdict on a version that lost its promotions when it was renumbered


@dataclass(frozen=True)
class Version:
    version: str
    commit: str
    time: int
    body: str = field(default="", repr=False)  # of the tag's message

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """The bundle's identity, winner, scores, lineage and the gate's verdict. Empty if it was registered by hand.

        It is parsed on first use: a year's records are megabytes, and most commands need only the champion's.
        """
        if not self.body.startswith("{"):
            return {}
        record, _ = json.JSONDecoder().raw_decode(self.body)  # a signature may follow it
        if record.get("format", FORMAT) != FORMAT:
            raise UserError(f"The version {self.version} has format {record['format']}: upgrade Vendimia to read it.")
        return record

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
        self._lack = ""  # why the champion cannot be told, in a clone that misses some of the tags
        self.versions: list[Version] = []
        self.assignments: list[Assignment] = []
        if (workspace.root / ".git").exists():
            self._read(refs)
            if refs == TAGS:
                self._complete()

    def _read(self, refs: str) -> None:
        patterns = f"{refs}/{self.name}@*", f"{refs}/{self.name}#{PROD}#*"
        entries = _entries(self._git, patterns)
        self.versions = sorted((e for e in entries if isinstance(e, Version)), key=lambda e: (e.number, e.time))
        self.assignments = sorted(each for each in entries if isinstance(each, Assignment))

    def _complete(self) -> None:
        """Fetch the tags that a shallow or otherwise narrow clone lacks.

        One that has every change of champion since the first can do without its remote.
        """
        git, counters = self._git, sorted(each.counter for each in self.assignments)
        metrics = self.workspace.relative(self.workspace.dataset(self.name).metrics)
        is_untagged = not self.versions and git.ask("cat-file", "-e", f"HEAD:{metrics}") is not None
        has_gap = is_untagged or counters != list(range(1, len(counters) + 1)) or bool(self.versions and not counters)
        if (is_narrow := clones.may_lack_tags(git)) or (is_untagged and not clones.is_completed(git)):
            if not (cause := clones.complete(git, 0 if has_gap else _SPARE_SECONDS)):
                self._read(TAGS)
            elif has_gap and is_narrow:
                self._lack = (
                    f"This clone is shallow or was made without all tags, so it cannot tell the champion of "
                    f"'{self.name}', and the rest cannot be fetched ({cause}). Clone it again without --depth, "
                    "--single-branch and --no-tags."
                )

    def _check_whole(self) -> None:
        if self._lack:
            raise UserError(self._lack)

    @property
    def history(self) -> list[Version]:
        """The champions, oldest first, without those that were rolled back."""
        self._check_whole()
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
        word = wanted.strip().lower()
        matches = (each for each in self.versions if f"{each.version[1:]}.".startswith(f"{word.removeprefix('v')}."))
        if found := next(matches, None):
            return found
        self._check_whole()
        if not self.versions:
            raise UserError(f"'{self.name}' has no model yet: `vendimia run` trains one.")
        named = {"": self.champion, PROD: self.champion, "latest": self.versions[-1]}
        if found := named.get(word):
            return found
        known = ", ".join(each.version for each in self.versions[-10:])
        if word in named:
            raise UserError(f"'{self.name}' has no champion: choose one of {known} with `vendimia promote`.")
        raise UserError(f"'{self.name}' has no version '{wanted}'; it has {known}.")

    def next_version(self) -> str:
        self._check_whole()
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
        amended = self.versions[self.versions.index(version)] = replace(version, body=_body(record))
        with writing(self.workspace):
            self._git.update_refs(TAGS, {self.tag_of(version): self._version_object(amended)})
        return amended

    def promote(self, version: Version, verb: str = "Promote") -> None:
        self._create(*self.draft_promotion(version, verb))

    def draft_version(self, number: str, commit: str, record: dict[str, Any]) -> tuple[str, str]:
        """Add a version to this listing, and return its tag's name and object for the caller to store."""
        body = _body({"format": FORMAT, **record}) if record else ""
        self.versions.append(version := Version(number, commit, _after(self.versions), body))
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
        return self._object(version, f"Register {self.name} {version.version}\n\n{version.body}".strip())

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


# What each tag says, by its name and its object's hash. An object never changes, so a process reads it only once.
_read_tags: dict[tuple[str, str], Version | Assignment | None] = {}


def _entries(git: Git, patterns: Sequence[str]) -> list[Version | Assignment]:
    """The versions and changes of champion among the refs that match."""
    lines = git.run("for-each-ref", "--format=%(refname:lstrip=-1) %(objectname)", *patterns).splitlines()
    tags = [(name, target) for name, target in (line.split(" ") for line in lines)]
    new = [tag for tag in tags if tag not in _read_tags]
    for tag, text in zip(new, git.objects([target for _, target in new]), strict=True):
        _read_tags[tag] = _entry(tag[0], text)
    return [entry for tag in tags if (entry := _read_tags[tag])]


def _entry(name: str, text: str) -> Version | Assignment | None:
    """Parse a tag's object. None for a tag that is not GTO's, such as one without an annotation."""
    if not (tag := TAG.fullmatch(name)) or not (found := _TAG_OBJECT.match(text)):
        return None
    if tag["version"]:
        return Version(tag["version"], found["commit"], int(found["time"]), found["body"].strip())
    return Assignment(int(found["time"]), int(tag["counter"]), found["commit"], found["subject"])


def _after(earlier: Sequence[Version | Assignment]) -> int:
    return max([int(time.time()), *(each.time + 1 for each in earlier)])


def _body(record: dict[str, Any]) -> str:
    return json.dumps(record, indent=1)
