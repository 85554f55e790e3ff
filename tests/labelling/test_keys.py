"""The review page's number keys."""

from hypothesis import given
from hypothesis import strategies as st

from vendimia.labelling.keys import KEYS, assign, number_keys
from vendimia.labelling.pool import Pool


@given(st.lists(st.dictionaries(st.sampled_from("abcdefghijkl"), st.integers(0, 99)), max_size=6))
def test_a_class_keeps_its_key_and_no_key_is_free_while_a_class_has_none(days):
    keys = []
    for sizes in days:
        earlier, keys = keys, assign(keys, sizes)
        assert all(keys[key] == name for key, name in enumerate(earlier) if name in sizes)
        assert len(set(keys) & set(sizes)) == len(list(filter(None, keys))) == min(KEYS, len(sizes))


def test_of_more_than_nine_classes_the_largest_get_the_keys():
    assert assign([], {name: size for size, name in enumerate("abcdefghijk")}) == list("kjihgfedc")


def test_a_key_follows_its_class_through_a_rename(named):
    assert number_keys(Pool(named, "colours"), dict.fromkeys(["Blue", "Green", "Red"], 1)) == ["Blue", "Green", "Red"]
    named.params.write_text(named.params.read_text().replace("rename: {}", "rename: {Blue: Navy, Red: Crimson}"))
    renamed = dict.fromkeys(["Crimson", "Green", "Navy"], 1)
    assert number_keys(Pool(named, "colours"), renamed) == ["Navy", "Green", "Crimson"]
