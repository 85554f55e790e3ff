"""The manual's pictures of the report and of the review page."""

import shutil
import signal
import subprocess
from pathlib import Path

from common import vendimia
from heaps import Heap
from measuring import program
from playwright.sync_api import sync_playwright


def take(table: Path, pictures: Path, folder: Path, target: Path) -> dict[str, dict[str, object]]:
    """The review page shows a heap of every fourth of the `pictures`, after 40 labels."""
    vendimia(folder / "trained", "run", table, "--name", "grape")
    for file in sorted(pictures.glob("*/*"))[::4]:
        (kind := folder / "leaves" / file.parent.name.partition("___")[2].partition("_(")[0].replace("_", " ")).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(file, kind)
    heap = Heap(folder / "leaves", folder)
    heap.label(workspace := heap.start(heap.classes), heap.classes, 40)
    words = [*map(str, program(workspace)), "review", "heap", "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as driver:
        try:
            page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.set_viewport_size({"width": 1366, "height": 800})
            page.goto(server.stdout.readline().split()[3], wait_until="networkidle")
            page.wait_for_selector("#tiles:not(.stale) .tile")
            page.wait_for_timeout(1000)
            page.screenshot(path=target / "review.jpg", quality=80)
            page.set_viewport_size({"width": 1100, "height": 860})
            page.goto((folder / "trained/reports/grape/index.html").as_uri())
            page.screenshot(path=target / "report.png")
        finally:
            server.send_signal(signal.SIGINT)
    return {}
