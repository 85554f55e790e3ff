"""Turn each kind of source into the same listing of labelled files."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from vendimia import storage
from vendimia.data import archives, label_csv
from vendimia.data.layouts import read_layout
from vendimia.data.records import SourceFile
from vendimia.errors import UserError
from vendimia.files import digest, remove
from vendimia.layout import OWN_FOLDERS
from vendimia.storage import Listed

KAGGLE = "kaggle:"
_TABLES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class Found:
    row: SourceFile
    location: str
    listed: Listed


def is_remote(source: str) -> bool:
    return source.startswith(KAGGLE) or storage.is_url(source)


def default_name(source: str) -> str:
    stem = re.sub(r"/versions/\d+$", "", source.rstrip("/")).rsplit("/")[-1].split(".")[0]
    plain = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode().lower()
    return re.sub(r"^[^a-z]+", "", re.sub(r"[^a-z0-9_]+", "-", plain))[:50].strip("-_") or "pictures"


def locate(source: str, root: Path) -> str:
    """A relative path is taken from `root`."""
    return source if is_remote(source) else str(root / Path(source).expanduser())


def list_source(source: str, root: Path, scratch: Path) -> list[Found]:
    """`scratch` is this source's own folder for unpacked files."""
    location = locate(source, root)
    if re.match(r"\w+://", source) and not storage.is_url(source):
        raise UserError(f"{source} is not a source: give a folder, archive, CSV, s3:// prefix or kaggle:owner/name.")
    if not is_remote(source) and not Path(location).exists():
        raise UserError(f"The source {location} does not exist; if it is on a drive, check that it is mounted.")
    if not is_remote(source) and root.is_relative_to(Path(location).resolve()):
        raise UserError(f"The workspace lies inside its source {location}: choose another folder with -C.")
    if not is_remote(source) and any(Path(location).resolve().is_relative_to(root / own) for own in OWN_FOLDERS):
        raise UserError(f"The source {location} lies in a folder that the pipeline writes to: move it elsewhere.")
    reader = next(read for matches, read in _SOURCES if matches(location))
    try:
        return reader(location, scratch)
    except (PermissionError, FileNotFoundError) as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror.lower() if error.strerror else ''}.") from None


def _folder(folder: str, scratch: Path) -> list[Found]:
    listing = list(storage.walk(folder))
    rows = read_layout([storage.printable(entry.name) for entry in listing])
    return [Found(row, storage.join(folder, entry.name), entry) for row, entry in zip(rows, listing, strict=True)]


def _unpacked(folder: str, scratch: Path) -> list[Found]:
    """A download or an archive may hold flat pictures with one CSV of labels beside them."""
    found = _folder(folder, scratch)
    tables = [entry for entry in found if entry.row.file.lower().endswith(".csv") and entry.row.status != "system file"]
    if len(tables) == 1 and len({entry.row.label for entry in found} - {""}) < 2:
        return _table(tables[0].location, scratch)
    return found


def _table(table: str, scratch: Path) -> list[Found]:
    folder, _, name = table.rpartition("/")
    rows = label_csv.read_labels(storage.read(table, label_csv.MAX_BYTES + 1), name)
    in_store = {storage.join(folder, e.name): e for e in storage.walk(folder)} if storage.is_url(table) else {}

    def find(row: SourceFile) -> Found:
        if storage.is_url(table):
            url = row.file if storage.is_url(row.file) else storage.join(folder, row.file.removeprefix("./"))
            return Found(row, url, in_store.get(url, Listed(row.file, -1, "")))
        path = str(_spelled_on_disk(Path(folder), row.file))
        return Found(row, path, storage.describe(path, row.file))

    # A line with neither a label nor a file behind it is a note or a total.
    return [entry for entry in map(find, rows) if entry.row.label or entry.listed.size >= 0]


def _spelled_on_disk(folder: Path, file: str) -> Path:
    """A table made on Windows or macOS may differ from the disk in letter case or in how accents are encoded."""
    if (folder / file).exists():
        return folder / file

    def key(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    path = folder
    for part in Path(file).parts:
        searchable = path.is_dir() and not (path / part).exists()
        matches = [child for child in path.iterdir() if key(child.name) == key(part)] if searchable else []
        path = matches[0] if len(matches) == 1 else path / part
    return path


def _archive(archive: str, scratch: Path) -> list[Found]:
    name = archive.rpartition("/")[2]
    folder = scratch / digest(archive, storage.stamp(archive))
    if not folder.exists():
        remove(scratch)
        local = scratch / "download" if storage.is_url(archive) else Path(archive)
        if storage.is_url(archive):
            storage.copy(archive, str(local))
        archives.unpack(local, folder, name)
        remove(scratch / "download")
    return _unpacked(str(folder), scratch)


def _kaggle(source: str, scratch: Path) -> list[Found]:
    from vendimia.data import kaggle  # kagglehub is slow to import

    return _unpacked(kaggle.download(source.removeprefix(KAGGLE)), scratch)


def _unknown(file: str, scratch: Path) -> list[Found]:
    advice = "save it as 'CSV UTF-8'" if file.lower().endswith((".xls", ".xlsx", ".ods")) else "name one of those"
    raise UserError(f"{file} is not a folder, a zip or tar archive or a CSV of labels: {advice}.")


_SOURCES: list[tuple[Callable[[str], bool], Callable[[str, Path], list[Found]]]] = [
    (lambda source: source.startswith(KAGGLE), _kaggle),
    (lambda source: Path(source).is_dir(), _folder),
    (lambda source: source.lower().endswith(_TABLES), _table),
    (lambda source: source.lower().endswith(archives.SUFFIXES), _archive),
    (storage.is_url, _folder),
    (lambda source: True, _unknown),
]
