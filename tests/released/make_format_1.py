"""Makes format-1/ with the `vendimia` of commit 3781382 on the path. No later release may be used to remake it.

python make_format_1.py SCRATCH
"""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from PIL import Image

import vendimia
from vendimia.data.synthetic import draw_leaf, draw_set

CANDIDATES = (
    "kernel={architecture: logo-cnn, pretrained: false, size: 16}",
    "trained={architecture: grape-cnn, recipe: scratch, size: 16, epochs: 12, batch_size: 8, learning_rate: 0.003}",
    "tuned={architecture: logo-cnn, pretrained: false, size: 16, fit: crop, recipe: finetune, head: hidden, "
    "hidden_width: 8, unfreeze: 1, views: 1, epochs: 8, batch_size: 8, learning_rate: 0.003}",
)
VERSIONS = ("leaves@v1.0.0", "leaves@v2.0.0", "edges@v1.0.0")


def main(root):
    def run(*words):
        subprocess.run(["vendimia", "-C", "ws", *words], cwd=root, check=True)

    def sort(folder):
        run("sort", "leaves", "heap", folder)

    def move(folder, name, label):
        [file] = (root / folder).glob(f"*/{name}")
        assert file.parent.name != label
        (root / folder / label).mkdir(exist_ok=True)
        file.rename(root / folder / label / name)

    draw_set(root / "ws/.pictures", {"healthy": 14, "mildew": 20, "rot": 20})
    (heap := root / "heap").mkdir()
    for number in range(9):
        draw_leaf(["rot", "mildew", "healthy"][number % 3], 700 + number).save(heap / f"IMG_{number}.jpg")
    for colour in ("blue", "red"):
        Image.new("RGB", (40, 40), colour).save(heap / f"{colour}.png")
    draw_leaf("rot", 800, 700).resize((900, 350)).save(heap / "wide.jpg", quality=40)
    clear = draw_leaf("mildew", 801).resize((60, 96)).convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 60, 20))
    clear.save(heap / "clear.png")
    (heap / "notes.txt").write_text("not a picture")

    settings = [word for candidate in CANDIDATES for word in ("--set", f"candidates.{candidate}")]
    run("run", "ws/.pictures", "--name", "leaves", "--only", "kernel", *settings)
    sort("sorted")
    move("sorted", "blue.png", "healthy")
    move("sorted", "IMG_0.jpg", "mildew")
    run("feedback", "leaves", "sorted", "--include-guesses")
    (root / "ws/.pictures/rot/leaf-0000.jpg").rename(root / "removed.jpg")
    run("run", "--only", "trained")
    run("promote", "leaves", "v2")
    run("export", "leaves", "leaves-v2.onnx")
    run("rollback", "leaves")
    run("run", "ws/.pictures", "--name", "edges", "--only", "tuned", "--set", "filters=[gaussian]")
    # That release took an untouched second sort for a person's decisions.
    sort("untouched")
    run("feedback", "leaves", "untouched")
    shutil.rmtree(root / "untouched")
    move("sorted", "red.png", "rot")
    run("feedback", "leaves", "sorted")

    files = sorted(heap.iterdir())
    answers = {
        version: {
            file.name: vars(answer)
            for file, answer in zip(files, vendimia.load(version, root / "ws").predict(files), strict=True)
        }
        for version in VERSIONS
    }
    out = Path(__file__).with_name("format-1")
    out.mkdir(exist_ok=True)
    (out / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")
    # Caches and logs, which users may delete.
    for folder in (".vendimia", ".dvc/tmp", ".git/hooks", "reports"):
        shutil.rmtree(root / "ws" / folder)
    with tarfile.open(out / "stored.tar.xz", "w:xz") as archive:
        for path in sorted(root.iterdir()):
            archive.add(path, path.name, filter=lambda entry: entry.replace(uname="", gname="", deep=False))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
