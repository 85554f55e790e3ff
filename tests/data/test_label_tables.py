import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vendimia.data.label_csv import read_labels
from vendimia.errors import UserError
from vendimia.tables import as_text, from_text, write_csv

CLEAN = "file,label,group,split\na/1.jpg,NA,7,train\na/2.jpg,007,,val\n"


def read(text):
    data = text if isinstance(text, bytes) else text.encode()
    return [(row.file, row.label, row.group, row.split) for row in read_labels(data, "labels.csv")]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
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
        ("a/1.jpg,cat\n", "no header line"),
        ("file,label,label\n", "two columns called 'label'"),
        ("file,label\na,1.jpg,cat\n", "line 2 has more cells"),
        ("file,label\n,cat\n", "line 2: the label 'cat' has no file"),
        ('file,label\na.jpg,"cat\nb.jpg,dog\n', "quote that is not closed"),
        ("file,label,split\na.jpg,cat,later\n", "line 2: the split 'later'"),
        ("file,label\nñ.jpg,cat\n".encode("cp1252"), "CSV UTF-8"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_what_is_unclear_is_named(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_formula_stays_text_and_a_number_stays_a_number():
    stream = io.StringIO()
    write_csv(stream, ["a"], [["=1+1.jpg"], ["@x"], ["-cmd"], ["-1"], ["b=c"]])
    assert stream.getvalue().split() == ["a", "'=1+1.jpg", "'@x", "'-cmd", "-1", "b=c"]


@given(st.text("='+-@1a", max_size=5))
def test_guarded_cells_read_back_as_they_were(cell):
    assert from_text(as_text(cell)) == cell
