"""A copy of the cache in an object store, so that a new machine computes only what no other has.

    uses/DATASET.CPU.STEP.json    the cached files that a step last used on a kind of CPU, each with its hash
    files/HASH                    those that are graphs or weights
    features/KEY.sqlite/HASH.parquet, and matches/…    the rows of each `ArrayCache`, in segments

All but the first are named after their content and never change, so machines need no lock.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from vendimia import machine, progress, storage
from vendimia.caching import FILE_NAME
from vendimia.config.params import load_params
from vendimia.data import forgotten
from vendimia.errors import TransientError, describe
from vendimia.features.cache import ArrayCache, pictures_in
from vendimia.files import atomic, digest, file_hash, read_json, write_text
from vendimia.layout import Workspace
from vendimia.listing import visible
from vendimia.parallel import chunks, ordered_map
from vendimia.tables import read_column
from vendimia.workspace import dvc
from vendimia.workspace.objects import File

FOLDER = "vendimia-cache-1"  # with its format's number
SEGMENT_ROWS = 4096
MAX_SMALL, SMALL_BYTES = 32, 2**20  # more segments under this size are merged
THREADS = 4
_FILE = re.compile(rf"(graphs|weights|features|matches)/{FILE_NAME.pattern}")
_SEGMENT = re.compile(r"[0-9a-f]{32}\.parquet")

Rows = list[tuple[str, bytes]]


class SharedCache:
    def __init__(self, workspace: Workspace, filesystem: Any, folder: str) -> None:
        """`filesystem` is one of DVC's."""
        self._workspace, self._filesystem, self._folder = workspace, filesystem, filesystem.join(folder, FOLDER)
        self._place = digest(filesystem.unstrip_protocol(self._folder))[:8]

    def pull(self, name: str, candidates: Collection[str], *, any_cpu: bool = False) -> None:
        """Fetch what a data set's steps used, but for other candidates' files, and other kinds of CPU's features."""
        files: dict[str, str] = {}
        for note in sorted(self._listing("uses"), key=lambda note: _cpu() in note):
            dataset, cpu, *step = *note.split("."), ""
            if dataset == name and note.endswith(".json") and set(step[1:-2]) <= set(candidates):
                listed = json.loads(self._read(f"uses/{note}")).items()
                files |= {key: value for key, value in listed if any_cpu or cpu == _cpu() or "features/" not in key}
        rows = 0
        for file in filter(_FILE.fullmatch, files):
            if file.endswith(".sqlite"):
                rows += self._pull_rows(file)
            elif not (self._workspace.cache / file).exists() and re.fullmatch("[0-9a-f]{64}", files[file]):
                self._pull_file(file, files[file])
        if rows:
            progress.say(f"{name}: took {rows:,} features and matches from the shared cache.")

    def push(self, name: str, pictures: Set[str]) -> None:
        """Upload what a data set's steps used. Of features, only its own pictures': the cache may hold others'."""
        cache, notes = self._workspace.cache, visible(self._workspace.portable(name), "*.json")
        uses = {f"{name}.{_cpu()}.{note.name}": read_json(note) for note in notes}
        present, hashes = self._listing("files") | self._listing("uses"), {}
        for file in sorted({file for files in uses.values() for file in files}):
            if not _FILE.fullmatch(file) or not (cache / file).exists():
                continue
            hashes[file] = "" if file.endswith(".sqlite") else file_hash(cache / file)
            if not hashes[file]:
                self._push_rows(file, pictures)
            elif hashes[file] not in present:
                self._filesystem.put_file(str(cache / file), self._made_room(f"files/{hashes[file]}"))
        for note, files in uses.items():
            text = json.dumps({file: hashes[file] for file in files if file in hashes}).encode()
            if text != (self._read(f"uses/{note}") if note in present else b"{}"):
                self._write(f"uses/{note}", text)

    def check(self) -> None:
        """A missing folder is made by the first push, but a missing bucket is not."""
        self._write("uses/check", b"")
        self._filesystem.remove(self._path("uses/check"))

    def compact(self) -> None:
        """Each run adds a small segment, and a new machine would fetch them one by one."""
        for file in self._array_caches():
            small = [name for name, size in self._segments(file).items() if size < SMALL_BYTES]
            if len(small) > MAX_SMALL:
                self._rewrite(file, small, forgotten.hashes(self._workspace))

    def segments(self) -> dict[str, str]:
        """The path of every segment or draft of one, by a key that no other cache's has, nor one with other rows."""
        sizes = {f"{file}/{name}": size for file in self._array_caches() for name, size in self._listing(file).items()}
        return {digest(self._place, path, size): path for path, size in sizes.items()}

    def erase(self, segment: str, hashes: Set[str]) -> bool:
        """Remove these pictures' rows from one of `segments`. Returns whether it had any."""
        if holds := self._may_hold(segment, hashes):
            file, _, name = segment.rpartition("/")
            self._rewrite(file, [name], hashes)
        return holds

    def _may_hold(self, segment: str, hashes: Set[str]) -> bool:
        """Also what cannot be read, such as the draft of an upload that was killed."""
        import pyarrow as pa

        try:
            with self._filesystem.open(self._path(segment), "rb") as stream:
                return any(_is_about(key, hashes) for key in read_column(stream, "key"))
        except FileNotFoundError:  # another machine has merged it, into one that this listing may lack
            raise TransientError("another machine was changing it") from None
        except (pa.ArrowException, OSError):
            return True

    def _pull_file(self, file: str, sha256: str) -> None:
        with suppress(FileNotFoundError), atomic(self._workspace.cache / file) as draft:
            self._filesystem.get_file(self._path(f"files/{sha256}"), str(draft))
            if file_hash(draft) != sha256:
                self._filesystem.remove(self._path(f"files/{sha256}"))  # so that the next push replaces it
                raise FileNotFoundError

    def _pull_rows(self, file: str) -> int:
        """Returns how many."""
        cache, gone, count = ArrayCache(self._workspace.cache / file), forgotten.hashes(self._workspace), 0
        present = self._segments(file)
        new = sorted(present.keys() - cache.segments(self._place, present))
        for name, rows in zip(new, ordered_map(lambda name: self._rows(file, name), new, THREADS), strict=True):
            kept = [row for row in rows if not (gone and _is_about(row[0], gone))]
            cache.take_in(self._place, name, (key for key, _ in rows), kept)
            count += len(kept)
        return count

    def _push_rows(self, file: str, pictures: Set[str]) -> None:
        self._pull_rows(file)
        cache = ArrayCache(self._workspace.cache / file)
        ours = [key for key in cache.unshared(self._place) if pictures >= set(pictures_in(key))]
        for keys in chunks(ours, SEGMENT_ROWS):
            cache.take_in(self._place, self._add(file, list(zip(keys, cache.packed(keys), strict=True))), keys)

    def _rewrite(self, file: str, names: Sequence[str], without: Set[str]) -> None:
        rows = {key: value for name in names for key, value in self._rows(file, name) if not _is_about(key, without)}
        merged = self._add(file, sorted(rows.items())) if rows else None
        for name in set(names) - {merged}:
            with suppress(FileNotFoundError):
                self._filesystem.remove(self._path(f"{file}/{name}"))

    def _add(self, file: str, rows: Rows) -> str:
        import pyarrow as pa
        import pyarrow.parquet as pq

        table, buffer = pa.table(list(zip(*rows, strict=True)), ["key", "value"]), pa.BufferOutputStream()
        pq.write_table(table, buffer, compression="none", use_dictionary=False, write_statistics=False)
        self._write(f"{file}/{(name := _name_of(data := buffer.getvalue().to_pybytes()))}", data)
        return name

    def _rows(self, file: str, name: str) -> Rows:
        """None from a segment that is damaged, or that another machine has just merged."""
        import pyarrow as pa

        with suppress(FileNotFoundError):
            if _name_of(data := self._read(f"{file}/{name}")) == name:
                return list(zip(*(read_column(pa.BufferReader(data), key) for key in ("key", "value")), strict=True))
        return []

    def _array_caches(self) -> list[str]:
        files = (f"{kind}/{name}" for kind in ("features", "matches") for name in self._listing(kind))
        return list(filter(_FILE.fullmatch, files))

    def _segments(self, file: str) -> dict[str, int]:
        return {name: size for name, size in self._listing(file).items() if _SEGMENT.fullmatch(name)}

    def _listing(self, folder: str) -> dict[str, int]:
        """Each entry's size, by its name."""
        try:
            entries = self._filesystem.ls(self._path(folder), detail=True, refresh=True)
        except FileNotFoundError:
            return {}
        return {self._filesystem.name(entry["name"]): entry["size"] for entry in entries}

    def _path(self, file: str) -> str:
        return str(self._filesystem.join(self._folder, *file.split("/")))

    def _made_room(self, file: str) -> str:
        self._filesystem.makedirs(self._filesystem.parent(path := self._path(file)), exist_ok=True)
        return path

    def _read(self, file: str) -> bytes:
        return bytes(self._filesystem.cat_file(self._path(file)))

    def _write(self, file: str, data: bytes) -> None:
        File(self._filesystem, self._path(file)).write(data)


