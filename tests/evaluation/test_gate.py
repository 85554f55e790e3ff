"""The gate's checks of the two models, and its error rates. docs/results.md quotes what `pytest -s` prints here."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtri

from tests.outcomes import answers, outcomes
from vendimia.config.schema import Dataset
from vendimia.evaluation.gate import RIGHT, RIGHT_AND_OK, WRONG_AND_OK, Evidence, by_class, decide

CORRELATION = 0.7  # of how hard two models find a picture


def gate(old, new, settings=None, parts=None, **evidence):
    pairs = list(zip(old, new, strict=True))
    found = Evidence(usual=pairs, parts=by_class(pairs) | (parts or {}), **evidence)
    return decide(found, Dataset(source="-", **settings or {}))


def failed(verdict):
    assert verdict.promote == all(check.result == "passed" for check in verdict.checks)
    return [check.check for check in verdict.checks if check.result == "failed"]


def doubting(given, rows):
    return [replace(each, unsure=row in rows) for row, each in enumerate(given)]


class Simulation:
    def __init__(self, seed, classes, each):
        self.rng, self.classes = np.random.default_rng(seed), classes
        self.labels = np.arange(classes).repeat(each)
        self.hardness = self.rng.normal(size=classes * each)

    def model(self, accuracy):
        own = self.rng.normal(size=len(self.labels))
        right = CORRELATION**0.5 * self.hardness + (1 - CORRELATION) ** 0.5 * own < ndtri(accuracy)
        wrong = (self.labels + self.rng.integers(1, self.classes, len(own))) % self.classes
        return answers(self.labels, np.where(right, self.labels, wrong))


@pytest.mark.parametrize(
    ("classes", "each", "old", "new", "low", "high"),
    [
        (8, 43, 0.9, 0.92, 0.96, 1),
        (8, 43, 0.9, 0.9, 0.85, 1),
        (8, 43, 0.9, 0.85, 0, 0.07),
        (8, 43, 0.9, np.array([0.45] + [0.9] * 7).repeat(43), 0, 0.01),
        (8, 43, 0.9, np.array([0.45] + [0.97] * 7).repeat(43), 0, 0.01),
        (8, 193, 0.9, 0.9, 0.85, 1),
        (8, 193, 0.9, 0.85, 0, 0.01),
        (50, 20, 0.85, 0.9, 0.99, 1),
    ],
    ids=["better", "equal", "worse", "halved", "halved, others better", "equal on more", "worse on more", "50 classes"],
)
def test_the_share_of_challengers_that_pass(classes, each, old, new, low, high):
    trials = [Simulation(seed, classes, each) for seed in range(200)]
    share = np.mean([gate(trial.model(old), trial.model(new)).promote for trial in trials])
    print(f"{share:.1%} of {len(trials)} pass")
    assert low <= share <= high


@pytest.mark.parametrize("step", [0.0002, 0.001])
def test_a_year_of_slightly_worse_challengers_slides_by_two_points_at_most(step):
    simulation = Simulation(0, 8, 250)
    champion, truth, deficits = simulation.model(0.9), 0.9, {}
    for night in range(1, 366):
        challenger = simulation.model(0.9 - step * night)
        if (verdict := gate(champion, challenger, deficits=deficits)).promote:
            champion, truth, deficits = challenger, 0.9 - step * night, verdict.deficits
    print(f"slid to {truth:.2%}")
    assert 0.88 <= truth < 0.9


@given(st.lists(st.tuples(*[st.sampled_from("ab")] * 2, st.booleans(), st.booleans()), min_size=1), st.floats(0, 1))
def test_a_model_that_only_mends_answers_always_passes(rows, deficit):
    labels, guesses, unsure, mended = zip(*rows, strict=True)
    old = doubting(answers(labels, guesses), set(np.flatnonzero(unsure)))
    new = [replace(e, predicted=e.label, unsure=False) if mend else e for e, mend in zip(old, mended, strict=True)]
    assert gate(old, new, deficits=dict.fromkeys((RIGHT, RIGHT_AND_OK), deficit)).promote


def test_the_verdict_claims_only_what_the_pictures_show_and_a_near_miss_needs_nobody():
    def verdict(old, new):
        found = gate(outcomes(old), outcomes(new))
        return found.reason.partition(" than")[0], found.needs_person

    assert verdict(range(40), range(10)) == ("it is better", False)
    assert verdict(range(10), range(100, 115)) == ("it is no worse", False)
    assert verdict(range(10), range(25)) == ("it is worse", False)
    assert verdict(range(10), range(50)) == ("it is worse", True)


def test_one_more_mistake_or_one_wrong_burst_among_few_pictures_is_a_tie():
    assert gate(outcomes(count=40), outcomes([0], 40)).promote
    assert gate(outcomes(count=40, per_group=8), outcomes(range(8), 40, per_group=8)).promote


def test_as_accurate_a_model_is_worse_if_it_doubts_more_right_answers_or_fewer_wrong_ones():
    old = doubting(outcomes(range(100)), range(100))
    assert failed(gate(old, doubting(old, range(130)))) == [RIGHT_AND_OK]
    assert failed(gate(old, doubting(old, range(50)))) == [WRONG_AND_OK]


def test_a_model_that_answers_far_more_may_be_wrong_as_often_as_the_settings_allow():
    old, new = doubting(outcomes(range(100)), range(1000)), doubting(outcomes(range(100)), range(82))
    assert gate(old, new).promote
    assert failed(gate(old, new, {"unsure": {"max_error": 0.001}})) == [WRONG_AND_OK]


def test_no_class_may_clearly_fall_though_the_total_rises():
    labels = "a" * 40 + "b" * 40
    old, new = answers(labels, "a" * 60 + "b" * 20), answers(labels, "a" * 32 + "b" * 48)
    assert gate(old, new).reason == "it is worse than the champion (right answers for 'a': 80.0% against 100.0%)"
    assert gate(old, new, {"gate": {"recall_tolerance": 0.25}}).promote
    assert failed(gate(old, doubting(answers(labels, labels), range(16)))) == [f"{RIGHT_AND_OK} for 'a'"]


def test_a_new_class_needs_its_recall():
    same = outcomes(count=20)
    assert gate(same, same, new_classes={"c": answers("ccc", "cca")}).promote
    assert gate(same, same, new_classes={"c": answers("c", "a")}).promote
    assert failed(gate(same, same, new_classes={"c": answers("ccc", "aaa")})) == [f"{RIGHT} for the new class 'c'"]


def test_a_saved_set_can_refuse():
    few, most = answers("a" * 20, "a" * 8 + "b" * 12), answers("a" * 20, "a" * 16 + "b" * 4)
    verdicts = [
        gate(outcomes(), outcomes(), parts={"a set": list(zip(*pair, strict=True))})
        for pair in ((few, most), (most, few))
    ]
    assert list(map(failed, verdicts)) == [[], [f"{RIGHT} for a set"]]
