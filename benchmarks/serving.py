"""Trials of `vendimia serve`, on loopback. The clients share the machine's cores with the server.

Usage: python benchmarks/serving.py TRIAL WORKSPACE NAME FOLDER [FIELD_FOLDER], with pictures below each folder.

speed     throughput against `predict` and a plain server, and one client's latency
switches  20 promotions and rollbacks under load; the data set needs two versions
soak      100,000 requests, bad ones among them, and an overload
drift     200 streams of FOLDER's test pictures, and streams with FIELD_FOLDER's
"""

import csv
import http.client
import io
import itertools
import json
import random
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
from common import vendimia

from vendimia import load
from vendimia.evaluation import drift
from vendimia.images.decode import decode
from vendimia.layout import Workspace
from vendimia.models.classifier import UNFAMILIAR
from vendimia.processes import free_port
from vendimia.watching.answers import usual_for
from vendimia.workspace.registry import Registry

CLIENTS = 8


class Client:
    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port)
        self._connection.connect()
        self._connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def ask(self, *pictures: bytes, ending: bytes = b"--edge--\r\n") -> tuple[int, Any]:
        head = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        body = b"".join(head + picture + b"\r\n" for picture in pictures) + ending
        self._connection.request("POST", "/predict", body, {"Content-Type": "multipart/form-data; boundary=edge"})
        response = self._connection.getresponse()
        return response.status, json.loads(response.read())


@contextmanager
def started(*words: object) -> Iterator[tuple[int, psutil.Process]]:
    """The port is the last argument."""
    with subprocess.Popen([sys.executable, "-P", *map(str, words), str(port := free_port())]) as server:
        try:
            for _ in range(600):
                with suppress(ConnectionError):
                    Client(port)
                    break
                time.sleep(0.1)
            yield port, psutil.Process(server.pid)
        finally:
            server.terminate()


def serving(root: Path, name: str, *options: str) -> Any:
    return started("-m", "vendimia", "-C", root, "serve", name, *options, "--port")


def throughput(port: int, pictures: Sequence[bytes]) -> float:
    def work(number: int) -> None:
        client = Client(port)
        for picture in pictures[number::CLIENTS]:
            assert client.ask(picture)[0] == 200

    Client(port).ask(pictures[0])
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(work, range(CLIENTS)))
    return len(pictures) / (time.perf_counter() - start)


def median_ms(function: Any, pictures: Sequence[bytes]) -> float:
    times = []
    for picture in pictures:
        start = time.perf_counter()
        function(picture)
        times.append(1000 * (time.perf_counter() - start))
    return median(times)


def speed(root: Path, name: str, files: list[Path]) -> None:
    model, pictures = load(name, root), [file.read_bytes() for file in files[:1200]]
    model.predict(pictures[:16])
    start = time.perf_counter()
    model.predict(pictures)
    rate, spec = len(pictures) / (time.perf_counter() - start), model.first.engine.spec
    start = time.perf_counter()
    vendimia(root, "predict", name, *files)
    whole = len(files) / (time.perf_counter() - start)
    seen = [model.look(picture) for picture in pictures[:200]]
    screened = np.broadcast_to(model.model.score(seen, model.features).screened, len(seen))
    kept = set(itertools.compress(pictures, screened))

    def forward(picture: bytes) -> None:
        """Through the networks that `predict` runs for this picture."""
        pixels = spec.pixels(decode(picture, spec.bound, spec.rendering))
        for each in [model.first] if picture in kept else model.model.networks:
            each.engine.run(pixels)

    bare = median_ms(forward, pictures[:200])
    with serving(root, name) as (port, _):
        served, latency = throughput(port, pictures), median_ms(Client(port).ask, pictures[:200])
    with started(Path(__file__).parent / "peers/plain_server.py", spec.architecture) as (port, _):
        plain = throughput(port, pictures[: 160 if "vit" in spec.architecture else 1200])
    print(f"{spec.architecture}: {served:.0f} pictures a second.")
    print(f"{served / whole:.0%} of `predict`'s {whole:.0f}; {served / rate:.0%} of a loaded model's {rate:.0f}.")
    print(f"It is {served / plain:.1f} times the plain server's {plain:.0f}.")
    print(f"One client: {latency:.1f} ms, where decoding and the forward pass take {bare:.1f} ms.")


