import pytest

from vendimia.data.layouts import read_layout
from vendimia.errors import UserError


def read(*names):
    return [(row.label, row.split) if row.status == "ok" else row.status for row in read_layout(names)]


@pytest.mark.parametrize("wrapper", ["", "Car Logos/", "archive/data/"])
@pytest.mark.parametrize(
    "splits",
    [("train", "val", "test"), ("Training", "VALIDATION", "Testing"), ("seg_train", "valid set", "test-images")],
)
def test_split_folders_in_any_usual_spelling(wrapper, splits):
    names = [f"{wrapper}{split}/{label}/1.jpg" for split in splits for label in "ab"]
    assert read(*names) == [(label, split) for split in ("train", "val", "test") for label in "ab"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a/1.jpg", "b/2023/1.jpg", "README.txt"], [("a", ""), ("b", ""), "not in a class folder"]),
        (["bus/1.jpg", "train/1.jpg", "test/1.jpg"], [("bus", ""), ("train", ""), ("test", "")]),
        (["a/train/1.jpg", "a/test/1.jpg", "b/train/1.jpg"], [("a", "train"), ("a", "test"), ("b", "train")]),
        (["train/train/a/1.jpg", "test/test/a/1.jpg"], [("a", "train"), ("a", "test")]),
        (["train/a/1.jpg", "train/b/1.jpg", "test/1.jpg"], [("a", "train"), ("b", "train"), "not in a class folder"]),
        (["train/a/1", "val/a/1", "extra/a/1"], [("a", "train"), ("a", "val"), "outside the split folders"]),
        (["a/1.jpg", "_unsure/1.jpg"], [("a", ""), "no label"]),
        (["_other/_DSC0001.JPG", "ñu/12:30:00.jpg"], [("_other", ""), ("ñu", "")]),
    ],
)
def test_layouts(names, expected):
    assert read(*names) == expected


def test_what_systems_leave_behind_is_never_a_class():
    litter = [".DS_Store", "__MACOSX/set/a/._1.jpg", "set/.ipynb_checkpoints/1.jpg", "set/a/Thumbs.db"]
    assert read("set/a/1.jpg", "set/b/1.jpg", *litter) == [("a", ""), ("b", ""), *["system file"] * 4]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["train/1.jpg", "test/1.jpg"], "no class folders"), (["train/x/1.jpg", "bus/x/1.jpg"], "split or a class")],
)
def test_an_unclear_layout_is_refused(names, message):
    with pytest.raises(UserError, match=message):
        read_layout(names)
