"""`vendimia review`: the labelling page and its requests."""

import io
import socket
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Body, FastAPI, HTTPException, Query, Response
from pydantic import BaseModel, Field

from vendimia import progress
from vendimia.config.params import known_dataset, load_params
from vendimia.data.records import NONE
from vendimia.errors import UserError
from vendimia.images.decode import decode
from vendimia.labelling.sitting import Answer, Sitting
from vendimia.layout import Workspace
from vendimia.web import hosting, screens
from vendimia.web.running import Run, RunState
from vendimia.workspace import store

PORT = 8765
SIDES = {"small": 320, "large": 1600}
MAX_TILES, MAX_LABEL, MAX_BODY = 200, 200, 2**20


class Given(BaseModel):
    hash: str
    label: Annotated[str, Field(max_length=MAX_LABEL)]
    picked: Literal["", "drawn", "chosen", "suspected"] = ""
    batch: str = ""


def application(sitting: Sitting, run: Run) -> FastAPI:
    app = hosting.application("review.html", {"name": sitting.name, "no_class": NONE, "max_label": MAX_LABEL}, MAX_BODY)
    loading = [progress.Event("Loading the pictures")]

    def note(event: progress.Event) -> None:
        loading[0] = event

    def fitted() -> Any:
        with progress.listening(note):
            return sitting.guesses()

    def warm() -> None:
        with suppress(Exception):  # the page's own request meets the error again, and shows it
            fitted()

    threading.Thread(target=warm, daemon=True).start()

    @app.get("/pictures/{size}/{content}")
    def picture(size: str, content: str) -> Response:
        learner = sitting.learner
        if size not in SIDES or content not in learner.pool.entries:
            raise HTTPException(404)
        side, buffer = SIDES[size], io.BytesIO()
        image = decode(learner.pool.read(content), side * side, learner.bundle.card.backbone.rendering)
        image.save(buffer, "JPEG", quality=85)
        return Response(buffer.getvalue(), headers={"Cache-Control": "private, max-age=3600"}, media_type="image/jpeg")

    @app.get("/api/loading")
    def load_progress() -> progress.Event:
        return loading[0]

    @app.get("/api/screen")
    def screen(count: Annotated[int, Query(ge=0, le=MAX_TILES)], label: str | None = None) -> dict[str, Any]:
        guesses = fitted()
        return {"tiles": screens.tiles(guesses, label, count), **screens.summary(guesses)}

    @app.post("/api/labels")
    def save(answers: Annotated[list[Given], Body(max_length=MAX_TILES)]) -> dict[str, Any]:
        saved = sitting.save([Answer(**each.model_dump()) for each in answers])
        overtaken = {key: {"label": each.label, "batch": each.batch} for key, each in saved.overtaken.items()}
        return {"batch": saved.batch, "labels": saved.labels, "overtaken": overtaken}

    @app.post("/api/undo")
    def undo(batch: Annotated[str, Body(embed=True)]) -> None:
        sitting.undo(batch)

    @app.post("/api/skip")
    def skip(hashes: Annotated[list[str], Body(embed=True)]) -> None:
        sitting.skip(hashes)

    @app.post("/api/unskip")
    def unskip(hashes: Annotated[list[str] | None, Body(embed=True)] = None) -> None:
        sitting.unskip(hashes)

    @app.post("/api/run")
    async def start_run() -> RunState:
        run.start()  # on the event loop, so two clicks start one run
        return run.state()

    @app.get("/api/run")
    def run_state() -> RunState:
        return run.state()

    return app


def serve(workspace: Workspace, name: str, port: int | None) -> None:
    known_dataset(load_params(workspace.params).datasets, name)
    store.open_registry(workspace, name).find("latest")
    with _listen(port) as listener, tempfile.TemporaryDirectory(prefix="vendimia-") as scratch:
        app = application(Sitting(workspace, name), Run(workspace, name, Path(scratch)))
        print(f"Label {name} at {hosting.address_of(listener)} (Ctrl-C stops it).", flush=True)
        hosting.run(app, listener, grace_seconds=2)


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(UserError):
            return hosting.listen(hosting.LOOPBACK, PORT)
    return hosting.listen(hosting.LOOPBACK, port or 0)
