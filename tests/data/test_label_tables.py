import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vendimia.config.schema import Dataset
from vendimia.data.lookup import Files
from vendimia.data.reading import read_table
from vendimia.errors import UserError
from vendimia.tables import as_text, from_text, write_csv

CLEAN = "file,label,group,split\na/1.jpg,NA,7,train\na/2.jpg,007,,val\n"


def read(text):
    data = text if isinstance(text, bytes) else text.encode()
    rows, _ = read_table("labels.csv", data, Files(lambda: ["a/1.jpg", "a/2.jpg", "a.jpg"]), Dataset(source="-"))
    return [(row.file, row.label, row.group, row.split) for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.encode("utf-16"),
        "Count,2\n" + CLEAN,
        "Photo,Ana's survey\n\n" + CLEAN,
        "\ufeffLeaves, 2026;;;\r\n;;;\r\nFile;Label;Group;Split\r\n"
        "a\\1.jpg;NA;7;Training\r\n;;;\r\na\\2.jpg;007;;VALID\r\n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        CLEAN.replace(",", " , "),
        'notes,split,"Class",File Name,group,\n"x, y",train,NA,a/1.jpg,7,\n,val,"007",a/2.jpg\n\n',
        CLEAN.replace("\na/2", "\nfile,label,group,split\na/2"),
    ],
)
def test_as_people_save_it(text):
    assert read(text) == [("a/1.jpg", "NA", "7", "train"), ("a/2.jpg", "007", "", "val")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,size\nx,9\n", "No column of labels.csv names pictures"),
        ("file,label\na.jpg,кот\n".encode("cp1251"), "CSV UTF-8"),
        ("file,width\na/1.jpg,1.5\na/2.jpg,2.5\n", "No column of labels.csv looks like a label"),
        ("file,label,label\n", "two columns called 'label'"),
        ("file,label\na,1.jpg,cat\n", "line 2 has more cells"),
        ("file,label\n,cat\n", "line 2: the label 'cat' has no file"),
        ('file,label\na.jpg,"cat\nb.jpg,dog\n', "quote that is not closed"),
        ("file,label,split\na.jpg,cat,later\n", "line 2: the split 'later'"),
        (bytes(range(256)), "CSV UTF-8"),
    ],
)
def test_what_is_unclear_is_named(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


@given(
    st.lists(
        st.sampled_from(["pudrición", "tizón", "sã", "Größe", "año", "mûr", "Æble", "sana"]), min_size=2, max_size=40
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_excels_encodings_give_the_same_labels(labels, encoding):
    text = "file;label\r\n" + "".join(f"{n * 7919:06x}.jpg;{label}\r\n" for n, label in enumerate(labels))
    assert [label for _, label, _, _ in read(text.encode(encoding))] == labels


@given(st.text(st.characters(categories=["L"]), min_size=1, max_size=6))
def test_utf_8_is_never_taken_for_another_encoding(label):
    assert read(f"file,label\na.jpg,{label}\n")[0][1] == label


def test_a_formula_stays_text_and_a_number_stays_a_number():
    stream = io.StringIO()
    write_csv(stream, ["a"], [["=1+1.jpg"], ["@x"], ["-cmd"], ["-1"], ["b=c"]])
    assert stream.getvalue().split() == ["a", "'=1+1.jpg", "'@x", "'-cmd", "-1", "b=c"]


@given(st.text("='+-@1a", max_size=5))
def test_guarded_cells_read_back_as_they_were(cell):
    assert from_text(as_text(cell)) == cell
