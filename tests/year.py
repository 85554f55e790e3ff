"""Nights of growth and mishaps through the real commands, judged on fresh pictures that no run sees.

python -m tests.year TABLE JUNK SCRATCH [NIGHTS [SEED [ONE_IN]]]

TABLE is a CSV of `file,label,group`, and JUNK a folder of pictures of something else. A mishap starts on
one night in ONE_IN.
"""

import csv
import itertools
import json
import random
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import vendimia
from tests import bench, heaps, servers
from vendimia.data.synthetic import DEMO, draw_set
from vendimia.layout import Workspace

NAME = "crop"
OF_DATA = ("swapped", "merged", "split", "renamed", "thinned", "missing", "wrong labels", "junk", "unreadable")
MISHAPS = (*OF_DATA, "dead remote", "kill", "rollback")
MAX_FALL, SIGMAS = 0.02, 2  # the live model may be this far below the best so far, plus so many standard errors


@dataclass(frozen=True)
class Picture:
    file: Path
    label: str
    group: str


@dataclass
class Night:
    number: int
    mishap: str  # empty on a good night
    event: str  # the correction, the new class, or the end of a mishap
    failed: bool = False  # the run
    is_live: bool = False  # the model that it selected
    alarm: bool = False  # `status` failed
    told: bool = False  # by `status`, or by a notification
    verdict: str = ""
    falls: tuple = ()  # of the live model below the best so far, in accuracy and in right-and-ok
    excess: float = 0.0  # the larger one's part that the fresh pictures' noise does not explain

    @property
    def was_held(self):
        return not self.failed and not self.is_live


