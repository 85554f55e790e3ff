"""The real SigLIP 2, which is downloaded, reads the classes' names."""

import numpy as np
from PIL import Image, ImageDraw

from tests import bench
from vendimia.layout import Workspace

SHAPES = {"circle": 60, "triangle": 3, "square": 4}


def test_names_and_descriptions_alone_sort_drawn_shapes(tmp_path):
    (heap := tmp_path / "heap").mkdir()
    rng = np.random.default_rng(0)
    for number in range(36):
        shape, image = list(SHAPES)[number % 3], Image.new("RGB", (224, 224), "white")
        circle, colour = (*rng.uniform(90, 134, 2), rng.uniform(50, 85)), tuple(rng.integers(0, 200, 3).tolist())
        ImageDraw.Draw(image).regular_polygon(circle, SHAPES[shape], fill=colour)
        image.save(heap / f"{shape}-{number}.png")
    workspace, classes = Workspace.at(tmp_path / "ws"), "circle, triangle, No. 3: a square"
    bench.vendimia(workspace, "run", heap, "--classes", classes, HF_HUB_OFFLINE="0")
    rows = bench.rows(bench.vendimia(workspace, "predict", "heap", heap).stdout)
    assert sum(row["label"].replace("No. 3", "square") in row["file"] for row in rows) >= 34
