"""Turn each kind of source into the same listing of labelled files."""

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from vendimia import storage
from vendimia.config.schema import Dataset
from vendimia.data import archives, label_tables
from vendimia.data.lookup import Files
from vendimia.data.naming import Naming
from vendimia.data.reading import read_listing, read_table
from vendimia.data.records import SourceFile
from vendimia.errors import UserError
from vendimia.files import digest, remove
from vendimia.layout import OWN_FOLDERS
from vendimia.listing import visible
from vendimia.storage import Listed

KAGGLE = "kaggle:"
_UNPACKED = 2  # raise it when an archive unpacks differently


@dataclass(frozen=True, slots=True)
class Found:
    row: SourceFile
    location: str
    listed: Listed


@dataclass(frozen=True)
class Source:
    found: list[Found]
    layout: str  # how it was read
    unpack: Callable[[], None] = lambda: None  # puts the files at their locations, which can wait for the checks
    naming: Naming = field(default_factory=Naming)  # once `scan.inspect` has named the classes


def is_remote(source: str) -> bool:
    return source.startswith(KAGGLE) or storage.is_url(source)


def default_name(source: str) -> str:
    stem = re.sub(r"/versions/\d+$", "", source.rstrip("/")).rsplit("/")[-1].split(".")[0]
    plain = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode().lower()
    return re.sub(r"^[^a-z]+", "", re.sub(r"[^a-z0-9_]+", "-", plain))[:50].strip("-_") or "pictures"


def locate(source: str, root: Path) -> str:
    """A relative path is taken from `root`."""
    return source if is_remote(source) else str(root / Path(source).expanduser())


def list_source(settings: Dataset, root: Path, scratch: Path) -> Source:
    """`scratch` is this source's own folder for unpacked files."""
    source, location = settings.source, locate(settings.source, root)
    if re.match(r"\w+://", source) and not storage.is_url(source):
        raise UserError(f"{source} is not a source: give a folder, archive, CSV, s3:// prefix or kaggle:owner/name.")
    if not is_remote(source) and not Path(location).exists():
        raise UserError(f"The source {location} does not exist; if it is on a drive, check that it is mounted.")
    home, place = storage.absolute(str(root)), storage.absolute(location)
    if not is_remote(source) and storage.is_within(home, place):
        raise UserError(f"The workspace lies inside its source {location}: choose another folder with -C.")
    if not is_remote(source) and any(
        storage.is_within(place, storage.absolute(f"{home}/{own}")) for own in OWN_FOLDERS
    ):
        raise UserError(f"The source {location} lies in a folder that the pipeline writes to: move it elsewhere.")
    reader = next(read for matches, read in _SOURCES if matches(location))
    try:
        return reader(location, settings, scratch)
    except (PermissionError, FileNotFoundError) as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror.lower() if error.strerror else ''}.") from None


def _read_table(location: str) -> bytes:
    return storage.read(location, label_tables.MAX_BYTES + 1)


def _from_listing(folder: str, listing: Sequence[Listed], read: Callable[[str], bytes], settings: Dataset) -> Source:
    entries = {storage.printable(entry.name): entry for entry in listing}
    rows, layout = read_listing(
        list(entries), lambda name: read(entries[name].name) if entries[name].size > 0 else b"", settings
    )
    # A table's row may name a path outside the source. That file counts as missing, and is never opened.
    pairs = [(row, entries.get(row.file, Listed(row.file, -1, ""))) for row in rows]
    return Source([Found(row, storage.join(folder, entry.name), entry) for row, entry in pairs], layout)


def _folder(folder: str, settings: Dataset, scratch: Path) -> Source:
    listing = list(storage.walk(folder))
    if not listing and not storage.is_url(folder) and visible(Path(folder)):
        raise UserError(f"The source {folder} has folders, but no files in them.")
    return _from_listing(folder, listing, lambda name: _read_table(storage.join(folder, name)), settings)


def _table(table: str, settings: Dataset, scratch: Path) -> Source:
    folder, _, name = table.rpartition("/")
    entries = cache(lambda: {entry.name: entry for entry in storage.walk(folder or "/")})
    files = Files(entries, None if storage.is_url(table) else Path(table).parent)
    rows, layout = read_table(name, _read_table(table), files, settings)
    found = []
    for row in rows:
        if storage.is_url(table):
            found.append(Found(row, storage.join(folder, row.file), entries().get(row.file, Listed(row.file, -1, ""))))
        else:
            path = os.path.join(f"{folder}/", row.file)  # noqa: PTH118 (a million Paths are slow)
            found.append(Found(row, path, storage.describe(path, row.file)))
        row.file = storage.printable(row.file)
    return Source(found, layout)


def _archive(archive: str, settings: Dataset, scratch: Path) -> Source:
    name = archive.rpartition("/")[2]
    folder = scratch / digest(archive, storage.stamp(archive), _UNPACKED)
    if folder.exists():
        return _folder(str(folder), settings, scratch)
    remove(scratch)
    local = scratch / "download" if storage.is_url(archive) else Path(archive)
    if storage.is_url(archive):
        storage.copy(archive, str(local))

    def unpack() -> None:
        archives.unpack(local, folder, name)
        remove(scratch / "download")

    if not name.lower().endswith(".zip"):  # only a zip can be listed without reading all of it
        unpack()
        return _folder(str(folder), settings, scratch)
    with archives.opened_zip(local, name) as (listing, read):
        source = _from_listing(str(folder), listing, partial(read, label_tables.MAX_BYTES + 1), settings)
    return Source(source.found, source.layout, unpack)


def _kaggle(source: str, settings: Dataset, scratch: Path) -> Source:
    from vendimia.data import kaggle  # kagglehub is slow to import

    return _folder(kaggle.download(source.removeprefix(KAGGLE)), settings, scratch)


def _unknown(file: str, settings: Dataset, scratch: Path) -> Source:
    advice = "save it as CSV" if file.lower().endswith((".xls", ".xlsx", ".ods")) else "name one of those"
    raise UserError(f"{file} is not a folder, a zip or tar archive or a table of labels: {advice}.")


_SOURCES: list[tuple[Callable[[str], bool], Callable[[str, Dataset, Path], Source]]] = [
    (lambda source: source.startswith(KAGGLE), _kaggle),
    (lambda source: Path(source).is_dir(), _folder),
    (lambda source: source.lower().endswith(label_tables.SUFFIXES), _table),
    (lambda source: source.lower().endswith(archives.SUFFIXES), _archive),
    (storage.is_url, _folder),
    (lambda source: True, _unknown),
]
