"""What Vendimia's web applications share: the socket, the guard in front of them, and their static files."""

import socket
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.resources import files
from importlib.resources.abc import Traversable

from fastapi import FastAPI, HTTPException, Request, Response
from jinja2 import Template
from starlette.exceptions import HTTPException as Refusal
from starlette.middleware.cors import CORSMiddleware

from vendimia.errors import TransientError, UserError
from vendimia.web import connections
from vendimia.web.guard import Guard, as_response

LOOPBACK = "127.0.0.1"
KEEP_ALIVE_SECONDS = 65  # a proxy must be the one to close an idle connection, and AWS's and nginx do so after 60


def application(
    page: str,
    values: dict[str, object],
    max_body: int,
    token: str | None = None,
    public: Collection[str] = (),
    *,
    origins: Collection[str] = (),
    prefix: str = "",
) -> FastAPI:
    """With this template as its front page. An expected error becomes a sentence, under `error`.

    Pages of the `origins` may call it too. Each path is also answered below the `prefix`, such as `/grape`.
    """
    app = FastAPI(openapi_url=None, root_path=prefix)
    app.add_middleware(Guard, max_body=max_body, token=token, public={"/", *public}, origins=origins)
    if (
        origins
    ):  # outside the guard, as a browser's preflight brings no token and its page must be able to read refusals
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    text = Template((files(__package__) / page).read_text(encoding="utf-8"), autoescape=True).render(values)
    assets = {"page.css": files("vendimia.report") / "page.css", **dict(_assets(files(__package__)))}

    async def explain(request: Request, error: Exception) -> Response:
        return as_response(error)

    for kind in (Refusal, UserError, TransientError, OSError):
        app.add_exception_handler(kind, explain)

    @app.get("/")
    async def front() -> Response:
        return Response(text, media_type="text/html")

    @app.get("/static/{file:path}")
    def static(file: str) -> Response:
        if file not in assets:
            raise HTTPException(404)
        return Response(
            assets[file].read_bytes(), media_type="text/css" if file.endswith(".css") else "text/javascript"
        )

    return app


def _assets(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, Traversable]]:
    """The scripts and styles at any depth of a folder, each with its path below that."""
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _assets(entry, f"{prefix}{entry.name}/")
        elif entry.name.endswith((".css", ".js")):
            yield prefix + entry.name, entry


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(
            LOOPBACK if host == "localhost" else host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.create_server(address, family=family, backlog=connections.BACKLOG)
    except OSError as error:
        raise UserError(
            f"Port {port} of {host} cannot be used ({error.strerror}): choose another with --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms for an acknowledgement
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def run(
    app: FastAPI,
    listener: socket.socket,
    grace_seconds: int,
    *,
    drain_seconds: int = 0,
    keep_alive_seconds: int = KEEP_ALIVE_SECONDS,
) -> None:
    """Until Ctrl-C, or `drain_seconds` after SIGTERM. Requests in progress then get `grace_seconds` to finish.

    The application finds uvicorn's server as `app.state.server`, whose `should_exit` tells that it is stopping.
    """
    app.state.server = connections.Server(
        app, keep_alive_seconds=keep_alive_seconds, drain_seconds=drain_seconds, grace_seconds=grace_seconds
    )
    with suppress(KeyboardInterrupt):
        app.state.server.run([listener])
