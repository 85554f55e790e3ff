from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

from tests.outcomes import answers, outcomes
from vendimia.config.schema import Unsure
from vendimia.evaluation.calibration import calibrate, thresholds_for
from vendimia.evaluation.metrics import accuracy_interval, calibration_error, group_f1
from vendimia.evaluation.paired import compare, in_common
from vendimia.evaluation.selection import choose_winner
from vendimia.models.task import SingleLabel


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd")), min_size=1))
def test_the_metrics_are_scikit_learns(pairs):
    truth, guesses = zip(*pairs, strict=True)
    found, classes = SingleLabel.metrics(truth, guesses), sorted(set(truth))
    expected = precision_recall_fscore_support(truth, guesses, labels=classes, average=None, zero_division=0)
    for key, values in zip(("precision", "recall", "f1"), expected, strict=False):
        assert found[key] == pytest.approx(dict(zip(classes, values, strict=True)))
    assert (found["accuracy"], found["macro_f1"]) == pytest.approx((accuracy_score(truth, guesses), expected[2].mean()))


def test_the_interval_is_wilsons_and_widens_when_mistakes_come_in_groups():
    assert accuracy_interval(outcomes(range(10), 100)) == pytest.approx((0.8256, 0.9448), abs=1e-3)
    assert accuracy_interval(outcomes(range(40), 400, per_group=4)) == pytest.approx((0.8256, 0.9448), abs=1e-3)
    assert accuracy_interval(outcomes((), 400, per_group=4))[0] == pytest.approx(0.963, abs=1e-3)


def test_calibration_error():
    assert calibration_error(outcomes(range(200), confidence=0.95)) == pytest.approx(0.15)


def test_a_few_large_groups_give_a_wide_interval():
    assert accuracy_interval(outcomes(range(0, 400, 10), 400, per_group=100))[0] < 0.5


def test_the_temperature_undoes_overconfidence_and_few_pictures_prove_little():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(4000, 4))
    targets = np.array([rng.choice(4, p=row) for row in softmax(logits, axis=1)])
    task, ones = SingleLabel("abcd"), np.ones(4000)
    assert calibrate(task, 3 * logits, targets, ones, None).temperature == pytest.approx(3, rel=0.07)
    assert calibrate(task, 3 * logits[:4], targets[:4], ones[:4], None).temperature < 2
    assert calibrate(task, logits[:0], targets[:0], ones[:0], np.zeros(4)).temperature == 0.12


def sure(confidence, right, **fields):
    rows = answers(np.ones(len(right), int), right.astype(int), support=1.0, similarity=1.0, **fields)
    return [replace(row, confidence=value) for row, value in zip(rows, confidence, strict=True)]


def test_the_confidence_bar_rises_until_what_passes_is_right_and_corrections_do_not_raise_it():
    confidence = np.linspace(0.5, 1, 501)
    calibrated, overconfident = sure(confidence, confidence > 0.9), sure(confidence, confidence > 0.98)
    assert thresholds_for(calibrated, Unsure()).confidence == pytest.approx(0.96, abs=0.0015)  # 2% are expected wrong
    assert thresholds_for(overconfident, Unsure()).confidence == pytest.approx(0.98, abs=0.002)
    hard = sure(confidence, confidence < 0, split="train", cross_validated=True, labelled_by="person")
    usual = sure(confidence, confidence > 0) + sure(confidence, confidence > 0, split="train")
    assert thresholds_for(usual + hard, Unsure()).confidence == 0.8


def test_where_people_gave_every_label_those_set_the_thresholds_too():
    rows = sure(np.ones(80), np.ones(80), split="train", cross_validated=True, labelled_by="person")
    rows = [replace(row, similarity=0.8) for row in rows]
    assert thresholds_for(rows + sure(np.ones(1), np.ones(1)), Unsure()).similarity < 0.8


def test_one_more_mistake_hardly_moves_the_bar():
    confidence = np.linspace(1, 0.5, 1001)
    wrong = (np.isin(np.arange(1001), np.arange(5, 80, 10)[:count]) for count in range(1, 8))
    bars = [thresholds_for(sure(confidence, ~each), Unsure()).confidence for each in wrong]
    assert max(np.diff(bars)) < 0.005


@pytest.mark.parametrize(("lowest", "bar"), [(0.9, 0.65 * 0.95), (0.0, 0.05)])
def test_the_support_bar_doubts_few_right_answers_however_widely_supports_spread(lowest, bar):
    rows = sure(np.ones(1000), np.ones(1000))
    rows = [replace(row, support=value) for row, value in zip(rows, np.linspace(lowest, 1, 1000), strict=True)]
    assert thresholds_for(rows, Unsure()).support == pytest.approx(bar, abs=0.002)
    assert thresholds_for(rows, Unsure(min_support=0.325)).support == pytest.approx(bar / 2, abs=0.002)


def test_the_error_among_sure_answers_holds_on_pictures_that_did_not_set_the_bar():
    rng, errors = np.random.default_rng(0), []
    for _ in range(100):
        confidence = 1 - 0.5 * rng.random(200) ** 4
        bar = thresholds_for(sure(confidence, rng.random(200) < confidence), Unsure()).confidence
        fresh = 1 - 0.5 * rng.random(5000) ** 4
        errors.append(1 - fresh[fresh >= bar].mean())
    assert np.mean(errors) <= Unsure().max_error


def test_the_standard_error_counts_groups():
    for size, error in ((1, 0.004), (4, 0.008)):
        means = compare(in_common(outcomes(range(16), per_group=size), outcomes(per_group=size)))
        assert (means.gain, means.error) == pytest.approx((0.016, error))


def test_a_burst_weighs_as_one_picture_in_decisions():
    burst = [replace(each, group="burst", predicted="b") for each in answers("a" * 1000, "a" * 1000)]
    assert group_f1(outcomes(count=100) + burst) == pytest.approx(0.99, abs=1e-3)


COST = {"big": 10, "small": 1}


def test_the_best_wins_unless_a_cheaper_one_ties():
    tied = choose_winner({"big": outcomes(range(5)), "small": outcomes(range(100, 106))}, COST)
    assert tied == ("small", "ties on validation, and is cheaper")
    assert choose_winner({"big": outcomes(range(5)), "small": outcomes(range(20))}, COST) == ("big", "")


@pytest.mark.parametrize("marks", [{"labelled_by": "person", "distance": 0.1}, {"distance": 0.8}])
def test_twenty_pictures_of_a_new_kind_decide_a_tie_but_not_a_defeat(marks):
    def candidate(wrong, right_in_field):
        usual = [replace(each, distance=0.1 - int(each.hash) % 9 / 200) for each in outcomes(range(wrong), 800)]
        field = answers(
            "a" * 20, "a" * right_in_field + "b" * (20 - right_in_field), split="train", cross_validated=True, **marks
        )
        return usual + [replace(each, group=f"f{each.group}", likelihood=float(each.is_right)) for each in field]

    assert choose_winner({"big": candidate(4, 16), "small": candidate(2, 10)}, COST)[0] == "big"
    assert choose_winner({"big": candidate(4, 10), "small": candidate(2, 10)}, COST)[0] == "small"
    assert choose_winner({"big": candidate(40, 20), "small": candidate(2, 10)}, COST)[0] == "small"
