import pytest

from vendimia.data.layouts import read_folders
from vendimia.errors import UserError


def read(*names, layout=None):
    return [(row.label, row.split) if row.status == "ok" else row.status for row in read_folders(names, layout)[0]]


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
        (["bus/1.jpg", "train/1.jpg", "car/1.jpg"], [("bus", ""), ("train", ""), ("car", "")]),
        (["control/1.jpg", "test/1.jpg"], [("control", ""), ("test", "")]),
        (["valid/1.jpg", "invalid/1.jpg", "torn/1.jpg"], [("valid", ""), ("invalid", ""), ("torn", "")]),
        (["docs/1.jpg", "docs/2.jpg", "docs/3.jpg", "cats/1.jpg"], [("docs", "")] * 3 + [("cats", "")]),
        (["a/1.jpg", "b/1.jpg", "docs/1.png", "docs/a.md"], [("a", ""), ("b", ""), *["not in a class folder"] * 2]),
        (["a/1.jpg", "b/1.jpg", "unlabeled/1.jpg"], [("a", ""), ("b", ""), "no label"]),
        (["a/1.jpg", "b/1.jpg", "test/a/1.jpg", "test/b/1.jpg"], [("a", ""), ("b", ""), ("a", "test"), ("b", "test")]),
        (["a/2025/1", "a/2026/1", "b/2025/1", "b/2026/1"], [("a", ""), ("a", ""), ("b", ""), ("b", "")]),
        (["a/batch1/1", "a/batch2/1", "b/batch1/1", "b/batch2/1"], [("a", ""), ("a", ""), ("b", ""), ("b", "")]),
        (["batch1/a/1", "batch1/b/1", "2026-05-01/a/1"], [("a", ""), ("b", ""), ("a", "")]),
        (["train/part_1/a/1", "train/part_2/b/1", "val/a/1"], [("a", "train"), ("b", "train"), ("a", "val")]),
        (["train/a/1", "train/b/1", "test/unknown/1"], [("a", "train"), ("b", "train"), "no label"]),
        (
            ["abc_train/abc_train/a/1", "abc_train/abc_train/b/1", "abc_test/1"],
            [("a", "train"), ("b", "train"), "not in a class folder"],
        ),
        (["train_part1/a/1", "train_part2/b/1", "test_part1/a/1"], [("a", "train"), ("b", "train"), ("a", "test")]),
        (
            ["batch1/a/1", "batch2/b/1", "holdout_batch_3/a/1", "val/b/1"],
            [("a", ""), ("b", ""), ("a", "test"), ("b", "val")],
        ),
        (["labelled/a/1", "labelled/b/1", "unlabelled/1"], [("a", ""), ("b", ""), "no label"]),
        (["flowers/a/1", "flowers/b/1", "test/1"], [("a", ""), ("b", ""), "not in a class folder"]),
        (["test tube/1", "train car/1", "bus/1"], [("test tube", ""), ("train car", ""), ("bus", "")]),
        (["a/1.jpg", "b/1.pjpeg"], [("a", ""), ("b", "")]),
        (["class_1/1.jpg", "grade 2/1.jpg", "0/1.jpg"], [("class_1", ""), ("grade 2", ""), ("0", "")]),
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


VERSIONS = [f"{version}/{label}/1.jpg" for version in ("color", "grey") for label in "ab"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/1.jpg", "test/1.jpg"], "no class folders"),
        (["train/x/1.jpg", "bus/x/1.jpg"], "split or a class"),
        (VERSIONS, "a, b recur inside color/, grey/.*part=color"),
        ([f"v{n}/{split}/{label}/1.jpg" for n in "12" for split in ("train", "val") for label in "ab"], "v1/, v2/"),
        (["set/a/1.jpg", "set/b/1.jpg", "set/aug/a/1.jpg", "set/aug/b/1.jpg"], "recur inside set/aug/"),
        (["images_part_1/1.jpg", "images_part_2/1.jpg"], "where pictures are kept"),
        (["HAM10000_images_part_1/1.jpg", "HAM10000_images_part_2/1.jpg"], "where pictures are kept"),
        (["cars_train/1.jpg", "cars_test/1.jpg"], "no class folders"),
        (["flowers/a/1.jpg", "flowers/b/1.jpg", "samples/1.jpg"], "part=flowers"),
        (["100CANON/1.jpg", "101CANON/1.jpg"], "where pictures are kept"),
        (["images/1.jpg", "masks/1.png"], "images/ may be where"),
    ],
)
def test_an_unclear_layout_is_refused_and_the_setting_settles_it(names, message):
    with pytest.raises(UserError, match=message):
        read(*names)
    assert len({label for label, _ in read(*names, layout="classes")}) > 1


def test_folders_are_batches_or_classes_as_chosen():
    assert [label for label, _ in read(*VERSIONS, layout="batches")] == list("abab")
    assert [label for label, _ in read(*VERSIONS, layout="classes")] == ["color", "color", "grey", "grey"]
