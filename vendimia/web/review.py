"""`vendimia review`: the labelling page and its requests."""

import io
import tempfile
import threading
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Body, FastAPI, HTTPException, Query, Response
from fastapi.responses import HTMLResponse
from jinja2 import Template
from pydantic import BaseModel, Field

from vendimia import progress
from vendimia.config.params import known_dataset, load_params
from vendimia.data.records import NONE
from vendimia.images.decode import decode
from vendimia.labelling.sitting import Answer, Sitting
from vendimia.layout import Workspace
from vendimia.web import local, screens
from vendimia.web.running import Run, RunState
from vendimia.workspace import store

PORT = 8765
SIDES = {"small": 320, "large": 1600}
MAX_TILES, MAX_LABEL = 200, 200
_STATIC = {
    "page.css": ("vendimia.report", "text/css"),
    "review.css": (__package__, "text/css"),
    "review.js": (__package__, "text/javascript"),
}


class Given(BaseModel):
    hash: str
    label: Annotated[str, Field(max_length=MAX_LABEL)]
    picked: Literal["", "drawn", "chosen", "suspected"] = ""
    batch: str = ""


def application(sitting: Sitting, run: Run) -> FastAPI:
    app, loading = local.application(), [progress.Event("Loading the pictures")]

    def note(event: progress.Event) -> None:
        loading[0] = event

    def fitted() -> Any:
        with progress.listening(note):
            return sitting.guesses()

    def warm() -> None:
        with suppress(Exception):  # the page's own request meets the error again, and shows it
            fitted()
            sitting.learner.pool.read(next(iter(sitting.learner.pool.entries)))

    threading.Thread(target=warm, daemon=True).start()

    @app.get("/", response_class=HTMLResponse)
    def page() -> str:
        text = (files(__package__) / "review.html").read_text(encoding="utf-8")
        return Template(text, autoescape=True).render(name=sitting.name, no_class=NONE, max_label=MAX_LABEL)

    @app.get("/static/{file}")
    def static(file: str) -> Response:
        if file not in _STATIC:
            raise HTTPException(404)
        package, kind = _STATIC[file]
        return Response((files(package) / file).read_bytes(), media_type=kind)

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
    with local.listen(port, PORT) as listener, tempfile.TemporaryDirectory(prefix="vendimia-") as scratch:
        app = application(Sitting(workspace, name), Run(workspace, name, Path(scratch)))
        print(f"Label {name} at http://127.0.0.1:{listener.getsockname()[1]}/ (Ctrl-C stops it).", flush=True)
        with suppress(KeyboardInterrupt):
            local.run(app, listener)
