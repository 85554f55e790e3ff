"""Makes format-2/cascade.tar.xz with the `vendimia` of commit 7672b64 on the path: a screen and a partner.

python -m tests.released.make_cascade SCRATCH
"""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

from PIL import Image

import vendimia
from vendimia.data.synthetic import draw_leaf, draw_set

TINY = "architecture: logo-cnn, pretrained: false, size: 16"
CANDIDATES = (
    f"small={{{TINY}}}",
    "other={architecture: grape-cnn, pretrained: false}",
    f"broad={{{TINY}, fit: squash, screen: small, partner: other}}",
)


def main(root):
    draw_set(root / "leaves", {"healthy": 90, "mildew": 190, "rot": 190})
    settings = [word for each in CANDIDATES for word in ("--set", f"candidates.{each}")]
    subprocess.run(["vendimia", "-C", "ws", "run", "leaves", "--only", "broad", *settings], cwd=root, check=True)
    (folder := root / "pictures").mkdir()
    for number in range(24):
        draw_leaf(["rot", "mildew", "healthy"][number % 3], 700 + number, 48).save(folder / f"{number}.png")
    for colour in ("red", "blue", "white"):
        Image.new("RGB", (40, 40), colour).save(folder / f"{colour}.png")
    model = vendimia.load("leaves", root / "ws")
    answers = {file.name: vars(model.predict(file)[0]) for file in sorted(folder.iterdir())}
    (root / "answers.json").write_text(json.dumps(answers))
    with tarfile.open(Path(__file__).with_name("format-2") / "cascade.tar.xz", "w:xz", dereference=True) as archive:
        for path in (root / "ws/models/leaves", folder, root / "answers.json"):
            archive.add(path, path.name, filter=lambda entry: entry.replace(uname="", gname="", deep=False))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
