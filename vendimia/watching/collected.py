"""The pictures that `serve --collect` keeps for the labelling queue, until they have a label or grow old."""

import io
import time
from collections.abc import Collection
from pathlib import Path

from PIL import Image

from vendimia import storage
from vendimia.layout import Workspace

RANDOM, UNSURE = "random", "unsure"
CAPS = {RANDOM: 100, UNSURE: 500}
MAX_BYTES, MAX_DAYS = 2**30, 30
RANDOM_SHARE = 0.05


class Collected:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self.folder = workspace.state / "collected" / name

    def files(self, kind: str) -> list[Path]:
        """Each is named by its hash."""
        return sorted((self.folder / kind).glob("[!.]*"))

    @staticmethod
    def kind_of(content: str, *, is_unsure: bool) -> str | None:
        """The draw goes by the hash's end, and takes unsure pictures too, so that it is a fair sample."""
        return RANDOM if int(content[-4:], 16) < RANDOM_SHARE * 2**16 else UNSURE if is_unsure else None

    def add(self, kind: str, content: str, data: bytes) -> None:
        if len(self.files(kind)) >= CAPS[kind]:
            return
        if len(data) + sum(file.stat().st_size for each in CAPS for file in self.files(each)) <= MAX_BYTES:
            suffix = str(Image.open(io.BytesIO(data)).format).lower()
            storage.write(str(self.folder / kind / f"{content}.{suffix}"), data)

    def sweep(self, done: Collection[str]) -> None:
        """Delete these, and the old ones."""
        for file in (file for kind in CAPS for file in self.files(kind)):
            if file.stem in done or time.time() - file.stat().st_mtime > MAX_DAYS * 86400:
                file.unlink(missing_ok=True)
