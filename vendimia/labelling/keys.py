"""Which class each number key of the review page stands for. A class keeps its key for as long as it exists."""

from collections.abc import Mapping, Sequence
from typing import Any

from vendimia.errors import UserError
from vendimia.files import read_json, write_json
from vendimia.labelling.pool import Pool

FORMAT = 1
KEYS = 9


def assign(earlier: Sequence[str], sizes: Mapping[str, int]) -> list[str]:
    """The class of each key from 1 on, or "" for a free key, given the earlier ones and the size of each class today.

    Classes without a key take the free ones: in the order of `sizes` if all fit, and otherwise the largest first.
    """
    new = [name for name in sizes if name not in earlier]
    if len(sizes) > KEYS:
        new.sort(key=lambda name: -sizes[name])
    waiting = iter(new)
    # Two classes that have been joined keep the first of their keys.
    kept = [
        name if name in sizes and name not in earlier[:key] else next(waiting, "") for key, name in enumerate(earlier)
    ]
    return [*kept, *waiting][:KEYS]


def number_keys(pool: Pool, sizes: Mapping[str, int]) -> list[str]:
    """`assign` for a data set, remembered in the workspace so that every tab and every later sitting agrees."""
    path = pool.workspace.state / "queue" / f"{pool.name}.keys.json"
    stored: dict[str, Any] = read_json(path) if path.exists() else {"format": FORMAT, "keys": [], "renames": []}
    if stored["format"] > FORMAT:
        raise UserError(f"{path} has format {stored['format']}: upgrade Vendimia to read it.")
    today = pool.naming.since(stored["renames"], sizes)
    keys = assign([today(name) for name in stored["keys"]], sizes)
    if (now := {"format": FORMAT, "keys": keys, "renames": list(pool.naming.renames)}) != stored:
        write_json(path, now)
    return keys
