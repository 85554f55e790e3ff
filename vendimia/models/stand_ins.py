"""Files of a bundle that were rewritten without forgotten pictures.

A bundle's card pins each file by its SHA-256, and never changes. So a rewritten file says which one it stands in for,
and carries a checksum of its own. Its tensor `forgotten` has the short hashes of the pictures that it does without.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

FORMAT = "1"
FORGOTTEN = "forgotten"
NOBODY = np.zeros(0, np.uint64)


def header_of(stream: IO[bytes]) -> dict[str, Any]:
    """The table of contents of a safetensors file, or nothing for another file. The stream is left after it."""
    stream.seek(0)
    size, brace = int.from_bytes(stream.read(8), "little"), stream.read(2)
    if brace != b'{"' or not 2 < size < 2**24:
        return {}
    return dict(json.loads(brace + stream.read(size - 2)))


def hashes_in(stream: IO[bytes], key: str) -> NDArray[np.uint64]:
    """One tensor of short hashes, without reading the rest of the file. Empty if there is no such tensor."""
    start, end = header_of(stream).get(key, {}).get("data_offsets", (0, 0))
    stream.seek(start, 1)
    return np.frombuffer(stream.read(end - start), "<u8")


def stand_in(original: bytes, tensors: Mapping[str, NDArray]) -> bytes:
    """A file of these tensors that `vouched_sha256` takes for the original, which may itself be a stand-in."""
    tensors = {key: np.array(value, order="C") for key, value in tensors.items()}
    note = [FORMAT, vouched_sha256(original), hashlib.sha256(safetensors.numpy.save(tensors)).hexdigest()]
    return safetensors.numpy.save(tensors, {FORGOTTEN: " ".join(note)})


def vouched_sha256(data: bytes) -> str:
    """A file's SHA-256 or, for a stand-in that is intact, that of the file which it replaced."""
    with_note = f'{{"__metadata__":{{"{FORGOTTEN}":"{FORMAT} '.encode()
    if data.startswith(with_note, 8):
        replaced, checksum = data[8 + len(with_note) :][:129].decode(errors="replace").partition(" ")[::2]
        with suppress(safetensors.SafetensorError):
            if hashlib.sha256(safetensors.numpy.save(safetensors.numpy.load(data))).hexdigest() == checksum:
                return replaced
    return hashlib.sha256(data).hexdigest()
