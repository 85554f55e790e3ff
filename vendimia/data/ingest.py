"""Copy the source's files into the workspace, so that a model's data outlives the source.

Originals are stored in uncompressed zip packs, each under its content hash. New pictures make new packs,
so a few of them cost a few bytes to store and upload. A pack is replaced only when one of its pictures is removed.
"""

import hashlib
import io
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from vendimia import progress, storage
from vendimia.data.forgotten import FORGOTTEN, REDACTED
from vendimia.data.records import OK, SourceFile
from vendimia.data.scan import Scan
from vendimia.data.sources import Found
from vendimia.errors import TransientError
from vendimia.files import atomic, digest, remove
from vendimia.listing import visible
from vendimia.parallel import ordered_map
from vendimia.tables import read_rows, write_rows

PACK_FILES = 256
PACK_BYTES = 64 * 2**20


def ingest(scan: Scan, originals: Path, files: Path) -> None:
    originals.mkdir(parents=True, exist_ok=True)
    for pack in filter(_is_redacted, visible(originals, "*.zip")):  # its name no longer says what it holds
        _drop_removed(pack, set(pack_contents(pack)))
    packs = {pack: set(pack_contents(pack)) for pack in visible(originals, "*.zip")}
    stored = set().union(*packs.values())
    earlier = {(row.file, row.etag): row.hash for row in read_rows(files, SourceFile)} if files.exists() else {}
    wanted = [entry for entry in scan.found if entry.row.status == OK]
    for entry in wanted:
        entry.row.hash = entry.row.hash or earlier.get((entry.row.file, entry.row.etag), "")

    # In hash order, so that the packs do not depend on file names.
    unwanted = stored | {*scan.forgotten}
    new = sorted((e for e in wanted if e.row.hash not in unwanted), key=lambda e: e.row.hash or e.row.etag)
    contents = progress.track(ordered_map(_fetch, new, threads=4), "Copying pictures", len(new))
    for batch in _batches(contents, unwanted):
        _write_pack(originals, batch)
    for entry in wanted:
        entry.row.status = FORGOTTEN if entry.row.hash in scan.forgotten else OK

    live = {entry.row.hash for entry in wanted if entry.row.status == OK}
    for path in sorted(originals.iterdir()):
        if path.suffix != ".zip":
            remove(path)
        elif path in packs and not packs[path] <= live:
            _drop_removed(path, live)
    write_rows(files, [entry.row for entry in scan.found])


def pack_contents(pack: Path) -> list[str]:
    with zipfile.ZipFile(pack) as archive:
        return archive.namelist()


def _is_redacted(pack: Path) -> bool:
    with zipfile.ZipFile(pack) as archive:
        return archive.comment == REDACTED


def _drop_removed(pack: Path, live: set[str]) -> None:
    with zipfile.ZipFile(pack) as archive:
        kept = {content: archive.read(content) for content in archive.namelist() if content in live}
    if kept:
        _write_pack(pack.parent, kept)
    remove(pack)


def _fetch(entry: Found) -> tuple[str, bytes]:
    try:
        data = storage.read(entry.location)
    except FileNotFoundError:
        raise TransientError(f"{entry.row.file} vanished while it was being copied.") from None
    content = hashlib.sha256(data).hexdigest()
    if entry.row.hash not in ("", content):
        raise TransientError(f"{entry.row.file} changed while it was being copied.")
    entry.row.hash = content
    return content, data


def _batches(contents: Iterable[tuple[str, bytes]], stored: set[str]) -> Iterator[dict[str, bytes]]:
    batch: dict[str, bytes] = {}
    for content, data in contents:
        if content not in stored:
            stored.add(content)
            batch[content] = data
        if len(batch) >= PACK_FILES or sum(map(len, batch.values())) >= PACK_BYTES:
            yield batch
            batch = {}
    if batch:
        yield batch


def _write_pack(folder: Path, batch: dict[str, bytes]) -> None:
    with atomic(folder / f"{digest(list(batch))}.zip") as draft:
        draft.write_bytes(packed(batch))


def packed(originals: dict[str, bytes], comment: bytes = b"") -> bytes:
    """The pack of these files, by their hashes. The same files always give the same bytes."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.comment = comment
        for content, data in originals.items():
            archive.writestr(zipfile.ZipInfo(content), data)  # ZipInfo's date is fixed
    return buffer.getvalue()
