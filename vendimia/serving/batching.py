"""Answer the requests that are waiting together, as the head costs little more for several pictures than for one."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice

from vendimia.images.decode import Unreadable
from vendimia.models.classifier import CHUNK, Prediction
from vendimia.serving.following import Loaded

Picture = bytes | Unreadable


@dataclass(frozen=True)
class Answered:
    loaded: Loaded
    predictions: list[Prediction]


_Request = tuple[Sequence[Picture], Future[Answered]]


class Batcher:
    def __init__(self, current: Callable[[], Loaded]) -> None:
        self._current = current
        self._waiting: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, pictures: Sequence[Picture]) -> Future[Answered]:
        """One version answers all of a request."""
        future: Future[Answered] = Future()
        self._waiting.put((pictures, future))
        return future

    def _work(self) -> None:
        while True:
            self._answer([request for request in self._next_batch() if request[1].set_running_or_notify_cancel()])

    def _next_batch(self) -> list[_Request]:
        batch = [self._waiting.get()]
        while not self._waiting.empty() and sum(len(pictures) for pictures, _ in batch) < CHUNK:
            batch.append(self._waiting.get())
        return batch

    def _answer(self, batch: Sequence[_Request]) -> None:
        loaded = self._current()
        try:
            predictions = iter(list(loaded.model.stream([each for pictures, _ in batch for each in pictures])))
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
            for request in batch if len(batch) > 1 else ():  # so that only the one at fault fails
                self._answer([request])
            return
        for pictures, future in batch:
            future.set_result(Answered(loaded, list(islice(predictions, len(pictures)))))
