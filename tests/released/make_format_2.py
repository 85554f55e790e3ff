"""Makes format-2/ with the `vendimia` of commit 7672b64 on the path. No later release may be used to remake it.

python -m tests.released.make_format_2 SCRATCH
"""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from PIL import Image

import vendimia
from tests import heaps
from vendimia.data.synthetic import draw_leaf, draw_set
from vendimia.files import file_hash
from vendimia.labelling.sitting import Answer, Sitting
from vendimia.layout import Workspace
from vendimia.watching import runs

CANDIDATES = (
    "kernel={architecture: logo-cnn, pretrained: false, size: 16}",
    "trained={architecture: grape-cnn, recipe: scratch, size: 16, epochs: 12, batch_size: 8, learning_rate: 0.003}",
)
# The first version of `leaves` is missing, as that release's `forget` erased it.
VERSIONS = {"leaves@v2.0.0": "heap", "leaves@v3.0.0": "heap", "colours@v1.0.0": "paints", "colours@v2.0.0": "paints"}


def run(root, *words):
    subprocess.run(["vendimia", "-C", "ws", *words], cwd=root, check=True)


def move(folder, name, label):
    """Correct a sorted picture, or confirm it if it lies there already."""
    [file] = folder.glob(f"*/{name}")
    (folder / label).mkdir(exist_ok=True)
    file.rename(folder / label / name)


def make_leaves(root):
    """Class folders, with a remote, a forgotten picture, a saved set, feedback, an undo, an export and a rollback."""
    draw_set(root / "ws/.pictures", {"healthy": 14, "mildew": 20, "rot": 20})
    draw_set(root / "field", {"healthy": 3, "mildew": 3, "rot": 3}, first=500)
    (heap := root / "heap").mkdir()
    for number in range(9):
        draw_leaf(["rot", "mildew", "healthy"][number % 3], 700 + number).save(heap / f"IMG_{number}.jpg")
    for colour in ("blue", "red"):
        Image.new("RGB", (40, 40), colour).save(heap / f"{colour}.png")

    settings = [word for candidate in CANDIDATES for word in ("--set", f"candidates.{candidate}")]
    run(root, "run", "ws/.pictures", "--name", "leaves", "--only", "kernel", *settings)
    subprocess.run(["dvc", "remote", "add", "-d", "store", "../store"], cwd=root / "ws", check=True)
    (root / "store").mkdir()
    run(root, "forget", "leaves", *(f"ws/.pictures/rot/leaf-000{number}.jpg" for number in (0, 1)), "--yes")
    run(root, "evaluate", "leaves", "field", "--save-as", "field")
    run(root, "sort", "leaves", "heap", "sorted")
    move(root / "sorted", "blue.png", "healthy")
    run(root, "feedback", "leaves", "sorted")
    (root / "answers.csv").write_text("file,label\nheap/red.png,mildew\n")
    run(root, "feedback", "leaves", "answers.csv")
    run(root, "feedback", "leaves", "--undo")
    run(root, "run", "--only", "trained")
    run(root, "promote", "leaves", "v3")
    run(root, "export", "leaves", "leaves-v3.onnx")
    run(root, "rollback", "leaves")


def make_colours(root):
    """A heap that starts from its classes' names, with labels from the review page: some sealed, some in the inbox."""
    workspace = Workspace.at(root / "ws")
    heap, model = heaps.draw(root / "ws/.colours", 8), heaps.write_model(root / "ws/.model")
    heaps.draw(root / "paints", 2, first=100)
    candidate = f"candidates.heap={{architecture: logo-cnn, size: 32, weights: {workspace.relative(model)}}}"
    run(root, "run", "ws/.colours", "--name", "colours", "--classes", heaps.LISTED, "--set", candidate)

    def label(pattern):
        given = [Answer(hash=file_hash(file), label=heaps.truth(file)) for file in sorted(heap.glob(pattern))]
        Sitting(workspace, "colours").save(given)

    label("*-[ab].png")
    run(root, "run", "--name", "colours")
    label("*-c.png")
    runs.note_schedule(workspace, "colours", "0 2 1 1 *", "UTC")


def main(root):
    make_leaves(root)
    make_colours(root)
    answers = {}
    for version, folder in VERSIONS.items():
        files = sorted((root / folder).iterdir())
        given = vendimia.load(version, root / "ws").predict(files)
        answers[version] = {f"{folder}/{file.name}": vars(each) for file, each in zip(files, given, strict=True)}
    out = Path(__file__).with_name("format-2")
    out.mkdir(exist_ok=True)
    (out / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")
    # Caches and logs, which users may delete, and the notes that name this folder.
    for folder in (".vendimia/cache", ".vendimia/logs", ".vendimia/queue", ".dvc/tmp", ".git/hooks", "reports"):
        shutil.rmtree(root / "ws" / folder, ignore_errors=True)
    with tarfile.open(out / "stored.tar.xz", "w:xz") as archive:
        for path in sorted(root.iterdir()):
            archive.add(path, path.name, filter=lambda entry: entry.replace(uname="", gname="", deep=False))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
