"""`vendimia serve`: the champion over HTTP."""

import asyncio
import itertools
import os
import threading
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser

import vendimia
from vendimia.errors import UserError
from vendimia.flows.alerts import BackgroundAlert
from vendimia.images.decode import UNKNOWN_FORMAT, is_too_many_pixels
from vendimia.layout import Workspace
from vendimia.serving.batching import Batcher, Picture
from vendimia.serving.following import Follower
from vendimia.serving.watcher import Watcher
from vendimia.web import admission, guard, hosting, protocol
from vendimia.web.admission import Admission
from vendimia.web.metrics import Metrics

TOKEN, MIN_TOKEN = "VENDIMIA_TOKEN", 16
_HOW = "Send a picture's bytes as the body, or each one's as a multipart file called 'file': curl -F file=@leaf.jpg."
LIVE, READY = "/v2/health/live", "/v2/health/ready"
DRAIN_SECONDS = 5  # beyond loopback, where a load balancer may still send requests for a while after SIGTERM
GRACE_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class Network:
    """How clients reach the server: see the options of `vendimia serve`."""

    host: str
    port: int
    origins: Sequence[str]
    prefix: str
    keep_alive_seconds: int
    drain_seconds: int | None


class Service:
    """The two ways to ask for predictions."""

    def __init__(self, name: str, follower: Follower, watcher: Watcher) -> None:
        self.name, self.follower, self.watcher = name, follower, watcher
        self._batcher, self._admission = Batcher(lambda: follower.current), Admission()
        self.metrics = Metrics(name, watcher, self._admission)

    async def predict(self, request: Request) -> Response:
        async with self._admission.body(request) as body:
            kind = request.headers.get("content-type", "").lower()
            is_form = kind.startswith("multipart/form-data")
            files = await _files_in_form(request.headers, body) if is_form else [body]
            if not body or not files:
                raise HTTPException(400, _HOW)
            version, rows = await self._answer(
                [protocol.from_text(each.decode("latin-1")) if each.startswith(b"data:") else each for each in files]
            )
        # curl calls any body a form, so only what is neither a picture nor said to be one is a mistaken request.
        if not is_form and not kind.startswith("image/") and rows[0]["reason"] == UNKNOWN_FORMAT:
            raise HTTPException(400, _HOW)
        return JSONResponse({"version": version, "predictions": rows})

    async def infer(self, request: Request) -> Response:
        self.check_model(request)
        async with self._admission.body(request) as body:
            try:
                inference, count, found = protocol.read_request(body, request.headers.get(protocol.HEADER_LENGTH))
                admission.check_count(count)
                if len(pictures := list(itertools.islice(found, max(0, count) + 1))) != count or not count:
                    raise protocol.BadRequest(f"The input's shape says {count} pictures, which its data does not hold.")
            except protocol.BadRequest as error:
                raise HTTPException(400, str(error)) from None
            version, rows = await self._answer(pictures)
        self.check_model(request, version)
        content, length = protocol.write_response(inference, self.name, version, rows)
        if length is None:
            return Response(content, media_type="application/json")
        return Response(content, headers={protocol.HEADER_LENGTH: str(length)}, media_type="application/octet-stream")

    def check_model(self, request: Request, serving: str | None = None) -> None:
        serving = serving or self.follower.current.version.version
        wanted = request.path_params.get("version", serving).removeprefix("v")
        if request.path_params["model"] != self.name or not f"{serving[1:]}.".startswith(f"{wanted}."):
            raise HTTPException(404, f"This server has only {self.name}, version {serving}.")

    async def _answer(self, pictures: Sequence[Picture]) -> tuple[str, list[dict[str, Any]]]:
        """A picture with too many pixels is unreadable among others, and alone it is a request that is too large."""
        with self._admission.pictures(len(pictures)):
            answered = await asyncio.wrap_future(self._batcher.submit(pictures))
        if all(is_too_many_pixels(each.reason) for each in answered.predictions):
            raise HTTPException(413, f"The picture is too large: {answered.predictions[0].reason}.")
        self.watcher.note(pictures, answered)
        for each in answered.predictions:
            self.metrics.predictions.labels(each.label, each.status).inc()
        rows = [
            {"label": each.label, "confidence": round(each.confidence, 6), "status": each.status, "reason": each.reason}
            for each in answered.predictions
        ]
        return answered.loaded.version.version, rows


