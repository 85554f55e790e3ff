"""What Vendimia's web applications share: the socket, the guard in front of them, and their static files."""

import hmac
import socket
from collections.abc import Collection
from contextlib import suppress
from importlib.resources import files
from ipaddress import ip_address
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from jinja2 import Template
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException as Refusal
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vendimia.errors import TransientError, UserError, describe

LOOPBACK = "127.0.0.1"
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]
_STATIC = {
    "page.css": "vendimia.report",
    **dict.fromkeys(("review.css", "review.js", "serve.css", "serve.js"), "vendimia.web"),
}


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


class Guard:
    """With a token, a request must bring it. Without, it must come from this machine's own pages or programs."""

    def __init__(self, app: ASGIApp, max_body: int, token: str | None, public: Collection[str]) -> None:
        self._app, self._max_body, self._token, self._public = app, max_body, token, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        too_large, received = HTTPException(413, f"A request may have at most {self._max_body // 2**20} MiB."), 0

        async def counted() -> Message:
            nonlocal received
            received += len((message := await receive()).get("body", b""))
            if received > self._max_body:
                raise too_large
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        headers = Headers(scope=scope)
        refusal = self._refusal(scope["path"], headers)
        if refusal := refusal or (too_large if int(headers.get("content-length", 0)) > self._max_body else None):
            return await _as_response(refusal)(scope, receive, with_headers)
        return await self._app(scope, counted, with_headers)

    def _refusal(self, path: str, headers: Headers) -> HTTPException | None:
        if self._token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), self._token.encode())
            if is_right or path in self._public or path.startswith("/static/"):
                return None
            return HTTPException(
                401, "Send the token, as `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"}
            )
        # The host's name guards against DNS rebinding. The port is free, as an SSH tunnel may change it.
        with suppress(ValueError):
            own = f"http://{headers.get('host', '')}"
            if is_loopback(urlsplit(own).hostname or "") and headers.get("origin", own) == own:
                return None
        return HTTPException(403, "This server answers only to its own pages, at 127.0.0.1 or localhost.")


def _as_response(error: Exception) -> Response:
    if isinstance(error, Refusal):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": describe(error)}, 409 if isinstance(error, UserError) else 503)


def application(
    page: str, values: dict[str, object], max_body: int, token: str | None = None, public: Collection[str] = ()
) -> FastAPI:
    """With this template as its front page. An expected error becomes a sentence, under `error`."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, max_body=max_body, token=token, public={"/", *public})
    text = Template((files(__package__) / page).read_text(encoding="utf-8"), autoescape=True).render(values)

    async def explain(request: Request, error: Exception) -> Response:
        return _as_response(error)

    for kind in (Refusal, UserError, TransientError, OSError):
        app.add_exception_handler(kind, explain)

    @app.get("/")
    async def front() -> Response:
        return Response(text, media_type="text/html")

    @app.get("/static/{file}")
    def static(file: str) -> Response:
        if file not in _STATIC:
            raise HTTPException(404)
        kind = "text/css" if file.endswith(".css") else "text/javascript"
        return Response((files(_STATIC[file]) / file).read_bytes(), media_type=kind)

    return app


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(
            LOOPBACK if host == "localhost" else host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        raise UserError(
            f"Port {port} of {host} cannot be used ({error.strerror}): choose another with --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms for an acknowledgement
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def run(app: FastAPI, listener: socket.socket, grace_seconds: int) -> None:
    """Until Ctrl-C or SIGTERM. Requests in progress then get this long to finish."""
    options = {"lifespan": "off", "ws": "none", "log_level": "warning", "access_log": False, "proxy_headers": False}
    with suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=grace_seconds, **options)).run([listener])  # type: ignore[arg-type]
