import hashlib
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vendimia.config.schema import Balance, Split
from vendimia.data import balance
from vendimia.data.ledger import read_ledger, write_ledger
from vendimia.data.links import NEAR_COPY, Link
from vendimia.data.records import Fingerprint, SourceFile
from vendimia.data.split import check_splits, describe_moves, place
from vendimia.errors import UserError

PRINTS = {}


def picture(number, label="a", looks_like=None, **fields):
    """A file; pictures with the same `looks_like` are near-copies."""
    look = number if looks_like is None else looks_like
    content = hashlib.sha256(f"{number}/{look}".encode()).hexdigest()
    rng = np.random.default_rng(look)
    PRINTS[content] = Fingerprint(hash=content, dhash=rng.bytes(32), thumbnail=rng.bytes(24 * 24 * 3))
    return SourceFile(**{"file": f"{number}.jpg", "hash": content, "label": label, **fields})


def run(files, ledger=(), weak=(), **settings):
    """`weak` pairs files that weak evidence links."""
    looks, links = {}, [Link(a.hash, b.hash, "frame numbers", "", firm=False) for a, b in weak]
    if settings.get("by") != "photo":
        pairs = ((file.hash, looks.setdefault(PRINTS[file.hash].dhash, file.hash)) for file in files)
        links += [Link(a, b, NEAR_COPY, "", firm=True) for a, b in pairs if a != b]
    rows, entries = place(files, PRINTS, links, ledger, Split(**settings), 0)
    return rows, [*ledger, *entries]


def sizes(rows):
    return Counter((row.label, row.split) for row in rows if row.status == "ok")


def test_each_class_is_split_70_20_10_also_when_it_arrives_bit_by_bit():
    files, ledger = [picture(n, "ab"[n % 4 == 0]) for n in range(400)], []
    for count in range(50, 401, 7):
        rows, ledger = run(files[:count], ledger)
    expected = {
        ("a", "train"): 210,
        ("a", "val"): 60,
        ("a", "test"): 30,
        ("b", "train"): 70,
        ("b", "val"): 20,
        ("b", "test"): 10,
    }
    assert sizes(rows) == pytest.approx(expected, abs=1)


def test_a_users_split_is_kept_and_validation_is_carved_from_training():
    rows, _ = run([picture(n, split="test" if n < 5 else "train") for n in range(100)])
    assert [row.split == "test" for row in rows] == [n < 5 for n in range(100)]
    assert sizes(rows)["a", "val"] == pytest.approx(21, abs=1)
    declared = [picture(n, split=["train", "val", "test"][n % 3]) for n in range(30)]
    assert [row.split for row in run(declared)[0]] == [row.split for row in declared]


def test_the_training_side_of_a_leak_is_left_out_and_names_its_twin():
    rows, _ = run(
        [
            picture(1, split="test", group="leaf"),
            picture(1, split="train", file="copy.jpg"),
            picture(2, split="train", looks_like=1),
            picture(3, split="train", group="leaf"),
        ]
    )
    kinds = ["copy of", "near-copy of", "same group as"]
    assert [row.status for row in rows] == ["ok", *(f"leak: {kind} a test picture" for kind in kinds)]
    assert {row.twin for row in rows[1:]} == {"1.jpg"}


def test_identical_pictures_count_once_or_not_at_all():
    rows, _ = run([picture(1), picture(1, file="again"), picture(2), picture(2, "b", file="other")])
    assert [row.status for row in rows] == ["ok", "duplicate", "conflicting labels", "conflicting labels"]
    assert rows[1].split == rows[0].split == "train"


def test_a_group_that_comes_to_straddle_drawn_splits_trains_whole():
    rows, ledger = run([picture(n, group=f"g{n}") for n in range(100)])
    train, test = (next(n for n, row in enumerate(rows) if row.split == split) for split in ("train", "test"))
    files = [*(picture(n, group=f"g{n}") for n in range(100)), picture(999, looks_like=train, group=f"g{test}")]
    after, longer = run(files, ledger)
    assert [row.split for row in after] == [*("train" if n == test else r.split for n, r in enumerate(rows)), "train"]
    assert {row.status for row in after} == {"ok"}
    assert describe_moves(ledger, longer[len(ledger) :])[0].startswith("1 held-out pictures now train")


