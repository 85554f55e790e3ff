"""Time the review page on 50,000 pictures.

Usage: python benchmarks/review_page.py SCRATCH FOLDER, where FOLDER holds JPEGs in class folders. They are repeated
with other bytes after their end, and each repeat gets its original's cached features, to save half an hour.
"""

import hashlib
import itertools
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import httpx
from common import vendimia
from heaps import Heap
from playwright.sync_api import Page, sync_playwright

from vendimia import load
from vendimia.features.extraction import cache_of
from vendimia.layout import Workspace

PICTURES = 50_000
SHOWN = "[...document.querySelectorAll('#tiles:not(.stale) img')].filter(image => image.naturalWidth).length"


def grow(heap: Heap, folder: Path) -> None:
    workspace, originals = heap.start(heap.classes), {}
    folder.mkdir()
    for number, name in zip(range(PICTURES), itertools.cycle(heap.truth)):
        (folder / f"{number}.jpg").write_bytes(data := (heap.folder / name).read_bytes() + str(number).encode())
        originals[hashlib.sha256(data).hexdigest()] = name
    for network in load("heap", workspace).model.networks:
        cache = cache_of(network.engine.key, Workspace.at(workspace).cache)
        features = dict(zip(heap.truth, cache.read(heap.truth), strict=True))
        cache.add((content, features[name]) for content, name in originals.items())
    vendimia(workspace, "run", folder, "--name", "heap", "--set", "split.near_copies=false")


def until_shown(page: Page, started: float) -> float:
    page.wait_for_function(f"() => {SHOWN} > 0 && {SHOWN} === document.querySelectorAll('.tile').length", polling=10)
    return time.perf_counter() - started


def measure(workspace: Path, page: Page, title: str) -> None:
    started = time.perf_counter()
    command = [sys.executable, "-P", "-m", "vendimia", "-C", str(workspace), "review", "heap", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = next(word for word in server.stdout.readline().split() if word.startswith("http"))
            printed = time.perf_counter() - started
            page.goto(url)
            print(f"{title}: the address in {printed:.2f} s, every picture in {until_shown(page, started):.2f} s.")
            started = time.perf_counter()
            page.reload()
            print(f"  A reload: {until_shown(page, started):.2f} s.")
            screens = []
            for _ in range(10):
                page.wait_for_timeout(600)  # a second Enter within half a second is ignored
                started = time.perf_counter()
                with page.expect_response("**/api/screen*"):
                    page.keyboard.press("Enter")
                screens.append(until_shown(page, started))
            print(f"  From Enter to the next screenful: {median(screens):.2f} s, at most {max(screens):.2f} s.")
            with httpx.Client(base_url=f"{url}api/", timeout=60, trust_env=False) as client:
                save_many(client)
        finally:
            server.terminate()


def save_many(client: httpx.Client) -> None:
    def save(tiles: list[dict[str, str]]) -> float:
        started = time.perf_counter()
        client.post("labels", json=[{"hash": t["hash"], "label": t["guess"]} for t in tiles]).raise_for_status()
        return 1000 * (time.perf_counter() - started)

    single = [save([tile]) for tile in client.get("screen?count=200").json()["tiles"]]
    print(f"  One label: {median(single):.0f} ms, at most {max(single):.0f} ms.")
    for _ in range(10):
        largest = max(client.get("screen?count=0").json()["classes"], key=lambda each: each["guessed"])
        save(client.get("screen", params={"count": 200, "label": largest["name"]}).json()["tiles"])


def main(scratch: Path, folder: Path) -> None:
    if not (scratch / "large").exists():
        grow(Heap(folder, scratch), scratch / "large")
    shutil.rmtree(scratch / "ws/feedback", ignore_errors=True)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        for title in ("Without labels", "With about 2,400 labels"):
            measure(scratch / "ws", browser.new_page(viewport={"width": 1366, "height": 800}), title)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
