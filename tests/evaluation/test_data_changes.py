"""The gate's checks of today's data against the champion's."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vendimia.data.records import CONFLICT, SourceFile
from vendimia.evaluation.data_changes import SETTLING, compare
from vendimia.evaluation.metrics import Outcome

RELABELLED = "labels that the source changed"


def pictures(label, numbers, **fields):
    rows = (SourceFile(file=f"{label}{n}", hash=f"{label}{n}", label=label, group=f"{label}{n}") for n in numbers)
    return [replace(row, **fields) for row in rows]


def under(label, rows, **fields):
    return [replace(row, label=label, **fields) for row in rows]


def guessed(rows, label, unsure=False):
    return [
        Outcome(hash=r.hash, group=r.group, split="train", label=r.label, predicted=label, unsure=unsure) for r in rows
    ]


A, B, C = (pictures(label, range(100)) for label in "abc")
NEW = pictures("a", range(100, 200))


def changes(today, before=A + B + C, **options):
    usual = {"name_today": str, "guesses": [], "unfamiliar": {}, "unsettled": [], "vanished": []}
    return compare(before, today, **usual | {"accept_shrink": False} | options)


def failed(*args, **options):
    return [check.check for check in changes(*args, **options).checks if check.result == "failed"]


def lost(label):
    return f"pictures that '{label}' lost"


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        (A + B + C + NEW + pictures("d", range(50)), []),
        (under("b", A[:6]) + A[6:] + B + C, []),
        (A[20:] + B + C, []),
        (A[60:] + NEW[:50] + B + C, []),
        (under("a", A[:80], status="forgotten") + A[80:] + B + C, []),
        (A + under("b", A[:20], labelled_by="person") + B + C, []),
        (under("b", A[:15]) + A[15:] + B + C, [RELABELLED]),
        (under("b", A) + under("a", B) + C, [RELABELLED, lost("a")]),
        (under("a2", A[:50]) + A[50:] + NEW + B + C, [RELABELLED, lost("a")]),
        (under("a", A, status=CONFLICT) + under("b", A, status=CONFLICT) + B + C, [RELABELLED, lost("a")]),
        (A + B[:60] + C, [lost("b")]),
        (A + B[:60] + pictures("b", range(200, 240), status="unreadable: truncated") + C, [lost("b")]),
    ],
    ids=[
        *("growth", "a correction", "a clean-up", "a rolling window", "forgotten", "feedback", "wrong labels"),
        *("swapped", "split", "copied into another folder", "half copied", "cut short"),
    ],
)
def test_what_contradicts_the_champions_data(today, expected):
    assert failed(today) == expected


def test_the_sentence_says_what_changed():
    found = changes(under("b", A[:40]) + A[40:] + B[1:] + C + NEW[:2])
    assert found.sentence == "2 pictures added (a 2); 1 picture removed (b 1); 40 pictures relabelled (a → b 40)"
    assert found.disputed == {row.hash for row in A[:40]}


def test_a_renamed_class_is_the_same_class_and_a_shrink_can_be_accepted():
    assert failed(under("x", A) + B + C, name_today=lambda label: label.replace("a", "x")) == []
    assert failed(A[:9] + B + C, accept_shrink=True) == []
    assert failed(B + C, accept_shrink=True, vanished=["a"]) == [lost("a")]


def test_a_burst_of_frames_may_go():
    assert failed(A + B + C, A + B + C + pictures("a", range(500, 999), group="film")) == []


def test_a_swap_shows_in_the_champions_answers_when_every_file_is_new():
    a, b = pictures("a", range(100, 200)), pictures("b", range(100, 200))
    assert failed(a + b + C, guesses=guessed(a, "a") + guessed(b, "b")) == []
    assert failed(a + b + C, guesses=guessed(a, "b") + guessed(b, "a")) == [lost("a")]
    assert failed(a + b + C, guesses=guessed(a, "b", unsure=True)) == []


JUNK = {"unfamiliar": {"a": 1.0}}


def test_a_flood_of_unfamiliar_pictures_waits_for_a_person_but_a_few_do_not():
    assert failed(A + B + C + NEW[:50], **JUNK) == ["pictures of 'a' that are new and unlike the champion's"]
    assert failed(A + B + C + NEW[:40], **JUNK) == []
    assert failed(A + B + C + NEW, unfamiliar={"a": 0.2}) == []
    assert failed(A[:5] + B + C + NEW[:12], A[:5] + B + C, **JUNK) == []


def test_only_pictures_that_came_unfamiliar_may_go_again():
    for answers, settled, expected in ((JUNK, 300, []), ({}, 400, [lost("a")])):
        flooded = changes(A + B + C + NEW, **answers)
        assert flooded.settled == settled
        assert failed(A + B + C, A + B + C + NEW, unsettled=flooded.unsettled) == expected
        assert failed(A[:60] + B + C, A + B + C + NEW, unsettled=flooded.unsettled) == [lost("a")]


def test_unfamiliar_pictures_may_go_only_once_and_not_after_they_have_settled():
    everything = A + B + C + NEW
    unsettled = changes(everything, **JUNK).unsettled
    assert not any(changes(A + B + C, everything, unsettled=unsettled).unsettled)
    for _ in range(SETTLING):
        assert failed(A + B + C, everything, unsettled=unsettled) == []
        unsettled = changes(everything, everything, unsettled=unsettled).unsettled
    assert failed(A + B + C, everything, unsettled=unsettled) == [lost("a")]


def test_junk_does_not_replace_a_class():
    assert lost("a") in failed(NEW + B + C, **JUNK)


def test_a_saved_set_has_no_say_in_the_sources_labels():
    rows = A + B + C + under("b", A[:40], labelled_by="saved")
    assert failed(rows, rows) == []


def test_a_small_class_may_lose_a_picture_or_two_and_a_person_may_correct_any_number():
    assert failed(A[:4] + under("b", A[4:6]) + B + C, A[:6] + B + C) == []
    assert failed(A[:3] + B + C, A[:6] + B + C) == [lost("a")]
    assert failed(A + under("b", A[:60], labelled_by="person") + B + C) == []


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 5), st.booleans()), min_size=1))
def test_growth_alone_never_contradicts(rows):
    today = [
        SourceFile(file=str(n), hash=str(n), label=label, group=str(group)) for n, (label, group, _) in enumerate(rows)
    ]
    found = changes(today, [row for row, (*_, is_old) in zip(today, rows, strict=True) if is_old])
    assert not any(check.value for check in found.checks)
