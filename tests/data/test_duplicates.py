import io
import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from vendimia.data.neighbours import close_hashes
from vendimia.data.synthetic import draw_leaf
from vendimia.images.fingerprint import difference_hash, look_alike, thumbnail


def close_pairs(dhashes):
    return sorted({tuple(pair) for pairs in close_hashes(dhashes) for pair in pairs.tolist()})


@given(st.integers(0, 10**6), st.sampled_from([0.02, 0.5]))
def test_the_bucketed_search_finds_nearly_all_pairs_and_no_others(seed, density):
    rng = np.random.default_rng(seed)
    bits = (rng.random((6, 256)) < density).repeat(8, axis=0) ^ (rng.random((48, 256)) < 0.024)
    pairs = [(i, j) for i, j in itertools.combinations(range(48), 2) if (bits[i] ^ bits[j]).sum() <= 12]
    found = close_pairs([np.packbits(row).tobytes() for row in bits])
    assert set(found) <= set(pairs)
    assert len(found) >= 0.9 * len(pairs)


def test_a_smaller_recompressed_copy_is_found():
    leaf, buffer = draw_leaf("rot", 1, 256), io.BytesIO()
    leaf.resize((180, 180)).save(buffer, "JPEG", quality=80)
    pictures = [leaf, draw_leaf("rot", 2, 256), Image.open(buffer)]
    assert list(close_pairs([difference_hash(picture) for picture in pictures])) == [(0, 2)]
    assert look_alike(thumbnail(leaf), thumbnail(pictures[2]))


def test_different_small_marks_on_white_hash_alike_but_are_told_apart():
    marks = [Image.new("RGB", (200, 200), "white") for _ in range(2)]
    ImageDraw.Draw(marks[0]).ellipse((92, 92, 108, 108), "red")
    ImageDraw.Draw(marks[1]).ellipse((92, 92, 108, 108), "blue")
    assert list(close_pairs([difference_hash(mark) for mark in marks])) == [(0, 1)]
    assert not look_alike(*map(thumbnail, marks))


def test_another_mark_on_the_same_backdrop_is_not_a_close_match():
    marked = [draw_leaf("healthy", 1, 240) for _ in range(2)]
    ImageDraw.Draw(marked[1]).ellipse((110, 110, 126, 126), "black")
    assert look_alike(*map(thumbnail, marked))
    assert not look_alike(*map(thumbnail, marked), closely=True)
