from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.outcomes import answers
from vendimia.data.records import Example
from vendimia.evaluation import screening
from vendimia.models.bundle import Thresholds
from vendimia.models.model import Answers, cascade


def screen_outcomes(seed, count=3000, noise=0.0, rare=0.5):
    """Its mistakes grow rarer as the support rises. A share `noise` of the labels is wrong, whatever the support."""
    rng = np.random.default_rng(seed)
    labels, support = (rng.random(count) < rare).astype(int), rng.uniform(0.5, 1, count)
    noisy = rng.random(count) < noise
    wrong = noisy | (rng.random(count) < 0.5 * np.clip(0.85 - support, 0, 1))
    rows = answers(labels, labels ^ wrong, similarity=0.9, distance=0.1, split="train", cross_validated=True)
    return [replace(row, support=value) for row, value in zip(rows, support.tolist(), strict=True)], noisy


def bars_for(screen):
    """Against a broad network that is always right."""
    return screening.thresholds(screen, {row: replace(each, predicted=each.label) for row, each in enumerate(screen)})


def examples_of(screen):
    return [Example(hash=e.hash, label=e.label, group=e.group, split=e.split, repeats=1) for e in screen]


def kept(outcomes, bars):
    return [each for each in outcomes if not screening.passes(each, bars)]


def test_the_screen_keeps_what_costs_next_to_nothing_on_fresh_pictures():
    bars, fresh = bars_for(screen_outcomes(0)[0]), screen_outcomes(1, 20_000)[0]
    assert len(kept(fresh, bars)) > 0.4 * len(fresh)
    assert sum(not each.is_right for each in kept(fresh, bars)) < 2 * screening.MAX_COST * len(fresh)


def test_wrong_labels_that_the_broad_network_misses_too_do_not_idle_the_screen():
    screen, noisy = screen_outcomes(0, noise=0.05)
    broad = {row: each if noisy[row] else replace(each, predicted=each.label) for row, each in enumerate(screen)}
    assert len(kept(screen, bars_for(screen))) < 0.1 * len(screen)
    probed = screening.for_probe(examples_of(screen), screen)
    assert len(probed) < 0.4 * len(screen)
    assert len(kept(screen, screening.thresholds(screen, {row: broad[row] for row in probed}))) > 0.4 * len(screen)


def test_a_rare_class_is_not_given_up_for_speed():
    screen = answers("a" * 2000 + "b" * 5, "a" * 2005, support=1.0, similarity=0.9)
    screen[-5:] = [replace(each, support=0.9) for each in screen[-5:]]
    assert {each.label for each in kept(screen, bars_for(screen))} == {"a"}


@given(st.integers(0, 9), st.none() | st.integers(0, 200))
def test_the_broad_network_sees_the_corrections_and_every_held_out_picture_that_is_passed_on(seed, max_passed):
    screen = screen_outcomes(seed, 300, noise=0.02, rare=0.2)[0]
    screen = [replace(each, split=("train", "train", "val", "test")[n % 4]) for n, each in enumerate(screen)]
    screen[0] = replace(screen[0], labelled_by="person")
    bars = bars_for(screen)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screening, "SAMPLE", {"train": (20, 1), "val": (10, 1)})
        seen = screening.for_broad(examples_of(screen), screen, bars, max_passed)
    assert 0 in seen
    assert max_passed is None or sum(each.split == "train" for each in seen.values()) <= 21 + max_passed
    passed = {row for row, each in enumerate(screen) if screening.passes(each, bars)}
    assert {row for row in passed if max_passed is None or screen[row].split != "train"} <= seen.keys()


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1))
def test_the_broad_model_answers_what_is_passed_on_unless_it_never_saw_it(rows):
    passed, seen = np.array(rows).T

    def model(column, confidence):
        return Answers(np.eye(2)[[column] * len(confidence)], confidence, *np.ones((2, len(confidence))))

    first, bars = model(0, np.where(passed, 0.5, 0.9)), Thresholds(confidence=0.8, support=0, similarity=0)
    for known, by_broad in ((None, passed), (seen, passed & seen)):
        joined = cascade(first, bars, lambda asked: model(1, np.full(len(asked), 0.7)), known)
        assert (joined.probabilities.argmax(1) == by_broad).all()
        assert ((joined.confidence == 0.7) == by_broad).all()
        assert (joined.screened != by_broad).all()
        assert (np.isfinite(joined.support) == (passed if known is None else seen)).all()
