"""Sources as people have them. Each builder gives the files of one kind; only their names and tables matter."""

import json
import zipfile
from urllib.parse import quote

import pytest

from tests.bench import vendimia
from vendimia import storage
from vendimia.config.schema import Dataset
from vendimia.data.overview import Overview
from vendimia.data.scan import scan
from vendimia.data.sources import list_source
from vendimia.errors import UserError
from vendimia.layout import Workspace
from vendimia.parallel import ordered_map

CLASSES = ("esca", "rot", "tizón")
SPLITS = ("train", "train", "valid", "test")
# Each picture's name, label and, where the source has one, split.
PICTURES = [(f"p {n:02}", CLASSES[n % 3], SPLITS[n // 3]) for n in range(12)]


def table(header, rows, encoding="utf-8", delimiter=","):
    return "".join(f"{delimiter.join(map(str, row))}\n" for row in [header.split(","), *rows] if row != [""]).encode(
        encoding
    )


def files(pattern, pictures=PICTURES):
    return {pattern.format(name=name, label=label, split=split): name.encode() for name, label, split in pictures}


def rows(*patterns, pictures=PICTURES):
    return [[each.format(name=name, label=label, split=split) for each in patterns] for name, label, split in pictures]


def of(split):
    return [picture for picture in PICTURES if picture[2] == split]


def one_hot(pictures):
    marks = [(f"{name}.jpg", *(f" {int(label == each)}" for each in CLASSES), 0) for name, label, _ in pictures]
    return table(f"filename, {', '.join(CLASSES)}, Unlabeled", marks)


def task(name, *labels, cancelled=False):
    result = [{"from_name": "disease", "type": "choices", "value": {"choices": labels}}]
    return {
        "id": 1,
        "data": {"image": f"/data/upload/1/0a1b2c3d-{quote(name)}.jpg"},
        "annotations": [{"result": result, "was_cancelled": cancelled}],
        "predictions": [{"result": [{"from_name": "disease", "value": {"choices": ["guess"]}}]}],
    }


UNLABELLED = {f"u{n}.jpg": b"u%d" % n for n in range(4)}
FLAT = files("images/{name}.jpg")
WITHOUT_SPLIT = {
    "kaggle": files("train_images/{name}.jpg")
    | {f"test_images/{name}": data for name, data in UNLABELLED.items()}
    | {"train.csv": table("image_id,label", rows("{name}.jpg", "{label}"))}
    | {"test.csv": table("image_id", [[name] for name in UNLABELLED])}
    | {"sample_submission.csv": table("image_id,label", [[name, "rot"] for name in UNLABELLED])},
    "no extension, unknown headings": FLAT | {"a.csv": table("id_code,diagnosis", rows("{name}", "{label}"))},
    "no header": FLAT | {"a.txt": table("", rows("images/{name}.jpg", "{label}"))},
    "a title": FLAT | {"a.csv": b"Vineyard;2026\n\n" + table("foto,mal", rows("{name}", "{label}"), delimiter=";")},
    "number and name": FLAT
    | {"a.csv": table(",n,kind,pic", [(i, i % 3, c, n) for i, (n, c, _) in enumerate(PICTURES)])},
    "batches and a table": files("images_part_1/{name}.jpg", PICTURES[:6])
    | files("images_part_2/{name}.jpg", PICTURES[6:])
    | {"meta/a.csv": table("image_id,dx", rows("{name}", "{label}"))},
    "jsonl": files("{name}.jpg")
    | {"metadata.jsonl": "".join(f"{json.dumps({'file_name': f'{n}.jpg', 'label': c})}\n" for n, c, _ in PICTURES)},
    "windows-1252": FLAT | {"a.csv": table("file,label", rows("images\\{name}.JPG", "{label}"), "cp1252", ";")},
    "utf-16": FLAT | {"a.txt": table("file,label", rows("images\\{name}.jpg", "{label}"), "utf-16", "\t")},
    "another machine": FLAT | {"a.csv": table("file,label", rows("C:\\Users\\a\\leaves\\{name}.jpg", "{label}"))},
    "label studio csv": FLAT
    | {
        "a.csv": table(
            "annotator,choice,id,image,lead_time", rows("1", "{label}", "7", "/data/local-files/?d=x/{name}.jpg", "2.5")
        )
    },
    "label studio json": FLAT
    | {"a.json": json.dumps([*(task(n, c) for n, c, _ in PICTURES), task("p 00", "rot", cancelled=True)])},
    "two tables that agree": FLAT
    | {"a.csv": table("file,label", [(n, i % 3) for i, (n, _, _) in enumerate(PICTURES)])}
    | {"b.csv": table("file,label", rows("{name}", "{label}"))},
    "stray test": files("{label}/{name}.jpg") | {f"test/{name}": data for name, data in UNLABELLED.items()},
    "documents": files("{label}/{name}.jpg") | {"docs/licence.txt": "Free.", "README.md": "Leaves"},
    "batch folders": files("batch_1/{label}/{name}.jpg", PICTURES[:6])
    | files("batch_2/{label}/{name}.jpg", PICTURES[6:]),
    "namesakes in the test folder": files("train/{name}.jpg")
    | {f"test/{name}.jpg": "other" + name for name, _, _ in PICTURES}
    | {"trainLabels.csv": table("id,label", rows("{name}", "{label}"))}
    | {"test.csv": table("id,label", rows("{name}", "rot"))},
    "a column of validity": FLAT | {"a.csv": table("file,label,status", rows("{name}", "{label}", "valid"))},
    "a sorted folder": files("{label}/{name}.jpg")
    | {"decisions.csv": table("file,label", [(f"{n}.jpg", CLASSES[i % 2]) for i, (n, _, _) in enumerate(PICTURES)])},
    "an unlabelled test/test": files("train/{label}/{name}.jpg")
    | {f"test/test/{name}": data for name, data in UNLABELLED.items()},
}
IN_SPLITS = files("{split}/{name}.jpg")
WITH_SPLIT = {
    "hugging face": IN_SPLITS
    | {f"{s}/metadata.csv": table("file_name,label", rows("{name}.jpg", "{label}", pictures=of(s))) for s in SPLITS},
    "roboflow": IN_SPLITS | {f"{split}/_classes.csv": one_hot(of(split)) for split in SPLITS},
    "a table for each split": FLAT
    | {f"{s}_labels.csv": table("img,y", rows("{name}", "{label}", pictures=of(s))) for s in SPLITS}
    | {"all.csv": table("img,y", rows("{name}", "{label}"))},
    "a split column": FLAT | {"a.csv": table("file,usage,kind", rows("{name}.jpg", "{split}", "{label}"))},
    "flags": FLAT | {"a.csv": table("path,label,is_valid,split", rows("{name}.jpg", "{label}", "False", "{split}"))},
    "split folders in the paths": IN_SPLITS | {"a.csv": table("file,label", rows("{split}/{name}.jpg", "{label}"))},
    "class folders and ImageNet's lists": files("{label}/{name}.jpg")
    | {f"{s}list01.txt": table("", rows("{label}/{name}.jpg 0", pictures=of(s))) for s in SPLITS},
    "a table and lists": FLAT
    | {"labels.csv": table("file,label", rows("{name}", "{label}"))}
    | {f"{s}.txt": table("", rows("{name}", pictures=of(s))) for s in SPLITS},
    "a flag and a test table": FLAT
    | {"train_data.csv": table("file,label,is_val", [(n, c, "NY"[s == "valid"]) for n, c, s in PICTURES[:9]])}
    | {"testLabels.csv": table("file,class", rows("{name}", "{label}", pictures=of("test")))},
    "class folders and a labelled test": files("{split}/{label}/{name}.jpg", PICTURES[:9])
    | files("test/{name}.jpg", of("test"))
    | {"test.csv": table("file,label", rows("{name}", "{label}", pictures=of("test")))},
    "another machine's split folders": FLAT | {"a.csv": table("file,label", rows("/u/{split}/{name}.jpg", "{label}"))},
    "class folders and lists": files("images/{label}/{name}.jpg")
    | {f"meta/{s}.txt": table("", rows("{label}/{name}", pictures=of(s))) for s in SPLITS},
}


def store(contents, place):
    def write(name):
        storage.write(f"{place}/{name}", contents[name].encode() if isinstance(contents[name], str) else contents[name])

    list(ordered_map(write, contents, 4))
    return str(place)


@pytest.fixture
def read(tmp_path):
    def pictures(source, **settings):
        source = store(source, tmp_path / "source") if isinstance(source, dict) else str(source)
        found = scan(Workspace(tmp_path / "ws"), "d", Dataset(source=source, **settings)).found
        used = [each for each in found if each.row.status == "ok"]
        return sorted((storage.read(each.location).decode(), each.row.label, each.row.split) for each in used)

    return pictures


@pytest.mark.parametrize("kind", [*WITHOUT_SPLIT, *WITH_SPLIT])
def test_each_kind_as_a_folder_a_zip_a_prefix_and_by_its_table(kind, read, tmp_path, bucket):
    contents = (WITHOUT_SPLIT | WITH_SPLIT)[kind]
    with zipfile.ZipFile(tmp_path / "packed.zip", "w") as archive:
        for name, data in contents.items():
            archive.writestr(f"wrapper/{name}", data)
    places = [store(contents, tmp_path / "folder"), store(contents, f"{bucket}/p")]
    tables = [name for name in ("a.csv", "a.txt", "a.json", "train.csv", "metadata.jsonl") if name in contents]
    tables = [] if "b.csv" in contents else [f"{place}/{name}" for place in places for name in tables]
    unsplit = "train" if kind == "an unlabelled test/test" else ""
    expected = [(n, c, s.replace("valid", "val") if kind in WITH_SPLIT else unsplit) for n, c, s in PICTURES]
    for source in (*places, tmp_path / "packed.zip", tmp_path / "packed.zip", *tables):
        assert read(source) == expected, source


def test_fastais_flag_holds_pictures_out(read):
    marks = [(f"{name}.jpg", label, split != "train") for name, label, split in PICTURES]
    found = read(FLAT | {"a.csv": table("fname,labels,is_valid", marks)})
    assert [split for _, _, split in found] == ["train"] * 6 + ["val"] * 6


def labelled(*labels):
    return FLAT | {"a.csv": table("file,label", zip([f"{n}.jpg" for n, _, _ in PICTURES], labels * 12, strict=False))}


TWO_LABELS = FLAT | {
    "a.csv": table("file,disease,soil", [(n, c, i % 2 * "wet" or "dry") for i, (n, c, _) in enumerate(PICTURES)])
}
STALE = files("{label}/{name}.jpg") | {"a.csv": table("file,label", rows("{name}.jpg", "{split}s"))}
VERSIONS = files("color/{label}/{name}.jpg") | files("grey/{label}/{name}.png")
SEVERAL = "Several labels for one picture are not supported yet"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (TWO_LABELS, "'disease', 'soil' could each be the label: choose with --set columns.label="),
        (
            labelled(*CLASSES) | {"more/p 03.jpg": "x"},
            r"line 5: 'p 03.jpg' matches several files \(images/p 03.jpg, more/p",
        ),
        (
            files("{label}/{name}.jpg") | {"a.csv": table("file,label", rows("{name}.jpg", "a", "b"))},
            "line 2 has more cells",
        ),
        (
            FLAT | {"a.csv": table("file,a,b", [(n, i % 3 % 2, i % 3 // 2) for i, (n, _, _) in enumerate(PICTURES)])},
            "'a', 'b' could each be",
        ),
        (
            {f"{n}.jpg": str(n) for n in range(12)}
            | {"a.csv": table("id,nr,label", [(n, 11 - n, n % 2) for n in range(12)])},
            "could each be the file",
        ),
        (labelled("['rot']", "['rot' 'esca']"), SEVERAL),
        (
            FLAT | {"a.csv": one_hot(PICTURES).replace(b"p 02.jpg, 0", b"p 02.jpg,#N/A")},
            "line 4: '#N/A' in 'esca' should be 0 or 1",
        ),
        (labelled("1", "147 616"), SEVERAL),
        (labelled("a;b", "a;c", "b;c"), SEVERAL),
        (STALE, "label the pictures differently"),
        (VERSIONS, "unclear which folders are the classes"),
        (
            labelled(*CLASSES) | {"b.csv": labelled("a", "b")["a.csv"]},
            "a.csv and b.csv list the same pictures differently",
        ),
        (
            FLAT | {"a.csv": table("file,label", rows("x{name}.jpg", "{label}"))},
            "not in the source, such as 'xp 00.jpg'",
        ),
        (
            FLAT | {"a.csv": table("file,label", rows("D:/a/{name}.jpg", "a") + rows("D:/b/{name}.jpg", "b"))},
            "both match only",
        ),
        (files("train/{label}/{name}.jpg") | files("test/{label}s/{name}.jpg"), "'escas' has only held-out pictures"),
        (labelled("rot", "esca", "rot esca"), SEVERAL),
        (labelled("rot", "esca;mites"), SEVERAL),
        (labelled("rot", "esca", '"rot, esca"'), SEVERAL),
        (labelled("['rot']", "\"['rot', 'esca']\""), SEVERAL),
        (FLAT | {"a.csv": table("file,tags", rows("{name}", "clear {label}"))}, SEVERAL),
        (FLAT | {"a.csv": table("file,label", rows("{name}", "{label}") + rows("{name}", "mites")[:4])}, SEVERAL),
        (
            FLAT | {"a.csv": table("file,a,b", [(n, i % 2, i % 3 // 2) for i, (n, _, _) in enumerate(PICTURES)])},
            SEVERAL,
        ),
        (FLAT | {"a.json": json.dumps([task(name, label, "mites") for name, label, _ in PICTURES])}, SEVERAL),
    ],
)
def test_what_is_unclear_stops_and_says_what_was_seen(read, contents, message):
    with pytest.raises(UserError, match=message):
        read(contents)


@pytest.mark.parametrize(
    ("contents", "settings", "classes"),
    [
        (TWO_LABELS, {"columns": {"label": "Soil"}}, {"dry", "wet"}),
        (
            TWO_LABELS | UNLABELLED | {"test.csv": table("file,soil", [(n, "wet") for n in UNLABELLED])},
            {"columns": {"label": "disease"}},
            set(CLASSES),
        ),
        (STALE, {"layout": "classes"}, set(CLASSES)),
        (STALE, {"part": "a.csv"}, {"trains", "valids", "tests"}),
        (VERSIONS, {"part": "grey/"}, set(CLASSES)),
        (labelled("blue", "green", "blue green"), {"rename": {"blue green": "teal"}}, {"blue", "green", "teal"}),
        (
            labelled("Tomato leaf", "Tomato leaf mould", '"Pepper, bell"'),
            {},
            {"Tomato leaf", "Tomato leaf mould", "Pepper, bell"},
        ),
    ],
)
def test_the_setting_that_the_message_names_settles_it(read, contents, settings, classes):
    found = read(contents, **settings)
    assert (len(found), {label for _, label, _ in found}) == (12, classes)


@pytest.mark.parametrize("prefix", ["", "/home/ana/"])
def test_a_deleted_picture_is_not_replaced_by_a_namesake(read, tmp_path, prefix):
    pictures = {f"{label}/{n}.jpg": f"{label}{n}" for label in "ab" for n in range(5)}
    labels = table("file,label", [(prefix + name, name[0]) for name in pictures])
    del pictures["a/4.jpg"]
    store(pictures | {"labels.csv": labels} | ({} if prefix else {"backup/a/4.jpg": "a4"}), tmp_path / "in")
    for source in (tmp_path / "in/labels.csv", tmp_path / "in"):
        assert read(source, part="labels.csv") == sorted((data, data[0], "") for data in pictures.values())


def test_a_table_inside_a_source_opens_no_file_outside_it(read, tmp_path):
    (tmp_path / "private.jpg").write_text("private")
    labels = table(
        "file,label", [*rows("{name}.jpg", "{label}"), ("../private.jpg", "rot"), (tmp_path / "private.jpg", "rot")]
    )
    assert len(read(FLAT | {"a.csv": labels})) == 12


def code_page_zip(path, contents):
    class Entry(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode("cp850"), 0  # without the flag that says UTF-8

    with zipfile.ZipFile(path, "w") as archive:
        for name, data in contents.items():
            archive.writestr(Entry(name), data)
    return path


def test_a_zip_in_an_unrecorded_code_page_garbles_no_class(read, tmp_path):
    with pytest.raises(UserError, match=r"does not record the code page.*unzip -O"):
        read(code_page_zip(tmp_path / "a.zip", files("{label}/{name}.jpg")))
    assert len(read(code_page_zip(tmp_path / "b.zip", files("Imágenes/x{split}/{name} cópia.jpg")))) == 12


def test_empty_class_folders_are_not_blamed_on_the_drive(read, tmp_path):
    (tmp_path / "source/rot").mkdir(parents=True)
    with pytest.raises(UserError, match="has folders, but no files"):
        read(tmp_path / "source")


def test_the_overview_names_the_columns_the_split_the_classes_and_what_is_left_out(tmp_path):
    dataset = Dataset(source=store(WITH_SPLIT["a split column"] | UNLABELLED, tmp_path / "in"))
    assert Overview.of(list_source(dataset, tmp_path / "ws", tmp_path), dataset).lines("d") == [
        "d: read from a.csv, with the file in 'file', the label in 'kind', the split in 'usage'. "
        "The split is yours (6 train, 3 val, 3 test).",
        "d: 12 pictures in 3 classes: esca (4), rot (4), tizón (4). Left out: 4 not in the table (such as u0.jpg).",
    ]


def test_a_dry_run_writes_nothing(tmp_path, workspace):
    source = store(TWO_LABELS, tmp_path / "in")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for place in (Workspace(tmp_path / "new"), workspace):
        said = vendimia(place, "run", source, "--dry-run", "--set", "columns.label=soil", "--json").stdout
        assert json.loads(said)["in"]["classes"] == {"dry": 6, "wet": 6}
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
