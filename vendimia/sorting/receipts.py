"""Which of a person's moves `feedback` has taken, kept in the sorted folder so that each copy of it has its own.

With them, a move is taken once and cannot override a later label, and a move back is a move. A receipt counts only
while the batch of labels that it names is in force, so an undo, or a kill before the batch is stored, voids it.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vendimia import storage
from vendimia.data.feedback import Batch, in_force
from vendimia.errors import UserError

FORMAT = 1


@dataclass(frozen=True)
class Receipt:
    moves: dict[str, int]  # by folder, how many more copies of the picture it held than `sort` had put there
    batch: str  # empty if the move bore on no label


def _folder(destination: str) -> str:
    return storage.join(destination, f"{storage.STAGING}/receipts")


def _files(destination: str) -> list[str]:
    return [entry.name for entry in storage.listing(_folder(destination)) if entry.name.endswith(".json")]


def read_receipts(destination: str, batches: Sequence[Batch]) -> dict[str, Receipt]:
    """The last receipt that counts for each picture, by content hash."""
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
