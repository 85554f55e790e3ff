"""Random rounds of ordinary use, played on real workspaces and checked against a plain record of what the user did."""

import random
from collections import defaultdict
from pathlib import Path

from PIL import Image

from tests.bench import command, git, run_here
from vendimia.data import feedback
from vendimia.data.records import SourceFile
from vendimia.data.synthetic import draw_leaf
from vendimia.layout import Workspace
from vendimia.sorting import corrections
from vendimia.sorting.job import open_job
from vendimia.tables import read_rows
from vendimia.workspace import labels, store, sync
from vendimia.workspace.registry import Registry

UNSURE = "_unsure"
PLACES = ("healthy", "mildew", "rot", UNSURE)
STEPS = {
    "sort": 4,
    "move": 8,
    "feed": 5,
    "undo": 1.5,
    "run": 2,
    "promote": 1,
    "push": 1,
    "mate_commits": 1,
    "mate_runs": 1,
}


class Rounds:
    def __init__(self, workspace, folder, seed):
        self.workspace, self.folder, self.random, self.played = workspace, folder, random.Random(seed), []
        self.origin = Workspace(folder / "origin")
        git(workspace, "init", "--bare", "--initial-branch=main", self.origin.root)
        git(workspace, "remote", "add", "origin", self.origin.root)
        command("dvc", "remote", "add", "-d", "store", folder / "store", cwd=workspace.root)
        run_here(workspace)
        sync.push(workspace)
        command("git", "clone", self.origin.root, folder / "mate")
        self.mate = Workspace(folder / "mate")
        (heap := folder / "heap").mkdir()
        for number in range(4):
            draw_leaf(PLACES[number % 3], 700 + number).save(heap / f"{number}.jpg")
        for colour in ("blue", "red"):
            Image.new("RGB", (40, 40), colour).save(heap / f"{colour}.png")
        self.heap = {file.name: file.read_bytes() for file in sorted(heap.iterdir())}

        self.lies = {}  # folder → picture → where it is
        self.filed = {}  # folder → picture → where `sort` last put it
        self.taken = defaultdict(list)  # (folder, picture) → [(place, the feedback that holds the decision)]
        self.feedbacks = []  # each a map of picture to label, or to UNSURE; an undo empties it
        self.models = {each.root: self.identities(each) for each in (workspace, self.mate)}
        self.trained, self.published = set(self.models[workspace.root]), {}

    def play(self, count):
        for step in ["sort", *self.random.choices(list(STEPS), list(STEPS.values()), k=count), "feed", "run", "push"]:
            self.played.append(step)
            getattr(self, step)()
            self.check()
        command("git", "clone", self.origin.root, self.folder / "fresh")
        fresh = Workspace(self.folder / "fresh")
        opened = {store.open_model(fresh, f"leaves@{number}").bundle.identity for number in self.published}
        assert opened == self.trained
        assert self.stored_labels(fresh) == self.labels()

    def labels(self):
        last = {picture: label for given in self.feedbacks for picture, label in given.items()}
        return {picture: label for picture, label in last.items() if label != UNSURE}

    def decided(self, folder, picture):
        """The places in this folder that feedback has taken, and that no undo has taken back."""
        return [place for place, holder in self.taken[folder, picture] if holder is None or holder]

    def sort(self):
        folder = self.folder / self.random.choice("abc")
        lies, filed = self.lies.setdefault(folder, {}), self.filed.setdefault(folder, {})
        answers = store.open_model(self.workspace, "leaves").predict(list(self.heap.values()))
        for picture, answer in zip(self.heap, answers, strict=True):
            if lies.get(picture) == filed.get(picture) and not self.decided(folder, picture):
                guess = answer.label if answer.status == "ok" else UNSURE
                lies[picture] = filed[picture] = self.labels().get(picture, guess)
        open_job(self.workspace, "leaves", str(self.folder / "heap"), str(folder)).run()

    def move(self):
        folder, picture = self.random.choice(list(self.lies)), self.random.choice(list(self.heap))
        place = self.random.choice(PLACES)
        (folder / place).mkdir(exist_ok=True)
        (folder / self.lies[folder][picture] / picture).rename(folder / place / picture)
        self.lies[folder][picture] = place

    def feed(self):
        folder, before, given = self.random.choice(list(self.lies)), self.labels(), {}
        for picture, place in self.lies[folder].items():
            if place != [self.filed[folder][picture], *self.decided(folder, picture)][-1]:
                if place != UNSURE or picture in before:  # or there is nothing to withdraw
                    given[picture] = place
                self.taken[folder, picture].append((place, given if picture in given else None))
        self.feedbacks += [given] if given else []
        changes = corrections.learn(self.workspace, "leaves", str(folder))
        assert {change.picture.name for change in changes} == set(given), self.played

    def undo(self):
        if self.feedbacks:
            self.feedbacks.pop().clear()
            corrections.undo(self.workspace, "leaves", None)

    def run(self):
        self.train(self.workspace, f"seed={self.random.randrange(1000)}")
        rows = read_rows(self.workspace.dataset("leaves").manifest, SourceFile)
        assert {Path(row.file).name: row.label for row in rows if row.labelled_by == "person"} == self.labels()

    def train(self, workspace, change):
        run_here(workspace, change)
        self.trained.add(Registry(workspace, "leaves").versions[-1].identity)

    def promote(self):
        registry = Registry(self.workspace, "leaves")
        registry.promote(chosen := self.random.choice(registry.versions))
        assert Registry(self.workspace, "leaves").champion == chosen

    def push(self):
        sync.push(self.workspace)
        assert self.models[self.workspace.root] <= self.identities(self.origin), self.played

    def mate_commits(self):
        sync.pull(self.mate)
        (self.mate.root / "notes.txt").write_text(str(len(self.played)))
        git(self.mate, "add", "notes.txt")
        git(self.mate, "commit", "-m", "A note")
        git(self.mate, "push")

    def mate_runs(self):
        self.train(self.mate, f"tiny.regularisation={self.random.uniform(0.01, 1):.4f}")
        sync.push(self.mate)

    def identities(self, workspace):
        return {version.identity for version in self.versions(workspace)}

    def versions(self, workspace):
        if workspace is self.origin:  # a bare repository
            git(self.workspace, "fetch", "--no-tags", "--prune", "origin", "+refs/tags/*:refs/rounds/*")
            return Registry(self.workspace, "leaves", "refs/rounds").versions
        return Registry(workspace, "leaves").versions

    def stored_labels(self, workspace):
        latest = feedback.latest(labels.batches(workspace, "leaves")).values()
        assert all(each.by == "person" for each in latest)
        assert all(Path(each.location).read_bytes() == self.heap[each.name] for each in latest if each.label)
        return {each.name: each.label for each in latest if each.label}

    def check(self):
        assert self.stored_labels(self.workspace) == self.labels(), self.played
        assert {file.name: file.read_bytes() for file in (self.folder / "heap").iterdir()} == self.heap
        for folder, lies in self.lies.items():
            found = {(file.parent.name, file.name): file.read_bytes() for file in folder.glob("[!.]*/*")}
            assert found == {(place, picture): self.heap[picture] for picture, place in lies.items()}, self.played
        for workspace in (self.workspace, self.mate):
            now = self.identities(workspace)
            assert self.models[workspace.root] <= now <= self.trained, self.played
            assert len(now) == len(self.versions(workspace)), self.played
            self.models[workspace.root] = now
        published = {version.version: version.identity for version in self.versions(self.origin)}
        assert self.published.items() <= published.items(), self.played
        self.published = published
