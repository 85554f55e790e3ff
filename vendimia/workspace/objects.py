"""The files of a folder, a DVC cache or a DVC remote."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any

from vendimia.errors import UserError
from vendimia.files import digest
from vendimia.parallel import ordered_map

THREADS = 8
SPARES = "vendimia-redacted-1"  # with its format's number
MD5 = r"[0-9a-f]{32}(?:\.dir)?"

Listing = dict[str, str]  # the MD5 of each file in a folder, by its name


def listing_of(data: bytes) -> Listing:
    """Parse an object whose name ends in `.dir`."""
    return {entry["relpath"]: entry["md5"] for entry in json.loads(data)}


def object_name(md5: str) -> str:
    """An object's path below a cache or a remote."""
    return f"files/md5/{md5[:2]}/{md5[2:]}"


@dataclass(frozen=True)
class File:
    """A file on a disk or in an object store."""

    filesystem: Any  # one of DVC's
    path: str
    stamp: str = ""  # changes when the file does; empty if there is no such file

    @property
    def is_local(self) -> bool:
        return bool(self.filesystem.protocol == "local")

    def open(self) -> IO[bytes]:
        """For reading a few parts. An object store's usual read-ahead would download it all."""
        return self.filesystem.open(self.path, "rb", block_size=2**14)

    def read(self) -> bytes:
        return bytes(self.filesystem.cat_file(self.path))

    def write(self, data: bytes) -> None:
        self.filesystem.makedirs(self.filesystem.parent(self.path), exist_ok=True)
        with NamedTemporaryFile() as draft:  # `put_file` is atomic on every store
            draft.write(data)
            draft.flush()
            self.filesystem.put_file(draft.name, self.path)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.remove(self.path)


def files_below(filesystem: Any, folder: str) -> list[File]:
    """Every file below the folder, listed afresh. Symbolic links are passed over."""
    import fsspec  # too slow to import for a run with nothing to do

    lister = fsspec.filesystem("file") if filesystem.protocol == "local" else filesystem.fs
    lister.invalidate_cache()
    marks = ("size", "ino", "mtime", "ETag", "etag", "LastModified", "last_modified")
    return [
        File(filesystem, path, digest(path, [str(info.get(mark)) for mark in marks]))
        for path, info in lister.find(folder, detail=True).items()
        if info["type"] == "file" and not info.get("islink")
    ]


class Store:
    """A DVC cache or remote. Each object is named by its MD5, and a folder's listing is one that ends in `.dir`.

    A redacted object keeps its name, so that DVC's own commands still find every version. On a local disk, DVC deletes
    an object that does not match its name unless it is read-only, and copies and network drives can lose that mark. So
    each redacted object has a spare, in a folder where DVC does not look.
    """

    def __init__(self, title: str, filesystem: Any, root: str, *, is_remote: bool, is_private: bool) -> None:
        self.title, self.is_remote, self.is_private = title, is_remote, is_private
        self.filesystem, self.root = filesystem, root
        if is_remote and filesystem.protocol == "local" and not Path(root).is_dir():
            raise UserError(f"there is no folder {root}: mount it, or remove that remote")
        self.files = self.list_files()
        self._objects, self._spares = dict[str, File](), dict[str, File]()
        for file in self.files:
            folder, name = filesystem.parts(file.path)[-2:]
            if folder == SPARES:
                self._spares[name] = file
            else:
                self._objects[folder + name] = file
        self.md5s = {md5 for md5 in (*self._objects, *self._spares) if re.fullmatch(MD5, md5)}

    def list_files(self) -> list[File]:
        folders = (self.filesystem.join(self.root, "files", "md5"), self.filesystem.join(self.root, SPARES))
        return [file for folder in folders for file in files_below(self.filesystem, folder)]

    def object(self, md5: str) -> File:
        path = self.filesystem.join(self.root, object_name(md5))
        return self._objects.get(md5) or File(self.filesystem, path)

    def spare(self, md5: str) -> File:
        return self._spares.get(md5) or File(self.filesystem, self.filesystem.join(self.root, SPARES, md5))

    def listings(self, known: Mapping[str, Listing]) -> dict[str, Listing]:
        """The listings in this store, by their MD5s. The `known` ones are not read again."""

        def read(md5: str) -> Listing:
            return known[md5] if md5 in known else listing_of(self.object(md5).read())

        md5s = [md5 for md5 in self.md5s if md5.endswith(".dir")]
        return dict(zip(md5s, ordered_map(read, md5s, THREADS), strict=True))
