"""How a source is read when the classes are named."""

import pytest

from vendimia.config.schema import Dataset, parse_classes
from vendimia.data.reading import read_listing

FILES = ["1.jpg", "2019/2.jpg", "from Ana/AUDI/front/3.jpg", "test/Opel/4.jpg", "none of these/5.jpg", "notes.pdf"]


def labels(files, tables=None, **settings):
    tables, dataset = tables or {}, Dataset(source="-", **{"classes": "Audi, Opel"} | settings)
    rows, _ = read_listing([*files, *tables], lambda name: tables[name].encode(), dataset)
    return {row.file: row.label + f" {row.split}" * bool(row.split) for row in rows if row.status in ("ok", "no label")}


@pytest.mark.parametrize(
    "given",
    [
        "Audi: four rings, Opel",
        " Audi :  four  rings ,Opel,\n",
        "Audi: four rings; Opel;",
        "Audi: four rings\r\n\r\nOpel\r\n",
        ["Audi: four rings", "Opel"],
        [{"Audi": "four rings"}, "Opel"],
        {"Audi": "four rings", "Opel": None},
    ],
)
def test_every_way_to_write_the_classes(given):
    assert parse_classes(given) == {"Audi": "four rings", "Opel": ""}


def test_a_description_may_have_commas_and_a_name_may_be_a_number():
    assert parse_classes("Audi: rings, four; Opel") == {"Audi": "rings, four", "Opel": ""}
    assert list(parse_classes([911, "a", "A"])) == ["911", "a", "A"]


@pytest.mark.parametrize(("given", "cause"), [("Audi Opel", "two"), ("Audi, AUDI", "twice"), ("a, b, : c", "no name")])
def test_a_list_that_cannot_be_meant(given, cause):
    with pytest.raises(ValueError, match=cause):
        parse_classes(given)


def test_only_folders_with_a_class_name_give_labels():
    assert labels(FILES) == dict(zip(FILES, ["", "", "AUDI", "Opel test", "none of these"], strict=False))


def test_a_table_gives_labels_only_if_it_uses_the_names():
    files = ["1.jpg", "2.jpg", "3.jpg", "4.jpg"]
    table = "file,label\n1.jpg,audi\n2.jpg,\n3.jpg,Seat\n"
    assert labels(files, {"some.csv": table}) == {"1.jpg": "audi", "2.jpg": "", "3.jpg": "Seat", "4.jpg": ""}
    credits = "file,photographer\n1.jpg,a\n2.jpg,b\n3.jpg,a\n4.jpg,b\n"
    assert set(labels(files, {"credits.csv": credits}).values()) == {""}


@pytest.mark.parametrize("last", ["reason", "status"])
def test_the_models_guesses_in_a_heap_are_no_labels(last):
    files = ["1.jpg", "2.jpg", "sorted/Audi/3.jpg"]
    tables = {
        "q.csv": f"file,label,confidence,{last}\n1.jpg,Audi,0.9,x\n2.jpg,Opel,0.8,y\n",
        "sorted/decisions.csv": "",
    }
    assert labels(files, tables) == dict.fromkeys(files, "")
