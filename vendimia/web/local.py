"""A web application for the person at this machine, and for no other site that their browser has open."""

import errno
import socket
from collections.abc import Awaitable, Callable

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from vendimia.errors import TransientError, UserError, describe

HOSTS = ("127.0.0.1", "localhost")
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
MAX_BODY = 2**20


def application() -> FastAPI:
    """It turns the expected errors into a sentence, under `detail`."""
    app = FastAPI(openapi_url=None)

    @app.middleware("http")
    async def guard(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
        host, length = request.headers.get("host", ""), request.headers.get("content-length", "0")
        # The name guards against DNS rebinding. The port is free, as an SSH tunnel may change it.
        if host.partition(":")[0] not in HOSTS or request.headers.get("origin", f"http://{host}") != f"http://{host}":
            return JSONResponse({"detail": "This page answers only to itself, at 127.0.0.1 or localhost."}, 403)
        if "transfer-encoding" in request.headers or int(length) > MAX_BODY:
            return JSONResponse({"detail": f"A request needs a length, of at most {MAX_BODY:,} bytes."}, 413)
        response = await respond(request)
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def explain(request: Request, error: Exception) -> Response:
        return JSONResponse({"detail": describe(error)}, 409 if isinstance(error, UserError) else 503)

    for kind in (UserError, TransientError, OSError):
        app.add_exception_handler(kind, explain)
    return app


def listen(port: int | None, usual: int) -> socket.socket:
    """On loopback. Without a `port`, on the usual one, or on any if that is taken."""
    try:
        return socket.create_server((HOSTS[0], usual if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return listen(0, usual)
        raise UserError(
            f"Port {port or usual} cannot be used ({describe(error)}): choose another with --port."
        ) from None


def run(app: FastAPI, listener: socket.socket) -> None:
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms for an acknowledgement
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])
