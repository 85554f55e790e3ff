"""Run uvicorn so that no client can hold a connection for ever, or keep others out with many.

uvicorn itself times only the pause after an answer, and accepts connections until the process can open no file.
"""

import asyncio
import resource
import signal
import socket
import time
from types import FrameType
from typing import cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

HEAD_SECONDS = 20  # from a request's first byte to the end of its headers
MAX_HEAD_BYTES = 2**16
MAX_CONNECTIONS = 2048
BACKLOG = 1024
# asyncio accepts this many in each turn of its loop, and a few turns pass before the limit on connections sees them.
_ACCEPTED_AT_ONCE = 8


class Connection(H11Protocol):
    """On h11, as httptools drops the body of a request that offers HTTP/2, which Java's client does by default."""

    _is_idle: bool  # whether no byte of the next request has come
    closes_at: float
    last_heard: float

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Past the limit, which leaves half of the process's files for other uses, the longest silent client goes."""
        super().connection_made(transport)
        self.last_heard = time.monotonic()
        self._await_request()
        if len(self.connections) > min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2):
            waiting = [each for each in cast(set[Connection], self.connections) if each.waits_for_client]
            self.connections.remove(quietest := min(waiting, key=lambda each: each.last_heard))
            quietest.transport.abort()

    def data_received(self, data: bytes) -> None:
        self.last_heard = time.monotonic()
        if self._is_idle:
            self._is_idle, self.closes_at = False, self.last_heard + HEAD_SECONDS
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def _await_request(self) -> None:
        """A new connection may idle as long as a used one, as load balancers open them ahead of need."""
        self._is_idle, self.closes_at = True, time.monotonic() + self.timeout_keep_alive

    def _unsupported_upgrade_warning(self) -> None:
        """A server may ignore an offer of another protocol, so that is nothing to log."""

    @property
    def is_in_application(self) -> bool:
        """Whether the application has a request, and is not held up by a client that reads no answers."""
        return bool(self.cycle) and not self.cycle.response_complete and not self.flow.write_paused

    @property
    def waits_for_client(self) -> bool:
        return not self.is_in_application or self.cycle.more_body


class Server(uvicorn.Server):
    """After SIGTERM it goes on accepting for `drain_seconds`, and requests then get `grace_seconds` to finish."""

    def __init__(self, app: ASGIApp, *, keep_alive_seconds: int, drain_seconds: int, grace_seconds: int) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=Connection,
                ws="none",
                lifespan="off",
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                backlog=_ACCEPTED_AT_ONCE,
                h11_max_incomplete_event_size=MAX_HEAD_BYTES,
                timeout_keep_alive=keep_alive_seconds,
                timeout_lame_duck=drain_seconds,
                timeout_graceful_shutdown=grace_seconds,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)  # asyncio has cut the kernel's queue to what it accepts at once

    async def on_tick(self, counter: int) -> bool:
        """Once a second, close the connections that are overdue. The application times the bodies that it reads."""
        now = time.monotonic()
        for each in cast(set[Connection], self.server_state.connections) if counter % 10 == 0 else ():
            if now > each.closes_at and not each.is_in_application:
                each.transport.abort()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:  # a person's Ctrl-C, which no load balancer has to hear of
            self.config.timeout_lame_duck = 0
        super().handle_exit(sig, frame)