@pytest.mark.parametrize("found", ["declared", "by weak evidence"])
def test_groups_that_appear_late_cost_no_picture_and_are_drawn_anew(found):
    files = [picture(n, "ab"[n // 400]) for n in range(800)]
    _, ledger = run(files)
    weak = [(files[n], files[n + 1]) for n in range(800) if n % 4 < 3 and found != "declared"]
    files = [replace(file, group="" if weak else f"leaf {n // 4}") for n, file in enumerate(files)]
    rows, longer = run(files, ledger, weak)
    assert sizes(rows) == {
        (label, split): n for label in "ab" for split, n in (("train", 280), ("val", 80), ("test", 40))
    }
    assert all(len({row.split for row in rows[n : n + 4]}) == 1 for n in range(0, 800, 4))
    assert "drawn anew" in describe_moves(ledger, longer[len(ledger) :])[1]
    assert run(files, longer, weak) == (rows, longer)


def test_a_few_weak_links_across_splits_move_nothing_and_leave_nothing_out():
    files = [picture(n, split="test" if n < 30 else "train") for n in range(200)]
    rows, ledger = run(files)
    train, val = ([file for file, row in zip(files, rows, strict=True) if row.split == s] for s in ("train", "val"))
    new = picture(999, split="train")
    after, _ = run([*files, new], ledger, [(files[0], train[0]), (val[0], new), (new, train[1]), (train[2], train[3])])
    assert [(row.split, row.status) for row in after] == [*((row.split, "ok") for row in rows), ("val", "ok")]
    assert len({row.group for row in after}) == 199


def test_weak_links_that_expose_a_users_test_split_count_in_every_run():
    files = [picture(n, split="test" if n < 20 else "train") for n in range(400)]
    weak, ledger = [(files[n], files[100 + n]) for n in range(5)], []
    for count in (399, 400):
        rows, ledger = run(files[:count], ledger, weak)
        assert [n for n, row in enumerate(rows) if row.status != "ok"] == list(range(100, 105))


def test_a_late_group_draws_no_other_class_anew():
    files = [picture(n, "ab"[n % 2]) for n in range(200)]
    rows, ledger = run(files)
    train, test = (next(n for n, r in enumerate(rows) if (r.label, r.split) == ("a", s)) for s in ("train", "test"))
    left = [n for n, row in enumerate(rows) if (row.label, row.split) != ("b", "val")]
    after, _ = run([replace(files[n], group="late" * (n in (train, test))) for n in left], ledger)
    assert [n for n, row in zip(left, after, strict=True) if row.split != rows[n].split] == [test]


def test_confirming_a_guess_leaves_its_held_out_group_where_it_is():
    files = [picture(n) for n in range(20)]
    rows, ledger = run(files)
    guess = picture(50, looks_like=[row.split for row in rows].index("test"), labelled_by="model", split="train")
    _, ledger = run([*files, guess], ledger)
    after, _ = run([*files, replace(guess, labelled_by="person", split="")], ledger)
    assert [row.split for row in after] == [*(row.split for row in rows), "test"]


def test_classes_are_balanced_by_weight_when_their_groups_differ_in_size():
    bursts = [picture(n, group=f"g{n // 5}", split="train") for n in range(100)]
    singles = [picture(100 + n, "b", group=str(n), split="train") for n in range(10)]
    balance.oversample(bursts + singles, Balance())
    assert {(row.label, row.repeats) for row in bursts + singles} == {
        ("a", 1),
        ("b", 10),
    }


def test_a_burst_counts_as_one_picture():
    rows, _ = run([picture(n, looks_like=min(n, 20)) for n in range(2020)])
    assert Counter(row.split for row in rows[:20]) == pytest.approx({"train": 14, "val": 4, "test": 2}, abs=1)
    assert {row.split for row in rows[20:]} == {"train"}


def test_corrections_train_unless_they_belong_to_a_held_out_group():
    source = [picture(n, split="test" if n < 3 else "train") for n in range(20)]
    rows, ledger = run(source)
    val = next(n for n, row in enumerate(rows) if row.split == "val")
    corrections = [
        picture(100 + n, looks_like=look, labelled_by="person") for n, look in enumerate([0, val, *range(50, 70)])
    ]
    after, _ = run(source + corrections, ledger)
    assert [row.split for row in after[:20]] == [row.split for row in rows]
    assert after[20].status == "leak: near-copy of a test picture"
    assert [row.split for row in after[21:]] == ["val", *["train"] * 20]


def test_corrections_that_an_earlier_release_held_out_go_to_training():
    _, ledger = run([picture(n) for n in range(20)])
    rows, _ = run([picture(n, labelled_by="person") for n in range(20)], ledger)
    assert {row.split for row in rows} == {"train"}


def test_a_saved_picture_and_a_training_picture_exclude_each_other_and_the_first_stays():
    source = [picture(n, split="train") for n in range(30)]
    rows, ledger = run(source)
    trained = next(n for n, row in enumerate(rows) if row.split == "train")
    saved = [
        picture(100 + n, label, look, labelled_by="saved", split="set:x")
        for n, (label, look) in enumerate([("a", trained), ("a", 77), ("z", 78)])
    ]
    files = [*source, *saved, picture(200, looks_like=77, labelled_by="person")]
    after, longer = run(files, ledger)
    assert after[:30] == rows
    assert [row.status for row in after[30:]] == [
        "in a saved set, but has a copy in training",
        "ok",
        "in a saved set, but of no known class",
        "leak: copy of a saved set's picture",
    ]
    assert (after[31].split, longer) == ("set:x", ledger)


def test_resaved_pictures_follow_the_ones_they_replace():
    before, ledger = run([picture(n) for n in range(40)])
    after, _ = run([picture(100 + n, looks_like=n) for n in range(40)], ledger)
    assert [row.split for row in after] == [row.split for row in before]


def test_the_models_guesses_only_ever_train():
    held_out = picture(0, split="val")
    guesses = [picture(n, labelled_by="model", split="train") for n in range(1, 30)]
    rows, _ = run([held_out, *guesses, picture(50, looks_like=0, labelled_by="model", split="train")])
    assert {row.split for row in rows[1:]} == {"train"}
    assert [row.status == "ok" for row in rows] == [True] * 30 + [False]


def test_a_persons_correction_outranks_the_source_and_keeps_the_split():
    rows, _ = run([picture(1, split="test"), picture(1, "b", file="f", labelled_by="person"), picture(2, "b")])
    assert [(row.status, row.split) for row in rows[:2]] == [("relabelled by a person", "test"), ("ok", "test")]


def test_by_photo_ignores_groups_and_leaves_the_honest_split_alone():
    files = [picture(n, group=f"g{n // 4}") for n in range(200)]
    honest, ledger = run(files)
    by_photo, ledger = run(files, ledger, by="photo")
    assert any(len({row.split for row in by_photo[n : n + 4]}) > 1 for n in range(0, 200, 4))
    assert run(files, ledger)[0] == honest


def test_one_giant_group_is_explained():
    with pytest.raises(UserError, match="near_copies"):
        check_splits(run([picture(n, "ab"[n % 2], looks_like=0) for n in range(20)])[0])


FILES = st.lists(
    st.tuples(
        st.sampled_from("ab"),
        st.integers(0, 40),
        st.sampled_from(["", "", "", "g1", "g2", "g3"]),
        st.sampled_from(["", "", "train", "val", "test"]),
    ),
    min_size=1,
    max_size=40,
).map(
    lambda rows: [
        picture(n, label, look, group=group, split=split) for n, (label, look, group, split) in enumerate(rows)
    ]
)


@given(FILES, st.randoms(use_true_random=False))
def test_nothing_straddles_and_only_late_groups_move_as_pictures_come_go_and_are_renamed(files, random):
    ledger, last = [], {}
    for turn in range(4):
        present = [
            replace(file, file=f"{turn}-{random.random()}-{file.file}") for file in files if random.random() < 0.7
        ]
        rows, longer = run(present, ledger)
        assert longer[: len(ledger)] == ledger
        assert [row.file for row in rows] == [file.file for file in present]
        ledger, splits, before = longer, defaultdict(set), defaultdict(set)
        for file, row in zip(present, rows, strict=True):
            before[row.group].update([last[row.hash]] if row.hash in last else ["new"] * bool(file.split))
        if all(len(found) <= 1 for found in before.values()):
            assert all(last.get(row.hash, row.split) == row.split for row in rows)
        last |= {row.hash: row.split for row in rows}
        for file, row in zip(present, rows, strict=True):
            if row.status == "ok":
                splits[PRINTS[row.hash].dhash].add(row.split)
                splits[file.group or row.hash].add(row.split)
        assert all(len(found) == 1 for found in splits.values())
        assert run(present, ledger) == (rows, ledger)


def test_the_ledger_reads_back_and_refuses_what_it_cannot_trust(tmp_path):
    _, ledger = run([picture(n, group="a,b") for n in range(5)])
    write_ledger(path := tmp_path / "ledger.csv", ledger)
    assert read_ledger(path) == ledger
    path.write_text(path.read_text() + "<<<<<<< HEAD\n")
    with pytest.raises(UserError, match="line 8 is damaged"):
        read_ledger(path)
