import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import f1_score

from tests.outcomes import outcomes
from vendimia.config.schema import Gate, Unsure
from vendimia.evaluation.calibration import fit_temperature, fit_thresholds
from vendimia.evaluation.gate import Answers, decide
from vendimia.evaluation.metrics import accuracy_interval, calibration_error, macro_f1
from vendimia.evaluation.selection import choose_winner


def gate(labels, old, new, old_classes="ab", new_classes="ab", **settings):
    def answers(guesses, classes):
        return Answers(list(classes), [{label: float(label == guess) for label in classes} for guess in guesses])

    return decide(list(labels), answers(old, old_classes), answers(new, new_classes), Gate(**settings))


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd")), min_size=1))
def test_macro_f1_is_scikit_learns(pairs):
    truth, guesses = zip(*pairs, strict=True)
    expected = f1_score(truth, guesses, labels=sorted(set(truth)), average="macro", zero_division=0)
    assert macro_f1(truth, guesses) == pytest.approx(expected)


def test_the_interval_is_wilsons_and_widens_when_mistakes_come_in_groups():
    assert accuracy_interval(outcomes(range(10), 100)) == pytest.approx((0.8256, 0.9448), abs=1e-3)
    assert accuracy_interval(outcomes(range(40), 400, per_group=4)) == pytest.approx((0.8256, 0.9448), abs=1e-3)
    assert accuracy_interval(outcomes((), 400, per_group=4))[0] == pytest.approx(0.963, abs=1e-3)


def test_calibration_error():
    assert calibration_error(outcomes(range(200), confidence=0.95)) == pytest.approx(0.15)


def test_the_temperature_undoes_overconfidence_and_few_pictures_prove_little():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(4000, 4))
    targets = np.array([rng.choice(4, p=row) for row in softmax(logits, axis=1)])
    assert fit_temperature(3 * logits, targets) == pytest.approx(3, rel=0.07)
    assert softmax(np.eye(2)[0] / fit_temperature(np.eye(2)[[0, 1] * 4], np.array([0, 1] * 4)))[0] == pytest.approx(
        0.9, abs=1e-3
    )


def test_the_confidence_bar_rises_until_what_passes_is_right():
    confidence, ones = np.linspace(0.5, 1, 501), np.ones(501)
    assert fit_thresholds(confidence > 0.9, confidence, ones, ones, Unsure()).confidence == pytest.approx(
        0.9, abs=0.006
    )
    assert fit_thresholds(confidence > 0, confidence, ones, ones, Unsure()).confidence == 0.8


def test_the_best_wins_unless_a_cheaper_one_ties():
    cost = {"big": 10, "small": 1}
    assert choose_winner({"big": outcomes(range(5)), "small": outcomes(range(100, 106))}, cost) == "small"
    assert choose_winner({"big": outcomes(range(5)), "small": outcomes(range(20))}, cost) == "big"


@given(st.lists(st.tuples(*[st.sampled_from("ab")] * 3), min_size=1))
def test_a_worse_challenger_never_passes(rows):
    labels, old, new = zip(*rows, strict=True)
    assert not gate(labels, old, new).promote or macro_f1(labels, new) >= macro_f1(labels, old) - 1e-9
    assert gate(labels, old, old).promote


def test_one_classs_recall_may_not_fall_though_the_total_rises():
    labels, old, new = "a" * 20 + "b" * 20, "a" * 30 + "b" * 10, "a" * 17 + "b" * 23
    assert gate(labels, old, new).reason == "its recall on 'a' fell from 100.0% to 85.0%"
    assert gate(labels, old, new, recall_tolerance=0.2).promote


def test_a_new_class_needs_a_recall_floor_and_a_vanished_one_a_person():
    assert gate("aabbcc", "aabbaa", "aabbcc", new_classes="abc").promote
    assert "new class 'c' is 0.0%" in gate("aabbcc", "aabbaa", "aabbaa", new_classes="abc").reason
    assert "recall on 'a' fell" in gate("aabbcc", "aabbaa", "ccbbcc", new_classes="abc").reason
    assert "does not know the class 'c'" in gate("aabb", "aabb", "aabb", old_classes="abc").reason
