"""The pictures that a person can be asked about: a data set's own, and those in folders that it sorted."""

import hashlib
import itertools
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from PIL import Image

from vendimia import progress, storage
from vendimia.config.params import known_dataset, load_params
from vendimia.data import feedback, forgotten, label_tables
from vendimia.data.feedback import Batch
from vendimia.data.ingest import pack_contents
from vendimia.data.layouts import NO_CLASS
from vendimia.data.names import is_document, named_classes
from vendimia.data.records import MODEL, NO_LABEL, OK, SAVED, SOURCE, TEST, VAL
from vendimia.data.sources import KAGGLE, list_source, locate
from vendimia.data.split import LEAK
from vendimia.errors import TransientError, UserError, describe
from vendimia.files import digest, read_json, write_json
from vendimia.images.decode import BOUND, Unreadable, decode
from vendimia.images.rendering import Rendering
from vendimia.layout import Workspace
from vendimia.models.classifier import content_of
from vendimia.parallel import ordered_map
from vendimia.sorting.folders import place_key
from vendimia.sorting.journal import Journal
from vendimia.storage import Listed
from vendimia.tables import read_rows
from vendimia.watching import collected
from vendimia.workspace import labels, renames, store
from vendimia.workspace.git import Git
from vendimia.workspace.labels import Known, ManifestLabel
from vendimia.workspace.notes import read_notes
from vendimia.workspace.registry import TAGS

# Pictures outside the workspace must first pass through the networks, so only this many of each kind are taken in.
MAX_OUTSIDE, MAX_FILED = 2000, 200
# Where a picture comes from: the source, or a sorted folder, as a random or an unsure one of it; or only the feedback.
IN_SOURCE, FILED, UNSURE, IN_FEEDBACK = "source", "filed", "unsure", "feedback"
_ONLY_UNSURE = "collected for being unsure"  # so it is no part of a random sample


@dataclass(frozen=True, slots=True)
class _Row(ManifestLabel):
    file: str
    group: str
    split: str
    status: str


@dataclass(frozen=True, slots=True)
class Entry:
    hash: str
    file: str  # where a person can open it, or else its path in the source
    group: str
    origin: str
    split: str = ""
    location: str = ""  # empty if the workspace has ingested it


def stamp_of(workspace: Workspace, name: str) -> list[str]:
    """It changes whenever a pool would: with a commit, a tag, or a file that enters or leaves a local folder."""
    git, folders = Git(workspace.root), [Path(each) for each in read_notes(workspace, name).sorted_folders]
    inner = [path for folder in (*folders, collected.Collected(workspace, name).folder) for path in folder.glob("*")]
    times = [str(path.lstat().st_mtime_ns) for path in inner if path.is_dir()]
    return [str(git.commit_of("HEAD")), *git.refs(TAGS).values(), *map(str, folders), *times]


