"""How the library tells whoever is waiting what it is doing. The listener decides how that looks."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True)
class Event:
    """A sentence when `total` is 0, otherwise the state of the bar called `text`."""

    text: str
    done: int = 0
    total: int = 0


Listener = Callable[[Event], None]
_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def emit(event: Event) -> None:
    for listener in list(_listeners):
        listener(event)


def say(text: str) -> None:
    emit(Event(text))


def track(items: Iterable[Item], text: str, total: int) -> Iterator[Item]:
    counter = itertools.count(1)
    if total:
        emit(Event(text, 0, total))
    for item in items:
        yield item
        emit(Event(text, next(counter), total))
