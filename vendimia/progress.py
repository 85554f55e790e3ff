"""Progress events. The library emits them, and listeners print, log or forward them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Event:
    """A message if `total` is 0, otherwise the state of the progress bar called `text`."""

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


def track[Item](items: Iterable[Item], text: str, total: int) -> Iterator[Item]:
    if total:
        emit(Event(text, 0, total))
    for done, item in enumerate(items, 1):
        yield item
        if total:
            emit(Event(text, done, total))
