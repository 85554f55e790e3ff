import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from vendimia.evaluation.metrics import exact_interval
from vendimia.labelling import picking
from vendimia.models.head import softmax, unit
from vendimia.training import few_shot
from vendimia.training.few_shot import RIDGE, Embedded, Regression


def clusters(sizes, seed=0, prior=None, noise=0.3):
    rng = np.random.default_rng(seed)
    targets = np.repeat(np.arange(len(sizes)), sizes)
    vectors = tuple(
        unit(rng.normal(size=(len(sizes), d))[targets] + noise * rng.normal(size=(len(targets), d))) for d in (24, 16)
    )
    columns = np.eye(len(sizes) + 1)
    return Embedded(vectors, softmax(9 * columns[targets if prior is None else prior(targets)])), targets


def fit_on(pictures, targets, rows):
    return Regression(pictures[np.array(rows, int)], targets[np.array(rows, int)], np.arange(len(rows)))


@given(st.integers(0, 99))
def test_leaving_a_group_out_gives_what_solving_without_it_does(seed):
    pictures, targets = clusters([6, 6, 6], seed, lambda targets: np.roll(targets, 2))
    groups = np.random.default_rng(seed).integers(0, 9, 18)
    fit = Regression(pictures, targets, groups)
    for out in (groups == group for group in set(groups)):
        kept = pictures[~out]
        residuals = np.eye(4)[targets[~out]] - fit.prior_weight * kept.prior
        weights = np.linalg.solve(kept.kernel(kept) + RIDGE * np.eye(len(kept)), residuals)
        expected = fit.prior_weight * pictures[out].prior + pictures[out].kernel(kept) @ weights
        assert fit.left_out[out] == pytest.approx(expected, abs=1e-8)


def test_good_names_keep_their_weight_and_one_label_a_class_overrules_bad_ones():
    good, targets = clusters([30, 30, 30])
    bad, _ = clusters([30, 30, 30], prior=lambda targets: (targets + 1) % 3)
    assert fit_on(good, targets, []).scores(good) == pytest.approx(good.prior)
    assert fit_on(good, targets, [0, 30, 60]).prior_weight > 0.99
    overruled = fit_on(bad, targets, [0, 30, 60])
    assert overruled.prior_weight < 0.1
    assert (overruled.scores(bad).argmax(1) == targets).all()


def test_the_first_picks_cover_every_cluster_and_later_ones_are_the_doubtful():
    pictures, targets = clusters([200, 40, 20, 20], prior=np.zeros_like)
    nothing = fit_on(pictures, targets, [])
    assert set(targets[list(itertools.islice(picking.by_worth(pictures, pictures.prior, nothing), 5))]) == {0, 1, 2, 3}
    fit = fit_on(pictures, targets, [*range(10), *range(200, 210), *range(240, 245)])
    order = list(picking.by_worth(pictures, fit.scores(pictures), fit))
    assert targets[order[0]] == 3
    assert sorted(order) == list(range(280))


@given(st.integers(0, 50))
def test_any_ten_places_hold_two_random_pictures_and_one_suspect(start):
    kinds = list(itertools.islice(picking.mixed(*map(itertools.repeat, "crs"), start), 10))
    assert [kinds.count(kind) for kind in "crs"] == [7, 2, 1]
    assert sorted(picking.mixed(iter("c"), iter(""), iter("ss"), start)) == ["c", "s", "s"]


def test_past_the_limit_the_fit_keeps_the_random_sample_every_class_and_the_surprises(monkeypatch):
    monkeypatch.setattr(few_shot, "MAX_LABELS", 20)
    pictures, targets = clusters([100, 100, 3])
    targets[90] = 1
    drawn = np.isin(np.arange(203), [50, 51])
    rows = few_shot.most_telling(pictures, targets, np.arange(203), drawn)
    assert len(set(rows)) == 20
    assert {50, 51, 90, 200} <= set(rows)


@given(st.integers(1, 60), st.floats(0.01, 0.999))
def test_the_interval_holds_the_accuracy_at_least_95_times_in_100(count, accuracy):
    holds = [low <= accuracy <= high for low, high in (exact_interval(right, count) for right in range(count + 1))]
    assert binom.pmf(np.flatnonzero(holds), count, accuracy).sum() >= 0.95
    assert exact_interval(20, 20) == (0.83, 1)