async def _files_in_form(headers: Headers, body: bytes) -> list[bytes]:
    """The content of a multipart form's parts called `file`, each of which is a file or a data URL."""

    async def pieces() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(body), 2**16):
            if start:  # a large form must not hold up other requests
                await asyncio.sleep(0)
            yield body[start : start + 2**16]

    parser = MultiPartParser(headers, pieces(), max_fields=2 * admission.MAX_PICTURES, max_part_size=len(body))
    parser.spool_max_size = len(body)  # so that no picture is written to disk
    try:
        parts = (await parser.parse()).getlist("file")
    except MultiPartException as error:
        raise HTTPException(400, f"{error.message} {_HOW}") from None
    admission.check_count(len(parts))
    if any(isinstance(part, str) and not part.startswith("data:") for part in parts):
        raise HTTPException(400, _HOW)
    return [part.encode() if isinstance(part, str) else part.file.read() for part in parts]


def application(service: Service, token: str | None, origins: Sequence[str], prefix: str) -> FastAPI:
    page = {"name": service.name, "needs_token": bool(token)}
    app = hosting.application(
        "serve.html", page, admission.MAX_BODY, token, (LIVE, READY), origins=origins, prefix=prefix
    )
    app.add_middleware(service.metrics.counting)
    app.add_route("/predict", service.predict, ["POST"])

    def check_ready() -> None:
        """It answers nothing before it has a model, so it is ready until it is told to stop."""
        if app.state.server.should_exit:
            raise HTTPException(503, "The server is stopping.")

    @app.get(LIVE)
    async def live() -> dict[str, bool]:
        return {"live": True, "ready": not app.state.server.should_exit}

    @app.get(READY)
    async def ready() -> dict[str, bool]:
        check_ready()
        return await live()

    async def model_metadata(request: Request) -> dict[str, Any]:
        service.check_model(request)
        loaded = service.follower.current
        return protocol.metadata(service.name, loaded.version.version, loaded.model.classes)

    async def model_ready(request: Request) -> dict[str, Any]:
        service.check_model(request)
        check_ready()
        return {"name": service.name, "ready": True}

    for path in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        app.add_route(f"{path}/infer", service.infer, ["POST"])
        app.get(path)(model_metadata)
        app.get(f"{path}/ready")(model_ready)

    @app.get("/v2")
    async def server_metadata() -> dict[str, Any]:
        return {"name": "vendimia", "version": vendimia.__version__, "extensions": ["binary_tensor_data"]}

    @app.get("/status")
    async def status() -> dict[str, Any]:
        state = service.watcher.state
        return {
            "name": service.name,
            "version": state.version,
            "problem": state.problem,
            "drift": service.watcher.drift,
        }

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def serve(workspace: Workspace, name: str, network: Network, *, collect: bool, fetch_seconds: float, gpu: bool) -> None:
    token, is_local = os.environ.get(TOKEN, "").strip() or None, guard.is_loopback(network.host)
    if len(token or "") < MIN_TOKEN and (token or not is_local):
        why = "The token is too short" if token else "Beyond loopback the server needs a token"
        raise UserError(f"{why}: set {TOKEN} to at least {MIN_TOKEN} characters, as `openssl rand -hex 32` gives.")
    if "@" in name:
        raise UserError("The server follows the champion, so it takes no version: `vendimia promote` chooses one.")
    origins, prefix = list(map(guard.origin_of, network.origins)), f"/{network.prefix.strip('/')}".rstrip("/")
    usual_drain = 0 if is_local else DRAIN_SECONDS
    drain = usual_drain if network.drain_seconds is None else network.drain_seconds
    with hosting.listen(network.host, network.port) as listener:
        follower, address, stop = Follower(workspace, name, gpu=gpu), hosting.address_of(listener), threading.Event()
        watcher = Watcher(workspace, name, follower, address, BackgroundAlert(workspace, name), collect=collect)
        app = application(Service(name, follower, watcher), token, origins, prefix)
        follower.start(stop, fetch_seconds)
        (watching := threading.Thread(target=watcher.run, args=(stop,))).start()
        try:
            print(f"Serving {name}@{follower.current.version.version} at {address} (Ctrl-C stops it).", flush=True)
            hosting.run(
                app, listener, GRACE_SECONDS, drain_seconds=drain, keep_alive_seconds=network.keep_alive_seconds
            )
        finally:
            stop.set()
            watching.join()
