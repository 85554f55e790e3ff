"""A label is in the names of its time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vendimia.data.naming import Naming
from vendimia.errors import UserError

SWAP, SHIFT = {"a": "b", "b": "a"}, {"a": "b", "b": "c"}


# The settings so far, how many there were when the labels were given, today's source, and each label's name today.
@pytest.mark.parametrize(
    ("renames", "time", "source", "expected"),
    [
        ([SWAP], 0, "ab", {"a": "b", "b": "a"}),
        ([SWAP], 1, "ab", {"a": "a", "b": "b"}),
        ([SWAP, {}], 1, "ab", {"a": "b", "b": "a"}),
        ([SHIFT], 0, "ab", {"a": "b", "b": "c"}),
        ([SHIFT], 1, "ab", {"b": "b", "c": "c"}),
        ([SHIFT], 0, "a", {"a": "b", "b": "c"}),  # a folder is missing, or only labels know the class
        ([SHIFT], 0, "b", {"a": "b", "b": "c"}),
        ([{"a": "b"}], 1, "a", {"a": "b", "b": "b", "new": "new"}),  # a person still uses the old name
        ([{"a": "b"}, {"a": "c"}], 0, "a", {"a": "c", "b": "c"}),  # as earlier releases stored both
        ([{"a": "b"}, {"a": "c"}], 1, "a", {"b": "c"}),
        ([{"a": "b"}, {"a": "c"}], 1, "z", {"b": "c"}),
        ([{"a": "b"}, {"a": "c", "d": "b"}], 1, "ad", {"b": "c", "d": "b"}),
        ([{"a": "b"}, {}], 1, "a", {"b": "a"}),
        ([{"a": "b"}, {}], 1, "z", {"b": "a"}),
        ([{"a": "b"}, {}], 0, "ab", {"a": "a", "b": "b"}),  # a merge is undone
        ([{"a": "b"}, {}], 0, "z", {"a": "a", "b": "b"}),
        ([{"a": "b"}, {}], 1, "ab", {"b": "b"}),
        ([{"a": "b"}, {"a": "a"}], 0, "b", {"a": "a"}),
        ([{"a": "c", "b": "c"}, {}], 1, "ab", {"c": "c"}),  # nobody can tell which it was
        ([{"a": "b"}], 0, "b", {"a": "b"}),  # the folder was renamed too
        ([{"a": "b"}, {}], 0, "b", {"a": "b"}),
        ([{"a": "b"}, {}], 1, "b", {"b": "b"}),
        ([{"a": "b"}, {}], 2, "b", {"a": "a"}),  # a new class takes the name that has become free
        ([{"a": "b"}, SHIFT], 0, "b", {"a": "c"}),
        ([{"a": "b"}, SHIFT], 1, "c", {"b": "c"}),
        ([{"a": "b"}, {}, {"b": "c"}], 0, "c", {"a": "c"}),
        ([{"Rot": "black  rot"}], 0, ["rot"], {"ROT": "black rot", "": ""}),
    ],
)
def test_what_a_label_is_called_today(renames, time, source, expected):
    today = Naming(renames, list(source)).since(renames[:time])
    assert {label: today(label) for label in expected} == expected


@given(st.lists(st.permutations("abcdef"), min_size=1, max_size=5), st.integers(0, 5))
def test_a_label_stays_with_its_folder_through_any_renaming(orders, time):
    renames = [{old: new for old, new in zip("abc", order, strict=False) if old != new} for order in orders]
    then, today = [{}, *renames[:time]][-1], Naming(renames, list("abc")).since(renames[:time])
    assert [today(then.get(folder, folder)) for folder in "abc"] == [renames[-1].get(each, each) for each in "abc"]


def test_a_version_of_an_earlier_release_is_translated_by_todays_classes():
    assert Naming().since([{"a": "b"}], ["a", "z"])("b") == "a"
    assert Naming().since([{"a": "b"}], ["a", "b"])("b") == "b"


def test_an_entry_that_could_not_reach_the_source_is_refused_only_when_it_is_added():
    with pytest.raises(UserError, match="write `a: c` in place of `a: b`"):
        Naming([{"a": "b"}, SHIFT], ["a"], is_new=True).check_last_change()
    Naming([{"a": "b"}, SHIFT], ["a", "b"], is_new=True).check_last_change()
    Naming([{"a": "b"}, SHIFT], ["a"]).check_last_change()
    Naming([SHIFT], ["a"], is_new=True).check_last_change()


def test_a_new_entry_that_renames_nothing_is_pointed_out():
    naming = Naming([{"lotos": "lily", "llama": "lama", "emu": "bird"}], ["lotus", "llama"], is_new=True)
    assert naming.unused(["lotus", "lama", "bird"]) == [
        "The setting 'rename' has 'lotos', which is no class: did you mean 'lotus'?"
    ]
