"""The server's limits. A request counts for the bytes that it has sent, so one that stalls keeps nobody else out."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

MAX_BODY, MAX_PICTURES = 32 * 2**20, 64  # of one request
MAX_REQUESTS, MAX_WAITING_PICTURES = 64, 512  # of those that have arrived whole and wait for their answers
MAX_WAITING_BYTES = 256 * 2**20  # of those, and of the ones that are still arriving
UPLOAD_SECONDS, MIN_BYTES_PER_SECOND = 60, 4096  # an upload may fall that far behind that rate


def _busy() -> HTTPException:
    return HTTPException(429, "Too many requests are waiting: try again.", {"Retry-After": "1"})


@dataclass(eq=False)
class _Upload:
    chunks: list[bytes] = field(default_factory=list)
    size: int = 0  # what it counts for
    last_heard: float = 0
    is_dropped: bool = False
    patience: asyncio.Timeout = field(default_factory=lambda: asyncio.timeout(UPLOAD_SECONDS))


class Admission:
    """Only the event loop calls it, so it needs no lock."""

    def __init__(self) -> None:
        self.requests = 0  # in progress, whether or not they have arrived whole
        self._bytes = self._answering = self._pictures = 0
        self._arriving: set[_Upload] = set()

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """The request's whole body, which counts against the limit on memory until the block ends."""
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "Send the request without compression.")
        upload = _Upload()
        self.requests += 1
        try:
            yield await self._receive(request, upload)
        finally:
            self.requests, self._bytes = self.requests - 1, self._bytes - upload.size

    @contextmanager
    def pictures(self, count: int) -> Iterator[None]:
        """A place for one request's pictures among those that wait for the model."""
        if self._answering >= MAX_REQUESTS or self._pictures + count > MAX_WAITING_PICTURES:
            raise _busy()
        self._answering, self._pictures = self._answering + 1, self._pictures + count
        try:
            yield
        finally:
            self._answering, self._pictures = self._answering - 1, self._pictures - count

    async def _receive(self, request: Request, upload: _Upload) -> bytes:
        self._arriving.add(upload)
        try:
            async with upload.patience:
                async for chunk in request.stream():
                    self._add(upload, chunk)
            if not upload.is_dropped:
                return b"".join(upload.chunks)
        except (TimeoutError, ClientDisconnect):
            if not upload.is_dropped:
                raise HTTPException(408, "The request stalled before it had arrived whole.") from None
        finally:
            self._arriving.discard(upload)
            upload.chunks.clear()
        raise _busy()

    def _add(self, upload: _Upload, chunk: bytes) -> None:
        """Where memory is short, the uploads that have been silent for longest give way, and in the end this one."""
        if upload.is_dropped or upload.patience.expired():
            return
        upload.chunks.append(chunk)
        upload.size, self._bytes = upload.size + len(chunk), self._bytes + len(chunk)
        upload.last_heard = now = asyncio.get_running_loop().time()
        earned = (upload.patience.when() or now) + len(chunk) / MIN_BYTES_PER_SECOND
        upload.patience.reschedule(min(earned, now + UPLOAD_SECONDS))
        while self._bytes > MAX_WAITING_BYTES:
            quietest = min((each for each in self._arriving if each.size), key=lambda each: each.last_heard)
            self._bytes, quietest.size, quietest.is_dropped = self._bytes - quietest.size, 0, True
            if not quietest.patience.expired():
                quietest.patience.reschedule(now)


def check_count(count: int) -> None:
    if count > MAX_PICTURES:
        raise HTTPException(413, f"A request may have at most {MAX_PICTURES} pictures.")
