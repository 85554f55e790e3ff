import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from tests.fits import points
from vendimia.evaluation.metrics import exact_interval
from vendimia.labelling import picking
from vendimia.models.head import softmax
from vendimia.models.task import SingleLabel
from vendimia.training import regression
from vendimia.training.regression import MeanKernel, Regression


def clusters(sizes, seed=0, prior=lambda codes: codes):
    """Points of two networks, their kernel, and a task with one class more."""
    rng, codes = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    embeddings = (rng.normal(size=(len(sizes), 40))[codes] + 0.3 * rng.normal(size=(len(codes), 40))).astype(np.float16)
    pictures = points(embeddings, codes, prior=softmax(9 * np.eye(len(sizes) + 1)[prior(codes)]))
    return pictures, SingleLabel("abcde"[: len(sizes) + 1]), MeanKernel.standardising(pictures, [24, 16], [24, 8])


def fit_on(data, rows):
    return Regression(data[0][np.array(rows, int)], *data[1:])


@given(st.integers(0, 99), st.sampled_from([12, 30]))
def test_leaving_a_group_out_gives_what_solving_without_it_does(seed, centres):
    pictures, task, kernel = clusters([10, 10, 10], seed, lambda codes: np.roll(codes, 2))
    rng = np.random.default_rng(seed)
    pictures = replace(pictures, groups=rng.integers(0, 12, 30), weights=rng.integers(1, 4, 30) / 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regression, "MAX_CENTRES", centres)
        patch.setattr(regression, "_CHUNK", 8)
        fit = Regression(pictures, task, kernel)
    basis = fit.kernel.basis(pictures.embeddings).astype(float)
    penalty = regression.RIDGE * kernel.around(pictures.embeddings[fit.rows], np.float64).basis()
    wanted = task.targets(pictures.codes) - fit.prior_weight * pictures.prior
    for out in (pictures.groups == group for group in set(pictures.groups)):
        weighted = basis.T * (pictures.weights * ~out)
        weights = np.linalg.solve(weighted @ basis + penalty, weighted @ wanted)
        expected = fit.prior_weight * pictures.prior[out] + basis[out] @ weights
        assert fit.left_out(np.flatnonzero(out)) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("centres", [12, 30])
def test_a_group_too_large_to_leave_out_has_the_whole_fits_scores(centres, monkeypatch):
    monkeypatch.setattr(regression, "MAX_LEFT_OUT", 4)
    monkeypatch.setattr(regression, "MAX_CENTRES", centres)
    pictures, *rest = clusters([10, 10, 10])
    fit = Regression(replace(pictures, groups=np.arange(30).clip(6)), *rest)
    assert fit.leaves_out.tolist() == [False] * 7 + [True] * 23
    assert fit.left_out()[:7] == pytest.approx(fit.scores(pictures)[:7], abs=1e-4)


def test_good_names_keep_their_weight_and_one_label_a_class_overrules_bad_ones():
    good, bad = clusters([30, 30, 30]), clusters([30, 30, 30], prior=lambda codes: (codes + 1) % 3)
    assert fit_on(good, []).scores(good[0]) == pytest.approx(good[0].prior)
    assert fit_on(good, [0, 30, 60]).prior_weight > 0.99
    overruled = fit_on(bad, [0, 30, 60])
    assert overruled.prior_weight < 0.1
    assert (overruled.scores(bad[0]).argmax(1) == bad[0].codes).all()


def test_the_first_picks_cover_every_cluster_and_later_ones_are_the_doubtful():
    pictures = (data := clusters([200, 40, 20, 20], prior=np.zeros_like))[0]
    first = list(itertools.islice(picking.by_worth(pictures, pictures.prior, fit_on(data, [])), 5))
    assert set(pictures.codes[first]) == {0, 1, 2, 3}
    fit = fit_on(data, [*range(10), *range(200, 210), *range(240, 245)])
    order = list(picking.by_worth(pictures, fit.scores(pictures), fit))
    assert pictures.codes[order[0]] == 3
    assert sorted(order) == list(range(280))


def test_a_rare_class_has_centres_however_few_there_are(monkeypatch):
    monkeypatch.setattr(regression, "MAX_CENTRES", 12)
    assert {200, 201, 202} <= set(Regression(*clusters([100, 100, 3])).rows)


@given(st.integers(0, 50))
def test_any_ten_places_hold_two_random_pictures_and_one_suspect(start):
    kinds = list(itertools.islice(picking.mixed(*map(itertools.repeat, "crs"), start), 10))
    assert [kinds.count(kind) for kind in "crs"] == [7, 2, 1]
    assert sorted(picking.mixed(iter("c"), iter(""), iter("ss"), start)) == ["c", "s", "s"]


@given(st.integers(1, 60), st.floats(0.01, 0.999))
def test_the_interval_holds_the_accuracy_at_least_95_times_in_100(count, accuracy):
    holds = [low <= accuracy <= high for low, high in (exact_interval(right, count) for right in range(count + 1))]
    assert binom.pmf(np.flatnonzero(holds), count, accuracy).sum() >= 0.95
    assert exact_interval(20, 20) == (0.83, 1)