class Pool:
    """It reads the last committed data where DVC keeps it, so a run in progress changes nothing."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        params = load_params(workspace.params)
        datasets, self._seed = params.datasets, params.seed
        self.workspace, self.name, self.dataset = workspace, name, datasets[known_dataset(datasets, name)]
        self.registry = store.open_registry(workspace, name)
        self.stamp = stamp_of(workspace, name)
        self._version = replace(self.registry.find("latest"), commit=self.stamp[0])  # a run need not make a new version
        self._paths = workspace.dataset(name)
        self._rows = read_rows(store.versioned(workspace, name, self._version, self._paths.manifest), _Row)
        self.naming, named = renames.naming_now(workspace, name), named_classes(self.dataset)
        lock = Git(workspace.root).run("show", f"{self._version.commit}:dvc.lock")
        self._in_source = labels.labels_in(self._rows, renames.since_run(self.naming, name, lock, named))
        today = renames.since(workspace, name, self.registry.find("latest"), named)
        self.classes = sorted({*named, *map(today, self._version.record.get("classes", []))})
        self.entries: dict[str, Entry] = {}
        self.unsure: set[str] = set()  # those that a sort left unsure
        self.forgotten = forgotten.hashes(workspace)
        folder = self._folder()
        for row in sorted(self._rows, key=lambda row: (row.labelled_by != SOURCE, row.status != OK)):
            if (
                row.hash
                and row.hash not in self.forgotten
                and row.labelled_by != SAVED
                and not row.status.startswith((LEAK, "unreadable"))
            ):
                is_sourced = row.labelled_by == SOURCE
                file = storage.join(folder, row.file) if is_sourced and folder and row.file[0] != "/" else row.file
                entry = Entry(row.hash, file, row.group, IN_SOURCE if is_sourced else IN_FEEDBACK, row.split)
                self.entries.setdefault(row.hash, entry)
        self.add_outside(self.labels(labels.batches(workspace, name)))

    def labels(self, stored: Sequence[Batch]) -> dict[str, Known]:
        """Of the pool's pictures, which a labelled one joins unless it has been erased."""
        known, given = labels.merged(self._in_source, stored, self.classes, self.naming), feedback.latest(stored)
        for content in (known.keys() & given.keys()) - self.entries.keys() - self.forgotten:
            if Path(location := given[content].location).exists():
                self.entries[content] = Entry(
                    content, given[content].name, content[:12], IN_FEEDBACK, location=location
                )
        return {content: each for content, each in known.items() if content in self.entries}

    def shuffled(self, content: str) -> int:
        """A picture's place in the random draw."""
        return int(content[:16], 16) * (2 * self._seed + 1) % 2**64

    def add_outside(self, known: Mapping[str, Known]) -> None:
        """Take in the source's unlabelled pictures if no run ingests them, and those of sorted folders."""
        reserved = {row.hash for row in self._rows if row.hash} | self.forgotten
        memo = self.workspace.state / "queue" / f"{self.name}.hashes.json"
        hashes: dict[str, str] = read_json(memo) if memo.exists() else {}
        filed = sorted(
            (each for each in self._filed() if each[0] not in known), key=lambda each: self.shuffled(each[0])
        )
        kinds = {
            IN_SOURCE: (sorted(self._unlabelled(), key=lambda each: digest(each.name)), MAX_OUTSIDE),
            FILED: ([file for _, file, status in filed if status != _ONLY_UNSURE], MAX_FILED),
            UNSURE: ([file for _, file, status in filed if status != OK], MAX_OUTSIDE),
        }
        for origin, (files, limit) in kinds.items():
            # Those that have a label make room for more.
            files = [file for file in files if hashes.get(digest(file.name, file.stamp)) not in known][:limit]
            new = [file for file in files if digest(file.name, file.stamp) not in hashes]
            found = progress.track(ordered_map(_readable_hash, new), "Reading pictures", len(new))
            hashes.update(zip((digest(file.name, file.stamp) for file in new), found, strict=True))
            for file in files:
                if (content := hashes[digest(file.name, file.stamp)]) and content not in reserved:
                    entry = Entry(content, storage.printable(file.name), content[:12], origin, location=file.name)
                    self.entries.setdefault(content, entry)
        self.unsure = {content for content, _, status in filed if status != OK}
        with suppress(OSError):
            write_json(memo, hashes)

    def read(self, content: str) -> bytes:
        """A picture's file: from where it was found if it is still there, and else from a copy in the workspace."""
        entry = self.entries.get(content)
        # Not from an object store, if the workspace has it.
        own = entry and (entry.location or (entry.file.startswith("/") and entry.file))
        for location in itertools.chain([own] if own else [], map(str, self._paths.feedback.glob(f"*/{content}"))):
            if isinstance(data := content_of(location), bytes) and hashlib.sha256(data).hexdigest() == content:
                return data
        if content in self._packs:
            with zipfile.ZipFile(self._packs[content]) as pack:
                return pack.read(content)
        raise TransientError(f"{entry.file if entry else 'A labelled picture'} has been moved or changed: try again.")

    def rendered(self, content: str, rendering: Rendering) -> Image.Image:
        return decode(self.read(content), BOUND, rendering)

    def is_held_out(self, content: str) -> bool:
        return content in self.entries and self.entries[content].split in (VAL, TEST)

    @cached_property
    def _packs(self) -> dict[str, Path]:
        packs = store.versioned_folder(self.workspace, self.name, self._version, self._paths.originals).values()
        return {content: pack for pack in packs for content in pack_contents(pack)}

    def _folder(self) -> str:
        """What the manifest's paths start from. An archive and a Kaggle data set have nothing to open."""
        source = locate(self.dataset.source, self.workspace.root)
        if source.lower().endswith(label_tables.SUFFIXES):
            return storage.printable(source.rpartition("/")[0])
        is_folder = Path(source).is_dir() or (storage.is_url(source) and "." not in source.rpartition("/")[2])
        return storage.printable(source) if is_folder and not source.startswith(KAGGLE) else ""

    def _unlabelled(self) -> list[Listed]:
        files = {
            r.file for r in self._rows if r.status in (NO_LABEL, NO_CLASS) and not r.hash and not is_document(r.file)
        }
        if not files:
            return []
        try:
            source = list_source(
                self.dataset, self.workspace.root, self.workspace.state / "sources" / self.name / "unpacked"
            )
            source.unpack()
        except (UserError, TransientError) as error:
            progress.say(f"The source's unlabelled pictures are left out. {error}")
            return []
        return [Listed(e.location, e.listed.size, e.listed.stamp) for e in source.found if e.row.file in files]

    def _filed(self) -> Iterator[tuple[str, Listed, str]]:
        """The hash, file and status of each picture that lies where the model put it, or that a server collected."""
        for kind, status in ((collected.RANDOM, OK), (collected.UNSURE, _ONLY_UNSURE)):
            for path in collected.Collected(self.workspace, self.name).files(kind):
                yield path.stem, Listed(str(path), 0, ""), status
        for folder in read_notes(self.workspace, self.name).sorted_folders:
            try:
                decisions = Journal(folder).filed()
                present = {place_key(each.name): each for each in storage.listing(folder)}
            except (UserError, TransientError, OSError) as error:
                progress.say(f"The sorted folder {folder} is left out. {describe(error)}")
                continue
            for each in decisions:
                if (
                    each.dataset == self.name
                    and each.by == MODEL
                    and (file := present.get(place_key(each.destination)))
                ):
                    yield each.hash, Listed(storage.join(folder, file.name), file.size, file.stamp), each.status


def _readable_hash(file: Listed) -> str:
    with suppress(Unreadable):
        if isinstance(data := content_of(file.name), bytes):
            decode(data)
            return hashlib.sha256(data).hexdigest()
    return ""
