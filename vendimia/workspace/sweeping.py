"""Go over every file of a place, and take the forgotten pictures out. sweeping_stores.py does so for DVC's objects.

A sweep can be killed, repeated, and run by several clones at once: it decides only by what it finds, and replaces one
whole file at a time. A file that it found clean is not opened again until it changes, or more pictures are forgotten.
"""

import fnmatch
import re
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Protocol

import numpy as np
import psutil
from dvc.fs import localfs
from numpy.typing import NDArray

from vendimia.caching import FILE_NAME
from vendimia.errors import describe
from vendimia.features.cache import ArrayCache
from vendimia.files import draft_owner
from vendimia.layout import Workspace
from vendimia.models.bundle import HEAD
from vendimia.models.centres import PATTERN
from vendimia.models.stand_ins import NOBODY, hashes_in
from vendimia.parallel import ordered_map
from vendimia.workspace import dvc, shared_cache
from vendimia.workspace.objects import THREADS, File, files_below
from vendimia.workspace.redaction import Finding, Kind, examine, redacted

WORKSPACE = "the workspace"
DRAFT_SECONDS = 2  # a draft that does not grow in this time is abandoned
CLOCK_SECONDS = 60  # how far a disk's clock may be behind this machine's
# What DVC was still copying, or an archive that was yet to be unpacked.
_DRAFT = re.compile(r"\.[\w-]{22}\.tmp$|/\.vendimia/sources/[^/]+/download$")


class Database(Protocol):
    """An SQLite file with rows for pictures."""

    @property
    def path(self) -> Path:
        """Where the file is."""

    def drop(self, hashes: Set[str]) -> None:
        """Delete the rows of these pictures."""