def _cpu() -> str:
    return digest(machine.processor())[:8]


def _name_of(segment: bytes) -> str:
    return f"{hashlib.sha256(segment).hexdigest()[:32]}.parquet"


def _is_about(key: str, hashes: Set[str]) -> bool:
    return not hashes.isdisjoint(pictures_in(key))


def at(workspace: Workspace, url: str) -> SharedCache:
    return SharedCache(workspace, *dvc.filesystem(workspace, url))


def everywhere(workspace: Workspace) -> dict[str, Callable[[], SharedCache]]:
    """Each place that the settings name, in use or not, by a title."""
    compute = load_params(workspace.params).compute
    urls = filter(None, (location(workspace), storage.join(compute.batch.staging, "jobs") if compute.batch else None))

    def beside(remote: str) -> SharedCache:
        return SharedCache(workspace, *dvc.filesystem(workspace, name=remote))

    remotes = {f"beside the DVC remote '{name}'": partial(beside, name) for name in dvc.remotes(workspace)}
    return remotes | {f"at {url}": partial(at, workspace, url) for url in urls}


def location(workspace: Workspace) -> str | None:
    """Where the settings put it: a URL, "" for the DVC remote, or None for nowhere."""
    setting = load_params(workspace.params).compute.feature_cache
    return {"none": None, "remote": "" if dvc.has_remote(workspace) else None}.get(setting, setting)


