"""`vendimia review`: the labelling page and its requests."""

import io
import socket
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, FastAPI, Header, HTTPException, Query, Response
from pydantic import AfterValidator, BaseModel, Field

from vendimia import progress
from vendimia.config.params import known_dataset, load_params
from vendimia.data.feedback import Label
from vendimia.data.names import tidy
from vendimia.data.records import NONE
from vendimia.errors import UserError
from vendimia.files import digest
from vendimia.images.decode import decode
from vendimia.labelling.sitting import Answer, Sitting
from vendimia.layout import Workspace
from vendimia.web import hosting, screens
from vendimia.web.running import Run, RunState
from vendimia.workspace import store

PORT = 8765
SIDES = {"small": 320, "large": 1600}
MAX_TILES, MAX_LABEL, MAX_BODY = 200, 200, 2**20


def _not_blank(label: str) -> str:
    if not tidy(label):
        raise ValueError("a label cannot be blank")
    return label


class Given(BaseModel):
    """One picture's label, as the page sends it."""

    hash: str
    label: Annotated[str, Field(max_length=MAX_LABEL), AfterValidator(_not_blank)]
    picked: Literal["", "drawn", "chosen", "suspected"] = ""
    batch: str = ""


class Undoing(BaseModel):
    """A step to cancel, and the batch that each of its pictures had before. `unskip` is set if the step was a skip."""

    batch: str
    shown: dict[str, str] = {}
    unskip: bool = False


def application(sitting: Sitting, run: Run) -> FastAPI:
    """The page, its pictures and its requests. The first guesses are fitted in the background, starting now."""
    identity = digest(str(sitting.workspace.root), sitting.name)
    values: dict[str, object] = {"name": sitting.name, "sitting": identity, "no_class": NONE, "max_label": MAX_LABEL}
    app = hosting.application("review.html", values, MAX_BODY)

    def check_sitting(vendimia_sitting: Annotated[str, Header()] = identity) -> None:
        """A tab may outlive its server, and its labels must not go to the data set that is served here next."""
        if vendimia_sitting != identity:
            raise UserError(f"This address now serves '{sitting.name}' of {sitting.workspace.root}, not this page's.")

    api = APIRouter(prefix="/api", dependencies=[Depends(check_sitting)])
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

    @api.get("/loading")
    def load_progress() -> progress.Event:
        return loading[0]

    @api.get("/screen")
    def screen(count: Annotated[int, Query(ge=0, le=MAX_TILES)], label: str | None = None) -> dict[str, Any]:
        guesses = fitted()
        return {"tiles": screens.tiles(guesses, label, count), **screens.summary(sitting.learner.pool, guesses)}

    @api.post("/labels")
    def save(
        answers: Annotated[list[Given], Body(max_length=MAX_TILES)],
        step: Annotated[str, Query(pattern="^[0-9a-f]{0,32}$")] = "",
    ) -> dict[str, Any]:
        saved = sitting.save([Answer(**each.model_dump()) for each in answers], step)
        return {"batch": saved.batch, "labels": saved.labels, "overtaken": _for_tiles(saved.overtaken)}

    @api.post("/undo")
    def undo(undoing: Undoing) -> dict[str, Any]:
        if undoing.unskip:
            sitting.unskip(undoing.shown)
        return {"overtaken": _for_tiles(sitting.undo(undoing.batch, undoing.shown))}

    @api.post("/skip")
    def skip(hashes: Annotated[list[str], Body(embed=True)]) -> None:
        sitting.skip(hashes)

    @api.post("/unskip")
    def unskip_all() -> None:
        sitting.unskip(None)

    @api.post("/run")
    async def start_run() -> RunState:
        run.start()  # on the event loop, so two clicks start one run
        return run.state()

    @api.get("/run")
    def run_state() -> RunState:
        return run.state()

    app.include_router(api)
    return app


def _for_tiles(labels: Mapping[str, Label]) -> dict[str, dict[str, str]]:
    return {key: {"label": each.label, "batch": each.batch} for key, each in labels.items()}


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
