"""What stands in front of a web application: who may ask, how large a request may be, and the form of a refusal."""

import asyncio
import hmac
import re
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import HTTPException, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException as Refusal
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vendimia.errors import UserError, describe

ANY_ORIGIN = "*"
LINGER_SECONDS = 5
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def origin_of(text: str) -> str:
    """An origin that a user has typed, as a browser would send it."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().removesuffix("/"))
    if origin != ANY_ORIGIN and not re.fullmatch(r"[a-z][\w+.-]*://([\w.-]+|\[[\da-f:]+\])(:\d+)?", origin, re.ASCII):
        raise UserError(f"'{text}' is not an origin: give a scheme and a host, as in https://pictures.example.com.")
    return origin


def as_response(error: Exception) -> Response:
    """An expected error as a sentence, under `error`."""
    if isinstance(error, Refusal):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": describe(error)}, 409 if isinstance(error, UserError) else 503)


class Guard:
    """With a token, a request must bring it. Without, it must come from this machine, or from one of the `origins`."""

    def __init__(
        self, app: ASGIApp, max_body: int, token: str | None, public: Collection[str], origins: Collection[str]
    ) -> None:
        self._app, self._max_body, self._token, self._public, self._origins = app, max_body, token, public, origins
        self._hosts = {urlsplit(origin).hostname for origin in origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        declared = int(headers.get("content-length", 0))
        received, is_arriving = 0, declared > 0 or "transfer-encoding" in headers

        async def counted() -> Message:
            nonlocal received, is_arriving
            message = await receive()
            received, is_arriving = received + len(message.get("body", b"")), message.get("more_body", False)
            if received > self._max_body:
                raise self._too_large()
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                closing = [(b"connection", b"close")] if is_arriving else []
                message["headers"] = [*message["headers"], *_HEADERS, *closing]
            elif is_arriving and not message.get("more_body"):
                await send({**message, "more_body": True})
                await _discard_body(receive)
                message = {"type": "http.response.body"}
            await send(message)

        refusal = self._refusal(get_route_path(scope) or "/", headers)
        if refusal := refusal or (self._too_large() if declared > self._max_body else None):
            return await as_response(refusal)(scope, receive, with_headers)
        # HEAD is answered as GET is. uvicorn, which sees the real method, leaves the body out.
        return await self._app(
            {**scope, "method": "GET"} if scope["method"] == "HEAD" else scope, counted, with_headers
        )

    def _too_large(self) -> HTTPException:
        return HTTPException(413, f"A request may have at most {self._max_body // 2**20} MiB.")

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
            host, origin = urlsplit(own).hostname or "", headers.get("origin", own)
            # Behind a proxy that rewrites Host, only the browser knows that the page is this server's own.
            is_own_page = origin == own or headers.get("sec-fetch-site") == "same-origin"
            is_allowed = origin in self._origins or ANY_ORIGIN in self._origins
            if (is_loopback(host) or host in self._hosts) and (is_own_page or is_allowed):
                return None
        return HTTPException(
            403,
            "This server answers only to its own pages, at 127.0.0.1 or localhost. "
            "`vendimia serve` takes other pages and names with --allow-origin.",
        )


async def _discard_body(receive: Receive) -> None:
    """Closing on a client that is still sending would reset the connection, and it might never read its answer."""
    with suppress(TimeoutError):
        async with asyncio.timeout(LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