class Sweep:
    """One pass, and what came of it. Places go by titles that fit into a sentence."""

    def __init__(self, workspace: Workspace, hashes: Set[str], clean: Mapping[str, bool]) -> None:
        """`clean` is that of the last sweep for the same `hashes`."""
        self.workspace, self.hashes, self._known = workspace, hashes, clean
        self.clean: dict[str, bool] = {}  # a key for each file that holds none of them, and whether it is redacted
        self.erased: dict[str, Counter[str]] = defaultdict(Counter)  # how many files of each kind, by place
        self.left: Counter[str] = Counter()  # how many files that are also somebody else's, by place
        self.reached: set[str] = set()
        self.failures: dict[str, str] = {}  # the first cause, by place

    def working_files(self, names: Collection[str]) -> None:
        """Sweep these data sets' outputs and `.vendimia/`. The user's own folders are not entered."""
        workspace = self.workspace
        folders = {workspace.state, *(folder for name in names for folder in workspace.dataset(name).outputs)}
        stores = tuple(f"{folder}/" for folder in dvc.caches(workspace).values())

        def listed() -> list[File]:
            files = (file for folder in folders for file in files_below(localfs, str(folder)))
            # To open a database as a file would drop the locks that this process has on it.
            return [file for file in files if not file.path.startswith(stores) and not file.path.endswith(".sqlite")]

        with self.at(WORKSPACE):
            self.reached.add(WORKSPACE)
            files = {file.path: file for file in self.without_drafts(WORKSPACE, listed(), listed)}
            centres = centres_by_head(files)
            for path in sorted(files, key=lambda path: path not in centres):  # heads need their centres as they were
                with self.at(WORKSPACE, path):
                    self._working_file(files[path], [files[each] for each in centres.get(path, ())])

    def databases(self, others: Iterable[Database]) -> None:
        """Delete their rows from the caches, and from these other databases."""
        caches: list[Database] = [
            ArrayCache(path) for path in self.workspace.cache.glob("*/*.sqlite") if FILE_NAME.fullmatch(path.name)
        ]
        for path, drop in [(each.path, each.drop) for each in (*caches, *others)]:
            with self.at(WORKSPACE, str(path)):
                for file in files_below(localfs, str(path)):
                    if file.stamp not in self._known:
                        self._database(path, drop)
                    self.clean |= {file.stamp: False, str(path): False}

    def _database(self, path: Path, drop: Callable[[Set[str]], None]) -> None:
        """SQLite leaves stale copies of rows in its pages, even of rows deleted long ago, until it is rebuilt."""
        with closing(sqlite3.connect(path, timeout=600)) as database:
            before = database.execute("PRAGMA data_version").fetchone()
            drop(self.hashes)
            if str(path) not in self._known or database.execute("PRAGMA data_version").fetchone() != before:
                database.execute("VACUUM")

    def _working_file(self, file: File, centres: Sequence[File]) -> None:
        kind, holds, _ = self.examine(file, centres, may_be_copy=True)
        if not (kind and holds):
            return
        is_unpacked = Path(file.path).is_relative_to(self.workspace.state / "sources")  # its archive still lists it
        if (kind is Kind.COPY and not is_unpacked) or (kind is Kind.HEAD and not centres):
            file.remove()
        else:
            file.write(redacted(kind, file.read(), self.hashes, [each.read() for each in centres]))
        self.erased[WORKSPACE][kind.value] += 1

    def staging(self, url: str) -> None:
        """What was staged for Spark or AWS Batch is staged again when it is needed, so it is simply deleted."""
        with self.at(title := f"the files staged at {url}"):
            files = files_below(*dvc.filesystem(self.workspace, url))
            self.reached.add(title)
            for file, (kind, holds, _) in zip(files, ordered_map(self.examine, files, THREADS), strict=True):
                if kind and holds:
                    file.remove()
                    self.erased[title][kind.value] += 1

    def feature_caches(self) -> None:
        """Rewrite the segments of the shared feature caches that have rows about the pictures."""
        for place, open_cache in shared_cache.everywhere(self.workspace).items():
            with self.at(title := f"the feature cache {place}"):
                segments = (cache := open_cache()).segments()
                self.reached.add(title)
                for key, segment in segments.items():
                    if key not in self._known and cache.erase(segment, self.hashes):
                        self.erased[title][Kind.CENTRES.value] += 1
                    else:
                        self.clean[key] = False

    def without_drafts(self, title: str, files: Iterable[File], listed: Callable[[], Iterable[File]]) -> list[File]:
        """Delete the abandoned drafts among these files, and return those that are no drafts. `listed` looks again.

        Part of a picture cannot be recognised without the picture, so a draft goes whatever it holds.
        """
        others, drafts = [], set()
        for file in files:
            owners = list(filter(None, map(draft_owner, file.path.split("/"))))
            if _DRAFT.search(file.path) or (owners and not any(_may_be_writing(owner, file) for owner in owners)):
                drafts.add(file.stamp)
            elif not owners:
                others.append(file)
        if drafts:
            time.sleep(DRAFT_SECONDS)
            for file in listed():
                if file.stamp in drafts:
                    file.remove()
                    self.erased[title]["abandoned drafts"] += 1
        return others

    def examine(self, file: File, centres: Sequence[File] = (), *, may_be_copy: bool = False) -> Finding:
        """`redaction.examine`, unless the file is known to be clean. For a head, `centres` are those of its bundle."""
        key = f"{file.stamp}{may_be_copy:d}{len(centres)}"
        if key in self._known:
            finding = Finding(is_redacted=self._known[key])
        else:
            with file.open() as stream:
                finding = examine(stream, self.hashes, may_be_copy=may_be_copy, landmarks=landmarks_in(centres))
        if not finding.holds:
            self.clean[key] = finding.is_redacted
        return finding

    @contextmanager
    def at(self, title: str, path: str = "") -> Iterator[None]:
        """Note a failure in a place, or with one of its files, and go on with the rest."""
        try:
            yield
        except Exception as error:
            if not (path and isinstance(error, FileNotFoundError)):  # another process has just removed it
                self.failures.setdefault(title, f"{path}: {describe(error)}" if path else describe(error))


def _may_be_writing(process: int, draft: File) -> bool:
    """Whether this process is running, and is older than the draft: in a container, every run has the same number."""
    with suppress(psutil.NoSuchProcess, FileNotFoundError):
        return bool(psutil.Process(process).create_time() < Path(draft.path).stat().st_ctime + CLOCK_SECONDS)
    return False


def centres_by_head(names: Collection[str]) -> dict[str, list[str]]:
    """Among these paths, those of each head's files of centres. A screen's and a partner's have a prefix."""
    parts = defaultdict(list)
    for name in fnmatch.filter(names, f"*{PATTERN}"):
        parts[name.rpartition(PATTERN.partition("*")[0])[0] + HEAD].append(name)
    return {name: parts[name] for name in names if name.endswith(HEAD)}


def landmarks_in(centres: Iterable[File]) -> NDArray[np.uint64]:
    """The short hashes of the pictures in these files of centres."""
    found = [NOBODY]
    for file in centres:
        with file.open() as stream:
            found.append(hashes_in(stream, "hashes"))
    return np.concatenate(found)
