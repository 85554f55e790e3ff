"""Find and erase, in one DVC cache or remote, the objects that hold some pictures' bytes, pixels or features."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Set
from typing import IO, Any

import numpy as np
import safetensors.numpy

from vendimia.models.bundle import short_hashes
from vendimia.parallel import ordered_map
from vendimia.tables import read_column

CENTRES = r"(.*[/.])?centres-[0-9a-f]{16}\.safetensors"
_COPY = "[0-9a-f]{64}"
THREADS = 8


def _in_pack(stream: IO[bytes], hashes: Set[str]) -> bool:
    return not hashes.isdisjoint(zipfile.ZipFile(stream).namelist())


def _in_shard(stream: IO[bytes], hashes: Set[str]) -> bool:
    return not hashes.isdisjoint(read_column(stream, "hash"))


def in_centres(stream: IO[bytes], hashes: Set[str]) -> bool:
    return bool(np.isin(safetensors.numpy.load(stream.read())["hashes"], short_hashes(hashes)).any())


# By the name that an object has in its folder's listing.
_KINDS: dict[str, tuple[str, Callable[[IO[bytes], Set[str]], bool]]] = {
    r"[0-9a-f]{20}\.zip": ("packs of originals", _in_pack),
    r"[0-9a-f]{20}-[0-9a-f]{8}\.parquet": ("shards of decoded pictures", _in_shard),
    CENTRES: ("files of feature vectors", in_centres),
}
_OUR_NAME = re.compile("|".join([*_KINDS, _COPY]))


class Objects:
    """A folder's listing is an object too, whose hash ends in `.dir`."""

    def __init__(self, filesystem: Any, folder: str) -> None:
        self._filesystem, self._folder = filesystem, folder
        found = filesystem.find(folder) if filesystem.exists(folder) else []
        self._paths = {"".join(filesystem.parts(path)[-2:]): path for path in found}
        keys = [md5 for md5 in self._paths if md5.endswith(".dir")]
        read = ordered_map(lambda md5: json.loads(filesystem.cat_file(self._paths[md5])), keys, THREADS)
        self.listings = {
            key: {e["md5"]: e["relpath"] for e in entries} for key, entries in zip(keys, read, strict=True)
        }

    def of_vendimia(self) -> set[str]:
        """The listings with a file that is named as some workspace's data or models are."""
        return {key for key, names in self.listings.items() if any(map(_OUR_NAME.fullmatch, names.values()))}

    def listed_in(self, listings: Iterable[str]) -> dict[str, str]:
        return {md5: name for key in listings for md5, name in self.listings.get(key, {}).items()}

    def holding(self, hashes: Set[str]) -> dict[str, str]:
        """Each one's kind."""
        names = self.listed_in(self.of_vendimia())

        def kind_of(md5: str) -> str | None:
            for pattern, (kind, holds) in _KINDS.items():
                if re.fullmatch(pattern, names[md5]):
                    with self._filesystem.open(self._paths[md5], "rb") as stream:
                        return kind if holds(stream, hashes) else None
            return "labelled copies" if names[md5] in hashes else None

        present = sorted(names.keys() & self._paths.keys()) if hashes else []
        return {md5: kind for md5, kind in zip(present, ordered_map(kind_of, present, THREADS), strict=True) if kind}

    def erase(self, kinds: dict[str, str]) -> Counter[str]:
        """Their listings stay, as `dvc gc` needs them."""
        for md5 in kinds:
            self._filesystem.remove(self._paths.pop(md5))
        return Counter(kinds.values())

    def complete(self, listings: Iterable[str], source: "Objects") -> None:
        """Copy what these listings lack from a local store. DVC takes a listing's presence to mean that it is whole."""
        for md5 in (self.listed_in(listings).keys() - self._paths.keys()) & source._paths.keys():
            self._filesystem.put_file(source._paths[md5], self._filesystem.join(self._folder, md5[:2], md5[2:]))