def pictures_of(workspace: Workspace, name: str) -> set[str]:
    with workspace.dataset(name).examples.open("rb") as stream:
        return set(read_column(stream, "hash")) - forgotten.hashes(workspace)


@contextmanager
def optional(action: str, place: str) -> Iterator[None]:
    """A cache that is out of reach costs time, and fails no run."""
    try:
        yield
    except Exception as error:
        progress.say(f"The shared feature cache {_title(place)} could not be {action} ({describe(error)}).")


def _title(url: str) -> str:
    return f"at {url}" if url else "beside the DVC remote"


def pull(workspace: Workspace, names: Iterable[str]) -> None:
    if (url := location(workspace)) is not None:
        with optional("read", url):
            for name in names:
                at(workspace, url).pull(name, load_params(workspace.params).entrants(name))


def push(workspace: Workspace, names: Sequence[str]) -> None:
    if (url := location(workspace)) is None:
        return
    pushed = workspace.state / "features-pushed"
    stamp = digest(url or dvc.remote(workspace), names, file_hash(workspace.root / "dvc.lock"))
    if not pushed.exists() or pushed.read_text() != stamp:
        with optional("updated", url):
            shared = at(workspace, url)
            for name in names:
                shared.push(name, pictures_of(workspace, name))
            shared.compact()
            write_text(pushed, stamp)
