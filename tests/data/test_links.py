import functools
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from tests.scenes import EDITS, scene
from vendimia.data import links, neighbours
from vendimia.data.groups import Components
from vendimia.data.hints import FRAMES, NAME, TIME, Picture, original_name
from vendimia.data.links import find_links, verify_here
from vendimia.data.synthetic import draw_leaf
from vendimia.files import digest
from vendimia.images.capture import Capture
from vendimia.images.fingerprint import difference_hash, thumbnail
from vendimia.images.keypoints import keypoints


def picture(image, file="a.jpg", label="a"):
    prints = {"dhash": difference_hash(image), "thumbnail": thumbnail(image), "keypoints": keypoints(image)}
    return Picture(hash=digest(image.tobytes().hex()), file=file, label=label, **prints)


def featureless(number, file, label="a", capture=None):
    """Only its name, time and embedding can link it."""
    rng = np.random.default_rng(number)
    prints = {"dhash": rng.bytes(32), "thumbnail": rng.bytes(24 * 24 * 3), "keypoints": b"\0"}
    return Picture(hash=digest(number), file=file, label=label, capture=capture, **prints)


def embedded(subjects):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(max(subjects) + 1, 200))
    return (centres[subjects] + 0.5 * rng.normal(size=(len(subjects), 200))).astype(np.float16)


def linked(pictures, embeddings, verify=verify_here):
    rows = {each.hash: row for row, each in enumerate(pictures)}
    return find_links(pictures, None if embeddings is None else lambda keys: embeddings[[*map(rows.get, keys)]], verify)


def groups(pictures, embeddings=None, verify=verify_here):
    """The pictures' indices, by group."""
    joined, members = Components(), defaultdict(list)
    for link in (found := linked(pictures, embeddings, verify)):
        joined.join(link.first, link.second)
    for index, each in enumerate(pictures):
        members[joined[each.hash]].append(index)
    assert len(found) == len(pictures) - len(members)
    return list(members.values())


@functools.cache
def edited_set():
    return [picture(edit(scene(seed))) for seed in range(4) for edit in (Image.Image.copy, *EDITS.values())]


def test_edited_copies_are_grouped_whatever_their_names():
    assert groups(edited_set()) == np.arange(len(edited_set())).reshape(4, -1).tolist()


