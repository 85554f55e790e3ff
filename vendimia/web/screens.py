"""What the review page shows, as plain data."""

from collections import Counter
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Any

from vendimia.data.records import NONE
from vendimia.labelling.guesses import SETTLED, SURE, Guesses
from vendimia.labelling.keys import number_keys
from vendimia.labelling.pool import Pool
from vendimia.labelling.sentences import accuracy_of, advice_of

NEAREST = 3


def tiles(guesses: Guesses, label: str | None, count: int) -> list[dict[str, Any]]:
    """A class's pictures, or else the queue's, by guessed class."""
    offers = guesses.queue(count) if label is None else guesses.of_class(label, count)
    order = {label: place for place, label in enumerate([*guesses.columns, ""])}
    offers.sort(key=lambda offer: (order.get(offer.guess, -1), -offer.confidence))
    return [
        {
            **{key: getattr(offer, key) for key in ("guess", "second", "confidence", "reason", "picked", "batch")},
            "is_doubtful": offer.confidence < SURE,
            "hash": offer.entry.hash,
            "name": PurePosixPath(offer.entry.file).name,
            "nearest": [{"hash": each.entry.hash, "label": each.label} for each in nearest],
        }
        for offer, nearest in zip(offers, guesses.nearest(offers, NEAREST), strict=True)
    ]


def summary(pool: Pool, guesses: Guesses) -> dict[str, Any]:
    """The figures above the pictures, the classes, and their number keys."""
    labelled, guessed = Counter(each.label for each in guesses.labelled), guesses.guessed()
    estimate, change = guesses.estimate(), guesses.change
    sizes = {name: labelled[name] + guessed.get(name, 0) for name in guesses.columns if name != NONE}
    return {
        "classes": [
            {"name": name, "labelled": labelled[name], "guessed": guessed.get(name, 0)} for name in guesses.columns
        ],
        "keys": number_keys(pool, sizes),
        "labelled": labelled.total(),
        "unlabelled": guesses.unlabelled,
        "skipped": guesses.skipped,
        "in_view": len(guesses.waiting),
        "estimate": estimate and asdict(estimate),
        "accuracy": accuracy_of(guesses),
        "settled": None if change is None else change < SETTLED,
        "advice": advice_of(change),
    }
