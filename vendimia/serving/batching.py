"""Pass each picture through the network as it arrives, and answer the requests that are waiting together.

The head costs little more for several pictures than for one.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise

from vendimia.errors import describe
from vendimia.images.decode import Unreadable
from vendimia.models.classifier import Looked, Prediction
from vendimia.models.model import CHUNK
from vendimia.parallel import cores
from vendimia.serving.following import Loaded

Picture = bytes | Unreadable


@dataclass(frozen=True)
class Answered:
    loaded: Loaded
    predictions: list[Prediction]
    looked: list[Looked]  # what the networks were shown of each picture


@dataclass(frozen=True)
class _Request:
    loaded: Loaded
    looks: list[Future[Looked]]
    answer: Future[Answered] = field(default_factory=Future)


class Batcher:
    def __init__(self, current: Callable[[], Loaded]) -> None:
        self._current, self._pool = current, ThreadPoolExecutor(cores())
        self._waiting: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, pictures: Sequence[Picture]) -> Future[Answered]:
        """One version answers all of a request."""
        loaded = self._current()
        request = _Request(loaded, [self._pool.submit(loaded.model.look, picture) for picture in pictures])
        request.answer.set_running_or_notify_cancel()
        self._waiting.put(request)
        return request.answer

    def _work(self) -> None:
        while True:
            self._answer_waiting()

    def _answer_waiting(self) -> None:
        batch: list[_Request] = []
        while not batch or (not self._waiting.empty() and sum(len(each.looks) for each in batch) < CHUNK):
            batch.append(self._waiting.get())
            wait(batch[-1].looks)
        for _, requests in groupby(batch, lambda each: id(each.loaded)):
            _answer(list(requests))


def _answer(requests: Sequence[_Request]) -> None:
    looks = [look for request in requests for look in request.looks]
    # Whatever a strange file makes a decoder raise, it fails alone.
    looked = [Unreadable(describe(error)) if (error := look.exception()) else look.result() for look in looks]
    try:
        predictions = requests[0].loaded.model.answer(looked)
    except Exception as failure:
        for request in requests:
            request.answer.set_exception(failure)
    else:
        bounds = pairwise(accumulate((len(request.looks) for request in requests), initial=0))
        for request, (start, stop) in zip(requests, bounds, strict=True):
            request.answer.set_result(Answered(request.loaded, predictions[start:stop], looked[start:stop]))