def test_no_pair_is_verified_twice():
    asked = []

    def verify(pairs):
        asked.extend((a.hash, b.hash) for a, b in pairs)
        return [None] * len(pairs)

    find_links(edited_set(), None, verify)
    assert 0 < len(asked) == len(set(asked)) <= 3 * len(edited_set())
    assert all(a < b for a, b in asked)


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.integers(0, 96))
def test_the_order_of_the_pictures_does_not_matter(seed, count):
    pictures = [*(featureless(n, f"IMG_{n}.jpg") for n in range(60)), *edited_set()][:count]
    embeddings = embedded([n // 4 for n in range(96)])[:count]
    order = np.random.default_rng(seed).permutation(count)
    assert linked([pictures[n] for n in order], embeddings[order]) == linked(pictures, embeddings)


def test_the_demo_leaves_stay_apart():
    leaves = [
        picture(draw_leaf(label, n), f"leaf-{n:04}.jpg", label) for label in ("healthy", "rot") for n in range(36)
    ]
    assert find_links(leaves, None) == []


def test_different_things_on_one_backdrop_stay_apart():
    pictures = []
    for n in range(8):
        image = scene(0)
        image.paste(scene(n + 1).crop((0, 0, 30, 30)), (20 + 12 * n, 60))
        pictures.append(picture(image, label=str(n)))
    assert find_links(pictures, None) == []


def test_classes_that_differ_only_in_colour_stay_apart():
    grey = scene(0).convert("L")
    assert find_links([picture(ImageOps.colorize(grey, c, "white"), label=c) for c in ("red", "blue")], None) == []


def test_a_mislabelled_copy_is_found():
    (link,) = find_links([picture(scene(0)), picture(ImageOps.mirror(scene(0)), label="b")], None)
    assert link.detail.endswith("matching points, mirrored")


def burst(count):
    """Sixteen real frames, and others whose hashes differ from theirs in a few bits."""
    rng, frames = np.random.default_rng(0), []
    for n in range(16):
        image = scene(0)
        ImageDraw.Draw(image).circle((40 + n, 80), 4, "white")
        frames.append(picture(image))
    for n in range(count):
        bits = np.frombuffer(frames[n % 16].dhash, np.uint8) ^ np.packbits(rng.random(256) < 0.01)
        yield replace(frames[n % 16], hash=digest(n), file=f"frame{n}.jpg", dhash=bits.tobytes())


@pytest.mark.parametrize("count", [200, 2000])
def test_a_burst_is_one_group_for_one_comparison_a_frame(count, monkeypatch):
    compared, look_alike = [], links.look_alike
    monkeypatch.setattr(links, "look_alike", lambda *pair, closely: compared.append(1) or look_alike(*pair))
    pictures = [*burst(count), *(picture(scene(n), f"frame{count + n}.jpg") for n in range(1, 21))]
    found = groups(pictures, verify=lambda pairs: compared.extend(pairs) or verify_here(pairs))
    assert [len(group) for group in found] == [count] + [1] * 20
    assert len(compared) < count + 100
    assert len(groups(pictures[:count])) == 1


@pytest.mark.parametrize(
    ("kind", "describe"),
    [
        (FRAMES, lambda n: {"file": f"{digest(n)}___Black rot {n:04}.JPG"}),
        (FRAMES, lambda n: {"file": f"{'train' if n % 3 else 'test'}/IMG_{n}.jpg"}),
        (FRAMES, lambda n: {"file": f"take{n // 4}/{n % 4}.jpg"}),
        (FRAMES, lambda n: {"file": f"video_{30 * n}.jpg"}),
        (TIME, lambda n: {"file": "a.jpg", "capture": Capture(100 * (n // 4) + n, "Acme")}),
        (NAME, lambda n: {"file": f"{digest(n // 4)[:8]}x_jpg.rf.{digest(n)}.jpg"}),
    ],
)
def test_photos_of_one_subject_need_both_a_hint_and_alike_features(kind, describe):
    pictures, subjects = [featureless(n, **describe(n)) for n in range(200)], [n // 4 for n in range(200)]
    found = groups(pictures, embedded(subjects))
    assert all(len(group) % 4 == 0 for group in found)
    assert len(found) >= 38
    assert {link.kind for link in linked(pictures, embedded(subjects))} == {kind}
    assert linked(pictures, embedded(np.random.default_rng(0).permutation(subjects))) == []


def test_the_numbered_results_of_one_search_stay_apart():
    pictures = [featureless(n, f"wheel{n}.jpg" if n < 15 else f"images ({n}).jpg") for n in range(300)]
    assert linked(pictures, embedded([max(n, 14) for n in range(300)])) == []


def test_a_slow_drift_does_not_chain_a_whole_class():
    drift = np.random.default_rng(0).normal(size=(400, 200)).cumsum(axis=0).astype(np.float16)
    sizes = [len(group) for group in groups([featureless(n, f"{n}.jpg") for n in range(400)], drift)]
    assert max(sizes) <= 40
    assert len(sizes) < 20


@pytest.mark.parametrize(
    "file", ["x_jpg.rf.0a1b.jpg", "a/X_flipLR.JPG", "x_rot90.png", "x (1).jpg", "x - Copy (2).jpg", "aug_x_aug_3.jpg"]
)
def test_what_an_export_adds_to_a_name_is_removed(file):
    name, convention = original_name(file)
    assert (name, bool(convention)) == ("x", True)
    assert original_name("carrot12.jpg") == ("carrot12", "")


def test_corners_that_are_sorted_on_disk_propose_the_same_pairs(monkeypatch, tmp_path):
    sketches = [each.keypoints for each in edited_set()]
    in_memory = neighbours.sharing_corners(sketches)
    monkeypatch.setattr(neighbours, "_CORNERS_PER_BUCKET", 200)
    assert len(in_memory) > len(sketches)
    assert neighbours.sharing_corners(sketches, tmp_path).tolist() == in_memory.tolist()