class Year:
    def __init__(self, pictures, junk, folder, options, seed=0, inbox=None):
        """`options` are those of the first run. `inbox` is the list that notifications arrive in, if any do."""
        self.rng, self.folder, self.options, self.inbox = random.Random(seed), folder, options, inbox
        self.workspace, self.source, self.junk = Workspace.at(folder / "ws"), folder / "source", sorted(junk)
        groups = defaultdict(list)
        for picture in pictures:
            groups[picture.group].append(picture)
        order = self.rng.sample(list(groups.values()), len(groups))
        self.fresh = list(itertools.chain(*order[: len(order) // 4]))
        self.pool = list(itertools.chain(*order[len(order) // 4 :]))
        self.late = self.rng.choice(sorted({picture.label for picture in pictures}))
        self.on_disk, self.looked, self.answers, self.best = {}, {}, {}, [None, None]

    def play(self, nights, one_in=8):
        """The source starts with a quarter of the pool. Its last class arrives after a third of the nights."""
        first, plan = len(self.pool) // 4, self._plan(nights, one_in)
        good = [number for number in range(1, nights + 1) if number not in plan]
        correction, arrival = (next(n for n in good if n >= nights * part) for part in (1 / 6, 1 / 3))
        sizes = np.linspace(first, len(self.pool), nights + 1).astype(int)
        wrong = self._wrong_labels(self._arrived(first, False), len(self._arrived(sizes[correction], False)) // 50)
        self._begin(self._files(self._arrived(first, False), wrong))
        for number in range(1, nights + 1):
            mishap, seed = plan.get(number, ("", 0))
            events = {correction: "correction", arrival: "new class"}
            night = Night(number, mishap, events.get(number, "mended" if number - 1 in plan and not mishap else ""))
            files = self._files(self._arrived(sizes[number], number >= arrival), wrong if number < correction else {})
            self._lay_out(self._spoilt(files, mishap, random.Random(seed)) if mishap in OF_DATA else files)
            self._run(night)
            self._judge(night)
            yield night

    def _plan(self, nights, one_in):
        """The mishap of each night that has one, with its seed. Every kind comes up before any does again."""
        plan, kinds, number = {}, [], 2
        while number < nights:
            if self.rng.random() < 1 / one_in:
                kinds = kinds or self.rng.sample(MISHAPS, len(MISHAPS))
                kind, seed = kinds.pop(), self.rng.random()
                length = 1 if kind == "rollback" else self.rng.choice((1, 1, 1, 2, 4))
                plan |= dict.fromkeys(range(number, min(nights, number + length)), (kind, seed))
                number += length
            number += 1
        return plan

    def _arrived(self, count, has_late_class):
        return [each for each in self.pool[:count] if has_late_class or each.label != self.late]

    def _wrong_labels(self, pictures, count):
        classes = {each.label for each in pictures}
        return {each: self.rng.choice(sorted(classes - {each.label})) for each in self.rng.sample(pictures, count)}

    def _files(self, pictures, wrong):
        """The file that each (class folder, name) should hold."""
        return {(wrong.get(each, each.label), f"{each.group}_{each.file.name}"): each.file for each in pictures}

    def _spoilt(self, files, mishap, rng):
        """The same generator spoils the same files on each night that the mishap lasts."""
        classes = sorted({label for label, _ in files})
        (one, other), share, salt = rng.sample(classes, 2), rng.random(), rng.random()
        if mishap in ("junk", "unreadable"):
            into = [one] if rng.random() < 0.5 else classes
            flood = rng.sample(self.junk, len(self.junk))[: int((0.1 + 0.6 * share) * len(files))]
            contents = flood if mishap == "junk" else [f"not a picture {n}".encode() for n in range(len(flood))]
            return files | {(rng.choice(into), f"flood-{salt}-{n}.jpg"): c for n, c in enumerate(contents)}

        def folder(label, name):
            draw = random.Random(f"{salt}{name}")
            if mishap == "wrong labels":
                return draw.choice(sorted(set(classes) - {label})) if draw.random() < 0.05 + 0.45 * share**2 else label
            if label != one:
                return one if (mishap, label) == ("swapped", other) else label
            return {
                "swapped": other,
                "merged": other,
                "renamed": f"{one} new",
                "split": f"{one} 2" if draw.random() < 0.5 else one,
                "thinned": None if draw.random() < 0.2 + 0.7 * share else one,
                "missing": None,
            }[mishap]

        return {(moved, name): file for (label, name), file in files.items() if (moved := folder(label, name))}

    def _lay_out(self, files):
        for key in self.on_disk.keys() - files.keys():
            self.source.joinpath(*key).unlink()
        for key in files.keys() - self.on_disk.keys():
            (path := self.source.joinpath(*key)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files[key] if isinstance(files[key], bytes) else files[key].read_bytes())
        for folder in self.source.iterdir():
            if not any(folder.iterdir()):
                folder.rmdir()
        self.on_disk = files

    def _begin(self, files):
        self._lay_out(files)
        bench.vendimia(self.workspace, "run", self.source, "--name", NAME, *self.options)
        bench.command("git", "init", "--bare", "--initial-branch=main", self.folder / "remotes/git")
        bench.command("dvc", "remote", "add", "-d", "store", self.folder / "remotes/dvc", cwd=self.workspace.root)
        bench.git(self.workspace, "remote", "add", "origin", self.folder / "remotes/git")
        self._judge(Night(0, "", ""))
        self.seconds = 5.0

    def _command(self, *words):
        words = ["vendimia", "-C", self.workspace.root, *words]
        return subprocess.run(words, env=bench.environment(), capture_output=True, text=True)

    def _run(self, night):
        remotes, heard, started = self.folder / "remotes", len(self.inbox or ()), time.monotonic()
        if night.mishap == "kill":
            run = bench.start(self.workspace, "run")
            time.sleep(self.rng.uniform(0.2, 0.9) * self.seconds)
            servers.kill(run)
            run.communicate()
            night.failed = True
        else:
            if night.mishap == "dead remote":
                remotes.rename(self.folder / "away")
                remotes.touch()
            done = self._command("run", "--json")
            self.seconds = self.seconds if night.mishap else time.monotonic() - started
            if night.mishap == "dead remote":
                remotes.unlink()
                (self.folder / "away").rename(remotes)
            assert "Traceback" not in done.stderr, done.stderr
            night.failed, night.verdict = bool(done.returncode), done.stderr.strip().rpartition("\n")[2]
            if not night.failed:
                result = json.loads(done.stdout)[NAME]
                night.is_live, night.verdict = result["version"] == result["champion"], result["verdict"]
        if night.mishap == "rollback" and (chosen := self._command("rollback", NAME).stdout):
            champion = json.loads(self._command("run", "--json").stdout)[NAME]["champion"]
            assert f"@{champion} " in chosen, "a run undid the rollback"
        night.alarm = bool(self._command("status").returncode)
        night.told = night.alarm or any("champion:" not in text[:30] for text in (self.inbox or [])[heard:])

    def _judge(self, night):
        """The error is that of the paired difference from the best model, with each group as one draw."""
        model = vendimia.load(NAME, self.workspace.root)
        if model.version not in self.answers:
            if (trunk := model.bundle.card.sha256["backbone.safetensors"]) not in self.looked:
                self.looked[trunk] = [model.look(each.file) for each in self.fresh]
            given = list(zip(model.answer(self.looked[trunk]), self.fresh, strict=True))
            right = np.array([answer.label == picture.label for answer, picture in given])
            self.answers[model.version] = right, right & [answer.status == "ok" for answer, _ in given]
        groups, excesses = np.unique([each.group for each in self.fresh], return_inverse=True)[1], []
        for measure, live in enumerate(self.answers[model.version]):
            if self.best[measure] is None or live.sum() > self.best[measure].sum():
                self.best[measure] = live
            gaps = (self.best[measure].astype(float) - live) / len(live)
            night.falls += (float(gaps.sum()),)
            excesses.append(gaps.sum() - SIGMAS * np.linalg.norm(np.bincount(groups, gaps - gaps.mean())))
        night.excess = float(max(excesses))


def drawn(folder, count):
    """So many drawn leaves of each of four classes, and files of junk."""
    draw_set(folder / "drawn", dict.fromkeys(DEMO, count))
    files = sorted(folder.glob("drawn/*/*"))
    pictures = [Picture(file, file.parent.name, f"g{number}") for number, file in enumerate(files)]
    return pictures, list(heaps.draw(folder / "junk", count).iterdir())


def summary(nights):
    good, bad = [each for each in nights if not each.mishap], [each for each in nights if each.mishap]
    mended = [each for each in good if each.event == "mended"]
    return {
        "good nights": len(good),
        "promoted": sum(each.is_live for each in good),
        "good nights that failed status": sum(each.alarm for each in good),
        "correction and new class promoted": [e.is_live for e in good if e.event in ("correction", "new class")],
        "nights with a mishap": len(bad),
        "held back": sum(each.was_held for each in bad),
        "held back and not told": [each.number for each in bad if each.was_held and not each.told],
        "failed runs": sum(each.failed for each in bad),
        "spoilt data that went live": [(e.number, e.mishap) for e in bad if e.mishap in OF_DATA and e.is_live],
        "mended": len(mended),
        "not recovered": [each.number for each in mended if each.failed or each.alarm],
        "largest fall in accuracy": round(max(each.falls[0] for each in nights), 4),
        "largest fall in right-and-ok": round(max(each.falls[1] for each in nights), 4),
        "largest fall beyond noise": round(max(each.excess for each in nights), 4),
    }


def check(nights):
    """The targets of a year."""
    found = summary(nights)
    assert found["largest fall beyond noise"] < MAX_FALL, found
    assert (found["held back and not told"], found["not recovered"]) == ([], []), found
    assert found["promoted"] >= 0.9 * found["good nights"], found
    assert found["good nights that failed status"] <= 0.02 * found["good nights"], found


def main(table, junk, scratch, nights=365, seed=0, one_in=8):
    with Path(table).open(newline="") as stream:
        pictures = [Picture(Path(table).parent / r["file"], r["label"], r["group"]) for r in csv.DictReader(stream)]
    shutil.rmtree(folder := Path(scratch).resolve() / "year", ignore_errors=True)
    files = [path for path in Path(junk).rglob("*") if path.is_file()]
    played = []
    for night in Year(pictures, files, folder, ["--preset", "quick"], int(seed)).play(int(nights), int(one_in)):
        played.append(night)
        print(json.dumps(vars(night), ensure_ascii=False), flush=True)
    print(json.dumps(summary(played), indent=1))
    check(played)


if __name__ == "__main__":
    main(*sys.argv[1:])