def switches(root: Path, name: str, files: list[Path]) -> None:
    pictures, stop, registry = (
        [file.read_bytes() for file in files[:40]],
        threading.Event(),
        Registry(Workspace.at(root), name),
    )
    other = next(each.version for each in registry.versions if each != registry.champion)
    expected = {each: load(f"{name}@{each}", root).predict(pictures) for each in (registry.find().version, other)}

    def work(port: int) -> Counter[str]:
        client, counts = Client(port), Counter[str]()
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(range(len(pictures)))):
            code, answer = client.ask(pictures[number])
            wanted = expected[answer["version"]][number] if code == 200 else None
            is_right = wanted and abs(answer["predictions"][0]["confidence"] - wanted.confidence) < 1e-6
            counts[
                f"{answer['version']}, {'as' if is_right else 'NOT as'} that version" if wanted else f"HTTP {code}"
            ] += 1
        return counts

    with serving(root, name) as (port, server), ThreadPoolExecutor(CLIENTS) as pool:
        loads, memory = [pool.submit(work, port) for _ in range(CLIENTS)], []
        for number in range(20):
            champion = vendimia(root, *(("rollback", name) if number % 2 else ("promote", name, other))).split()[0]
            while f"{name}@{Client(port).ask(b'')[1]['version']}" != champion:
                time.sleep(0.2)
            memory.append(server.memory_info().rss // 10**6)
        stop.set()
        print(dict(sum((each.result() for each in loads), Counter())), "MB after each switch:", *memory)


def soak(root: Path, name: str, files: list[Path]) -> None:
    pictures = [file.read_bytes() for file in files]

    def work(port: int, seed: int) -> Counter[int]:
        client, rng, codes = Client(port), random.Random(seed), Counter[int]()
        for number in range(10_000 // CLIENTS):
            picture, kind = rng.choice(pictures) + rng.randbytes(4), number % 20
            bad = {0: [picture[:900]], 1: [rng.randbytes(3000)], 2: [], 3: [b"x"] * 65, 4: [b"", picture]}
            codes[client.ask(*bad.get(kind, [picture]), ending=b"--ed" if kind == 5 else b"--edge--\r\n")[0]] += 1
        return codes

    def flood(port: int) -> tuple[int, float]:
        client, start = Client(port), time.perf_counter()
        return client.ask(*pictures[:8])[0], time.perf_counter() - start

    with serving(root, name, "--collect") as (port, server), ThreadPoolExecutor(300) as pool:
        codes, memory = Counter[int](), []
        for part in range(10):
            codes += sum(pool.map(work, [port] * CLIENTS, range(part * CLIENTS, (part + 1) * CLIENTS)), Counter())
            memory.append(server.memory_info().rss // 10**6)
        print(dict(codes), "MB after each 10,000:", *memory)
        answers = list(pool.map(flood, [port] * 3000))
        refused = sorted(seconds for code, seconds in answers if code == 429)
        print(f"300 clients: {dict(Counter(code for code, _ in answers))}; a refusal takes {median(refused):.2f} s.")
        print(f"Afterwards: HTTP {Client(port).ask(pictures[0])[0]}, {server.memory_info().rss // 10**6} MB.")


def drifts(root: Path, name: str, files: list[Path], field_files: list[Path]) -> None:
    """Checked after every answer. Pictures are drawn with replacement, so a stream of 1,000 is as if all were new."""
    model, usual = load(name, root), usual_for(Registry(Workspace.at(root), name).find())
    manifest = csv.DictReader(io.StringIO(vendimia(root, "manifest", name)))
    tested = {Path(row["file"]).name for row in manifest if (row["split"], row["status"]) == ("test", "ok")}
    lab, field = (
        [drift.Answer(each.label, each.confidence, each.reason in UNFAMILIAR) for each in model.predict(some)]
        for some in ([file for file in files if file.name in tested], field_files)
    )
    print(f"Unfamiliar: lab {drift.Profile.of(lab).unfamiliar:.1%}, field {drift.Profile.of(field).unfamiliar:.1%}.")
    for share, length in ((0, 1000), (0.2, 300), (1, 50)):
        alarms = []
        for rng in map(random.Random, range(200)):
            stream = [rng.choice(field if rng.random() < share else lab) for _ in range(length)]
            before = rng.choices(lab, k=1000 * bool(share))
            looks = (n for n in range(1, length + 1) if drift.evidence(stream[:n][::-1] + before, usual))
            alarms += itertools.islice(looks, 1)
        when = f", after {median(alarms):.0f} pictures at the median and {max(alarms)} at most" if alarms else ""
        print(f"With {share:.0%} field photos, {len(alarms)} of 200 streams of {length} raise drift{when}.")


if __name__ == "__main__":
    folders = [sorted(path for path in Path(folder).rglob("*") if path.is_file()) for folder in sys.argv[4:]]
    random.Random(0).shuffle(folders[0])
    trials = {"speed": speed, "switches": switches, "soak": soak, "drift": drifts}
    trials[sys.argv[1]](Path(sys.argv[2]).resolve(), sys.argv[3], *folders)
