"""`vendimia serve`: the champion over HTTP."""

import asyncio
import itertools
import os
import threading
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException as Refusal

import vendimia
from vendimia.errors import UserError
from vendimia.flows.alerts import BackgroundAlert
from vendimia.layout import Workspace
from vendimia.serving.batching import Batcher, Picture
from vendimia.serving.following import Follower
from vendimia.serving.watcher import Watcher
from vendimia.web import admission, hosting, protocol
from vendimia.web.admission import Admission
from vendimia.web.metrics import Metrics

TOKEN, MIN_TOKEN = "VENDIMIA_TOKEN", 16
_HOW = "Send each picture's bytes as a multipart file called 'file': curl -F file=@leaf.jpg."
HEALTH = ("/v2/health/live", "/v2/health/ready")


class Service:
    """The two ways to ask for predictions."""

    def __init__(self, name: str, follower: Follower, watcher: Watcher) -> None:
        self.name, self.follower, self.watcher = name, follower, watcher
        self._batcher, self._admission = Batcher(lambda: follower.current), Admission()
        self.metrics = Metrics(name, watcher, self._admission)

    async def predict(self, request: Request) -> Response:
        async with self._admitted(request):
            if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                raise HTTPException(400, _HOW)
            async with admission.uploading(), request.form(max_files=1000, max_fields=16) as form:
                admission.check_count(len(parts := form.getlist("file")))
                pictures = [await part.read() for part in parts if not isinstance(part, str)]
            if not pictures or len(pictures) < len(parts):
                raise HTTPException(400, _HOW)
            version, rows = await self._answer(pictures)
            return JSONResponse({"version": version, "predictions": rows})

    async def infer(self, request: Request) -> Response:
        async with self._admitted(request):
            self.check_model(request)
            async with admission.uploading():
                body = await request.body()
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
            return Response(
                content, headers={protocol.HEADER_LENGTH: str(length)}, media_type="application/octet-stream"
            )

    def check_model(self, request: Request, serving: str | None = None) -> None:
        serving = serving or self.follower.current.version.version
        wanted = request.path_params.get("version", serving).removeprefix("v")
        if request.path_params["model"] != self.name or not f"{serving[1:]}.".startswith(f"{wanted}."):
            raise HTTPException(404, f"This server has only {self.name}, version {serving}.")

    @asynccontextmanager
    async def _admitted(self, request: Request) -> AsyncIterator[None]:
        started, code = time.perf_counter(), 500
        try:
            async with self._admission.request(request):
                yield
            code = 200
            self.metrics.seconds.observe(time.perf_counter() - started)
        except Refusal as refusal:
            code = refusal.status_code
            raise
        finally:
            self.metrics.requests.labels(code).inc()

    async def _answer(self, pictures: Sequence[Picture]) -> tuple[str, list[dict[str, Any]]]:
        async with self._admission.pictures(len(pictures)):
            pictures = admission.within_limits(pictures)
            answered = await asyncio.wrap_future(self._batcher.submit(pictures))
        self.watcher.note(pictures, answered)
        for each in answered.predictions:
            self.metrics.predictions.labels(each.label, each.status).inc()
        rows = [
            {"label": each.label, "confidence": round(each.confidence, 6), "status": each.status, "reason": each.reason}
            for each in answered.predictions
        ]
        return answered.loaded.version.version, rows


def application(service: Service, token: str | None) -> FastAPI:
    page = {"name": service.name, "needs_token": bool(token)}
    app = hosting.application("serve.html", page, admission.MAX_BODY, token, HEALTH)
    app.add_route("/predict", service.predict, ["POST"])

    async def health() -> dict[str, bool]:
        return {"live": True, "ready": True}  # it does not listen for long before it has a model

    async def model_metadata(request: Request) -> dict[str, Any]:
        service.check_model(request)
        loaded = service.follower.current
        return protocol.metadata(service.name, loaded.version.version, loaded.model.classes)

    async def model_ready(request: Request) -> dict[str, Any]:
        service.check_model(request)
        return {"name": service.name, "ready": True}

    for path in HEALTH:
        app.get(path)(health)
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


def serve(
    workspace: Workspace, name: str, host: str, port: int, *, collect: bool, fetch_seconds: float, gpu: bool
) -> None:
    token = os.environ.get(TOKEN, "").strip() or None
    if len(token or "") < MIN_TOKEN and (token or not hosting.is_loopback(host)):
        why = "The token is too short" if token else "Beyond loopback the server needs a token"
        raise UserError(f"{why}: set {TOKEN} to at least {MIN_TOKEN} characters, as `openssl rand -hex 32` gives.")
    if "@" in name:
        raise UserError("The server follows the champion, so it takes no version: `vendimia promote` chooses one.")
    with hosting.listen(host, port) as listener:
        follower, address, stop = Follower(workspace, name, gpu=gpu), hosting.address_of(listener), threading.Event()
        watcher = Watcher(workspace, name, follower, address, BackgroundAlert(workspace, name), collect=collect)
        app = application(Service(name, follower, watcher), token)
        follower.start(stop, fetch_seconds)
        (watching := threading.Thread(target=watcher.run, args=(stop,))).start()
        try:
            print(f"Serving {name}@{follower.current.version.version} at {address} (Ctrl-C stops it).", flush=True)
            hosting.run(app, listener, grace_seconds=30)
        finally:
            stop.set()
            watching.join()
