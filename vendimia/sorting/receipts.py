"""A receipt records that `feedback` has stored a move. It is kept in the sorted folder, so each copy has its own.

So each move is stored once and cannot override a later label, and moving a picture back counts as a new move. A
receipt is valid only while its batch of labels is, so an undo, or a kill before the batch is stored, cancels it.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vendimia import storage
from vendimia.data.feedback import Batch, in_force
from vendimia.errors import UserError
from vendimia.listing import is_system_file

FORMAT = 1


@dataclass(frozen=True)
class Receipt:
    moves: dict[str, int]  # by folder, how many more copies of the picture it held than `sort` had put there
    batch: str  # empty if the move changed no label


def _folder(destination: str) -> str:
    return storage.join(destination, f"{storage.STAGING}/receipts")


def _files(destination: str) -> list[str]:
    names = (entry.name for entry in storage.listing(_folder(destination)))
    return [name for name in names if name.endswith(".json") and not is_system_file(name)]


def read_receipts(destination: str, batches: Sequence[Batch]) -> dict[str, Receipt]:
    """The last valid receipt for each picture, by content hash."""
    valid = {"", *(batch.name for batch in in_force(batches))}
    receipts: dict[str, Receipt] = {}
    for name in _files(destination):
        stored = json.loads(storage.read(f"{_folder(destination)}/{name}"))
        if stored["format"] > FORMAT:
            raise UserError(f"{destination} has receipts of format {stored['format']}: upgrade Vendimia.")
        receipts |= {key: Receipt(**fields) for key, fields in stored["pictures"].items() if fields["batch"] in valid}
    return receipts


def write_receipts(destination: str, receipts: Mapping[str, Receipt]) -> None:
    stored = {"format": FORMAT, "pictures": {key: vars(receipt) for key, receipt in receipts.items()}}
    storage.write(f"{_folder(destination)}/{len(_files(destination)) + 1:06}.json", json.dumps(stored).encode())
