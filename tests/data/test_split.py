import hashlib
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vendimia.config.schema import Split
from vendimia.data.ledger import read_ledger, write_ledger
from vendimia.data.records import Fingerprint, SourceFile
from vendimia.data.split import check_splits, place
from vendimia.errors import UserError

PRINTS = {}


def picture(number, label="a", looks_like=None, **fields):
    """A file; pictures with the same `looks_like` are near-copies."""
    look = number if looks_like is None else looks_like
    content = hashlib.sha256(f"{number}/{look}".encode()).hexdigest()
    rng = np.random.default_rng(look)
    PRINTS[content] = Fingerprint(hash=content, dhash=rng.bytes(32), thumbnail=rng.bytes(24 * 24 * 3))
    return SourceFile(**{"file": f"{number}.jpg", "hash": content, "label": label, **fields})


def run(files, ledger=(), **settings):
    rows, entries = place(files, PRINTS, ledger, Split(**settings), 0)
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


def test_a_picture_that_joins_two_splits_costs_the_training_side():
    rows, ledger = run([picture(n, group=f"g{n}") for n in range(20)])
    train, test = (next(n for n, row in enumerate(rows) if row.split == split) for split in ("train", "test"))
    files = [*(picture(n, group=f"g{n}") for n in range(20)), picture(99, looks_like=train, group=f"g{test}")]
    after, _ = run(files, ledger)
    assert [row.split for row in after] == [*(row.split for row in rows), "test"]
    assert [n for n, row in enumerate(after) if row.status != "ok"] == [train]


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
def test_nothing_straddles_and_nothing_moves_as_pictures_come_go_and_are_renamed(files, random):
    ledger, first_seen = [], {}
    for turn in range(4):
        present = [
            replace(file, file=f"{turn}-{random.random()}-{file.file}") for file in files if random.random() < 0.7
        ]
        rows, longer = run(present, ledger)
        assert longer[: len(ledger)] == ledger
        assert [row.file for row in rows] == [file.file for file in present]
        ledger, splits = longer, defaultdict(set)
        for file, row in zip(present, rows, strict=True):
            assert first_seen.setdefault(row.hash, row.split) == row.split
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
