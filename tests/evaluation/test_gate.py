"""The gate's rules, and its error rates in simulation. docs/results.md quotes what `pytest -s` prints here."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtri

from tests.outcomes import answers, outcomes
from vendimia.config.schema import Gate
from vendimia.evaluation.gate import SLICE, Evidence, by_label, decide
from vendimia.evaluation.selection import choose_winner

CORRELATION = 0.7  # of how hard two models find a picture


def gate(labels, old, new, settings=None, **evidence):
    return decide(Evidence(validation=(answers(labels, old), answers(labels, new)), **evidence), settings or Gate())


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
        (8, 43, 0.9, 0.92, 0.9, 1),
        (8, 43, 0.9, 0.9, 0.6, 1),
        (8, 43, 0.9, 0.85, 0, 0.05),
        (8, 43, 0.9, np.array([0.45] + [0.9] * 7).repeat(43), 0, 0.05),
        (8, 43, 0.9, np.array([0.45] + [0.97] * 7).repeat(43), 0, 0.05),
        (50, 20, 0.85, 0.9, 0.95, 1),
    ],
    ids=["better", "equal", "worse", "class halved", "class halved and others better", "many classes"],
)
def test_the_share_of_challengers_that_pass(classes, each, old, new, low, high):
    trials = [Simulation(seed, classes, each) for seed in range(200)]
    share = np.mean([decide(Evidence(validation=(t.model(old), t.model(new))), Gate()).promote for t in trials])
    print(f"{share:.1%} of {len(trials)} pass")
    assert low <= share <= high


@pytest.mark.parametrize("step", [0.0002, 0.001])
def test_a_year_of_slightly_worse_challengers_slides_by_two_points_at_most(step):
    simulation = Simulation(0, 8, 250)
    champion, truth, deficit = simulation.model(0.9), 0.9, 0.0
    for night in range(1, 366):
        challenger = simulation.model(0.9 - step * night)
        if (verdict := decide(Evidence(validation=(champion, challenger), deficit=deficit), Gate())).promote:
            champion, truth, deficit = challenger, 0.9 - step * night, verdict.deficit
    print(f"slid to {truth:.2%}")
    assert 0.88 <= truth < 0.9


@given(st.lists(st.tuples(*[st.sampled_from("ab")] * 3), min_size=1), st.floats(0, 1))
def test_the_same_answers_always_pass_and_the_winner_would_pass_against_the_other_candidate(rows, deficit):
    labels, first, second = zip(*rows, strict=True)
    assert "cannot be told apart" in gate(labels, first, first, deficit=deficit).reason
    candidates = {"first": first, "second": second}
    winner, _ = choose_winner(
        {key: answers(labels, each) for key, each in candidates.items()}, {"first": 1, "second": 2}
    )
    loser = second if winner == "first" else first
    assert gate(labels, loser, candidates[winner], Gate(recall_tolerance=1)).promote


def test_the_verdict_claims_only_what_the_pictures_show():
    def reason(old, new):
        return decide(Evidence(validation=(outcomes(old), outcomes(new))), Gate()).reason

    assert reason(range(40), range(10)).startswith("on validation it is better than the champion")
    assert reason(range(10), range(40)).startswith("it is worse")
    assert reason(range(10), range(100, 116)).startswith("it is probably worse")
    assert "cannot be told apart" in reason(range(10), range(100, 111))


def test_one_more_mistake_among_few_pictures_is_a_tie():
    assert decide(Evidence(validation=(outcomes(count=40), outcomes([0], 40))), Gate()).promote


def test_one_classs_recall_may_not_fall_though_the_total_rises():
    labels, old, new = "a" * 40 + "b" * 40, "a" * 60 + "b" * 20, "a" * 32 + "b" * 48
    assert gate(labels, old, new).reason == "its recall on 'a' fell from 100.0% to 80.0%"
    assert gate(labels, old, new, Gate(recall_tolerance=0.25)).promote


def test_a_new_class_needs_its_recall_and_may_not_swallow_an_old_one():
    old = "a" * 10 + "b" * 10
    assert gate(old, old, old, new_classes=by_label(answers("ccc", "cca"))).promote
    assert gate(old, old, old, new_classes=by_label(answers("c", "a"))).promote
    assert "new class 'c' is 0.0%" in gate(old, old, old, new_classes=by_label(answers("ccc", "aaa"))).reason
    assert "recall on 'a' fell" in gate(old, old, "c" * 10 + "b" * 10, restricted=answers(old, old)).reason


def test_a_new_class_may_not_take_a_few_pictures_from_every_old_one():
    old = "a" * 10 + "b" * 10 + "c" * 10

    def verdict(taken):
        new = "".join("n" * taken + label * (10 - taken) for label in "abc")
        return gate(old, old, new, restricted=answers(old, old))

    assert verdict(1).promote
    assert verdict(2).reason == "beside its new classes, its accuracy on the old ones fell from 100.0% to 80.0%"


def test_a_slice_excuses_a_small_drop_and_a_saved_set_can_refuse():
    few, most = answers("a" * 20, "a" * 8 + "b" * 12), answers("a" * 20, "a" * 16 + "b" * 4)

    def passes(wrong, slices):
        return decide(Evidence(validation=(outcomes(), outcomes(range(wrong))), slices=slices), Gate()).promote

    assert [passes(6, {}), passes(6, {SLICE: (few, most)}), passes(30, {SLICE: (few, most)})] == [False, True, False]
    assert [passes(0, {"a set": (few, most)}), passes(0, {"a set": (most, few)})] == [True, False]
