import pytest
from PIL import Image

from vendimia.data.synthetic import draw_leaf


@pytest.fixture
def heap(tmp_path):
    for number in range(12):
        (tmp_path / f"heap/{number}").mkdir(parents=True)
        draw_leaf(["rot", "mildew"][number % 2], 700 + number).save(tmp_path / f"heap/{number}/IMG_0001.jpg")
    for colour in ("blue", "red", "purple"):
        Image.new("RGB", (40, 40), colour).save(tmp_path / f"heap/={colour}.png")
    (tmp_path / "heap/notes.txt").write_text("not a picture")
    (tmp_path / "heap/.DS_Store").write_text("x")
    return tmp_path / "heap"
