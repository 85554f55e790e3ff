"""The server's limits. A request past one is refused before it costs any memory or waiting."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from vendimia.images.decode import Unreadable, pixels_in
from vendimia.serving.batching import Picture

MAX_BODY, MAX_PICTURES, MAX_PIXELS = 32 * 2**20, 64, 50_000_000  # of one request, and of one picture
MAX_REQUESTS, MAX_WAITING_BYTES, MAX_WAITING_PICTURES = 64, 256 * 2**20, 512  # of all that are in progress
UPLOAD_SECONDS = 60


def _busy() -> HTTPException:
    return HTTPException(429, "Too many requests are waiting: try again.", {"Retry-After": "1"})


class Admission:
    """Only the event loop calls it, so it needs no lock."""

    def __init__(self) -> None:
        self.requests = self._bytes = self._pictures = 0

    @asynccontextmanager
    async def request(self, request: Request) -> AsyncIterator[None]:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "Send the request without compression.")
        size = int(request.headers.get("content-length", MAX_BODY))
        if self.requests >= MAX_REQUESTS or self._bytes + size > MAX_WAITING_BYTES:
            raise _busy()
        self.requests, self._bytes = self.requests + 1, self._bytes + size
        try:
            yield
        finally:
            self.requests, self._bytes = self.requests - 1, self._bytes - size

    @asynccontextmanager
    async def pictures(self, count: int) -> AsyncIterator[None]:
        if self._pictures + count > MAX_WAITING_PICTURES:
            raise _busy()
        self._pictures += count
        try:
            yield
        finally:
            self._pictures -= count


@asynccontextmanager
async def uploading() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            yield
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The request did not arrive whole within {UPLOAD_SECONDS} seconds.") from None


def check_count(count: int) -> None:
    if count > MAX_PICTURES:
        raise HTTPException(413, f"A request may have at most {MAX_PICTURES} pictures.")


def within_limits(pictures: Sequence[Picture]) -> list[Picture]:
    """A picture that is too large is unreadable among others, and alone it is a request that is too large."""
    too_large = Unreadable(f"more than {MAX_PIXELS // 10**6} megapixels")
    checked = [too_large if isinstance(each, bytes) and pixels_in(each) > MAX_PIXELS else each for each in pictures]
    if all(each is too_large for each in checked):
        raise HTTPException(413, f"A picture may have at most {MAX_PIXELS // 10**6} megapixels.")
    return checked
