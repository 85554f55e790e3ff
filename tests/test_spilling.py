from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vendimia import spilling
from vendimia.spilling import Buckets, DiskArray, Spilled, in_parts, scratch_file

selections = st.one_of(st.slices(30), st.lists(st.integers(0, 29), max_size=40).map(lambda rows: np.array(rows, int)))


@given(st.integers(1, 30), selections, st.slices(40))
def test_a_disk_array_is_indexed_as_an_array_is(size, first, second):
    values = np.arange(90, dtype=np.float16).reshape(30, 3)
    stored = DiskArray(None, in_parts(values, size))
    with patch.object(spilling, "_MAX_READ", size):
        assert np.array_equal(stored[first][second], values[first][second])
    assert np.array_equal(stored[values[:, 0] % 2 == 0], values[::2])


@given(st.lists(st.lists(st.integers(0, 50), max_size=20), max_size=5), st.lists(st.integers(0, 50), max_size=4))
def test_sorting_each_bucket_sorts_them_all(parts, bounds):
    buckets = Buckets(np.array(sorted(bounds)), np.int64, None)
    for part in parts:
        buckets.add(keys := np.array(part, np.int64), keys)
    assert [key for bucket in buckets for key in sorted(bucket)] == sorted(key for part in parts for key in part)


def test_spilled_bytes_come_back_and_leave_no_file(tmp_path):
    file, texts = scratch_file(tmp_path), [b"one", b"", b"three"]
    spilled = [Spilled(file, each) for each in texts]
    file.flush()
    assert (list(map(bytes, spilled)), list(tmp_path.iterdir())) == (texts, [])
