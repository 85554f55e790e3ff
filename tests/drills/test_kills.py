"""Two workspaces go through the same rounds of use. In one, every command is killed at random moments first."""

import contextlib
import hashlib
import random
import re
import threading
import time
from collections import Counter

import httpx

from tests import bench
from tests.bench import TINY, command, git, sets, start
from vendimia.data import feedback
from vendimia.data.synthetic import draw_leaf, draw_set
from vendimia.layout import Workspace
from vendimia.workspace import labels
from vendimia.workspace.registry import Registry

KILLS, KILLS_EACH, TRIES = 200, 20, 4
CLASSES = ("healthy", "mildew", "rot")


class Player:
    def __init__(self, folder, limits=None):
        """`limits` has the seconds that each command took in the unbroken workspace."""
        self.folder, self.workspace, self.limits = folder, Workspace(folder / "ws"), limits
        self.seconds, self.kills, self.random = {}, Counter(), random.Random(0)
        draw_set(folder / "source", bench.LEAVES)
        bench.vendimia(self.workspace, "run", folder / "source", "--name", "leaves", "--only", "tiny", *sets(*TINY))
        git(self.workspace, "init", "--bare", "--initial-branch=main", folder / "origin")
        git(self.workspace, "remote", "add", "origin", folder / "origin")
        command("dvc", "remote", "add", "-d", "store", folder / "store", cwd=self.workspace.root)

    def persist(self, *args, meanwhile=lambda process: process.communicate()):
        """Start the command again until it gets to its end."""
        for tries_left in reversed(range(TRIES + 1)):
            process, started = start(self.workspace, *args), time.monotonic()
            limit = self.random.uniform(0.1, 1) * self.limits[args[0]] if self.limits and tries_left else 120
            (timer := threading.Timer(limit, process.kill)).start()  # its children must notice by themselves
            said = meanwhile(process)
            timer.cancel()
            if process.wait() != -9:
                assert process.returncode == 0, said
                self.seconds[args[0]] = time.monotonic() - started
                return
            self.kills[args[0]] += 1
        raise AssertionError(f"{args[0]} hangs")

    def review(self, waiting):
        """Label pictures one by one. A label that the page has confirmed is never sent again."""

        def label(server):
            address = next(filter(None, (re.search(r"at (http://\S+/) ", line) for line in server.stdout)), None)
            with contextlib.suppress(httpx.TransportError):
                while address and waiting:
                    httpx.post(f"{address[1]}api/labels", json=waiting[:1], timeout=60).raise_for_status()
                    del waiting[0]
                server.terminate()
            return server.communicate()

        self.persist("review", "leaves", "--port", 0, meanwhile=label)
        assert not waiting

    def play(self, number):
        (heap := self.folder / "heap").mkdir(exist_ok=True)
        filed, truth = self.folder / "sorted", {}
        for offset in range(12):
            seed, label = 1000 + 20 * number + offset, CLASSES[offset % 3]
            draw_leaf(label, seed).save((self.folder / "source" / label if offset < 3 else heap) / f"new-{seed}.jpg")
            truth[f"new-{seed}.jpg"] = label
        self.persist("sort", "leaves", heap, filed, "--move")
        moved, labelled = list(truth)[3:5], list(truth)[5:]
        for name in moved:
            [file] = filed.glob(f"[!.]*/{name}")
            (other := filed / next(each for each in CLASSES if each != file.parent.name)).mkdir(exist_ok=True)
            file.rename(other / name)
        self.persist("feedback", "leaves", filed)
        hashes = {name: hashlib.sha256(next(filed.glob(f"[!.]*/{name}")).read_bytes()).hexdigest() for name in labelled}
        self.review([{"hash": hashes[name], "label": truth[name]} for name in labelled])
        self.persist("run")

    def state(self):
        stored = feedback.latest(labels.batches(self.workspace, "leaves"))
        registry = Registry(self.workspace, "leaves")
        return {
            "labels": {content: each.label for content, each in stored.items()},
            "versions": [(each.version, each.identity) for each in registry.versions],
            "champions": [each.version for each in registry.history],
            "published": git(Workspace(self.folder / "origin"), "tag"),
            "sorted": {
                (each.parent.name, each.name): each.read_bytes() for each in self.folder.glob("sorted/[!.]*/[!.]*")
            },
            "heap": list((self.folder / "heap").iterdir()),
            "uncommitted": git(self.workspace, "status", "--porcelain"),
        }


def test_two_hundred_kills_lose_nothing_and_change_no_model(tmp_path):
    unbroken = Player(tmp_path / "unbroken")
    killed, number = Player(tmp_path / "killed", unbroken.seconds), 0
    while (
        killed.kills.total() < KILLS
        or min(killed.kills[each] for each in ("run", "sort", "feedback", "review")) < KILLS_EACH
    ):
        number += 1
        unbroken.play(number)
        killed.play(number)
        state = killed.state()
        assert state == unbroken.state(), number
        assert (len(state["labels"]), len(state["sorted"]), len(state["versions"])) == (
            9 * number,
            9 * number,
            number + 1,
        )
    print(f"{dict(killed.kills)} in {number} rounds")
    command("git", "clone", killed.folder / "origin", tmp_path / "fresh")
    command("dvc", "fetch", "--all-tags", cwd=tmp_path / "fresh")
    assert bench.weights(Workspace(tmp_path / "fresh")) == bench.weights(unbroken.workspace)
