import numpy as np
import pytest

from vendimia.data.balance import group_weights
from vendimia.models.head import Head
from vendimia.training import fitting, solvers
from vendimia.training.solvers import ExactRidge, Points, Ridge, fit_kernel, solve


def points(embeddings, targets, groups=None, repeats=1.0):
    groups = np.arange(len(targets)) if groups is None else groups
    return Points(
        embeddings.astype(np.float32), targets, repeats * np.ones(len(targets)), groups, group_weights(groups)
    )


def head_of(training, validation, reach=-1.0):
    return Head(fit_kernel(training, validation, 2).tensors | {"kernel.reach": np.array(reach)})


def noisy(count, groups):
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(count, 8)).astype(np.float16)
    return points(embeddings, rng.integers(0, 3, count), rng.integers(0, groups, count), rng.integers(1, 4, count))


def fitted(model, data):
    gram, moments = model.normal_equations(data)
    weights = solve(factor := model.factor(gram, 0.05), moments)
    rows, scores = map(np.concatenate, zip(*model.leave_groups_out(data, factor, weights), strict=True))
    return weights, scores[np.argsort(rows)]


@pytest.mark.parametrize("centres", [25, 60])
def test_leaving_a_group_out_gives_what_solving_without_it_does(centres, monkeypatch):
    monkeypatch.setattr(solvers, "_CHUNK", 16)
    model = Ridge(data := noisy(60, 20), 3, centres)
    scores = fitted(model, data)[1]
    for group in set(data.groups):
        gram, moments = model.normal_equations(data[~(out := data.groups == group)])
        [expected] = model.scores(data[out], solve(model.factor(gram, 0.05), moments))
        assert scores[out] == pytest.approx(expected, abs=1e-4)


def test_the_exact_solver_gives_what_the_general_one_does_with_every_picture_as_a_landmark():
    data = noisy(60, 20)
    (weights, scores), (exact_weights, exact_scores) = (fitted(kind(data, 3, 60), data) for kind in (Ridge, ExactRidge))
    assert exact_weights == pytest.approx(weights, abs=0.01 * abs(weights).max())
    assert exact_scores == pytest.approx(scores, abs=2e-3)


def test_accuracy_goes_on_rising_once_the_pictures_outnumber_the_fewest_landmarks(monkeypatch):
    monkeypatch.setattr(solvers, "MIN_CENTRES", 400)
    rng = np.random.default_rng(0)
    kinds = rng.normal(size=(1500, 24))

    def draw(count):
        chosen = rng.integers(0, len(kinds), count)
        return points(kinds[chosen] + 0.3 * rng.normal(size=(count, 24)), chosen % 2)

    def accuracy(count):
        return np.mean(head_of(draw(count), draw(200))(fresh.embeddings)[0].argmax(1) == fresh.targets)

    fresh = draw(2000)
    growing = accuracy(8000)
    monkeypatch.setattr(solvers, "MAX_CENTRES", 400)
    assert growing > accuracy(8000) + 0.04


def test_a_class_of_seven_pictures_beside_seven_hundred_is_named():
    rng = np.random.default_rng(0)

    def draw(common, rare):
        targets = np.array([0] * common + [1] * rare)
        embeddings = rng.normal(size=(len(targets), 64))
        embeddings[:, :16] += 1.3 * targets[:, None]
        return points(embeddings, targets, repeats=np.where(targets, 10, 1))

    head, fresh = head_of(draw(700, 7), draw(200, 2)), draw(500, 200)
    guesses = head(fresh.embeddings)[0].argmax(1)
    assert guesses[500:].mean() > 0.7
    assert guesses[:500].mean() < 0.03


def test_a_few_pictures_of_a_varied_kind_make_it_familiar_and_a_lone_oddity_does_not_make_everything_so():
    rng = np.random.default_rng(0)
    places = rng.normal(size=(4, 64))

    def draw(place, spread, count):
        return places[place] + spread * rng.normal(size=(count, 64))

    seen = np.concatenate([draw(0, 0.2, 500), draw(1, 0.5, 12), draw(2, 0.5, 1)])
    head = head_of(*[points(seen, np.arange(len(seen)) % 2)] * 2)
    usual, varied, foreign = (head(draw(*each, 200))[2] for each in ((0, 0.2), (1, 0.5), (3, 0.5)))
    assert np.mean(varied >= usual.min()) > 0.9
    assert foreign.max() < usual.min()


def test_out_of_reach_a_smoother_fit_answers_which_holds_up_better():
    rng, fine, smooth = np.random.default_rng(0), [], []
    for _ in range(10):
        targets = np.arange(400) % 2
        # The lab's pictures vary along 20 directions. Those from elsewhere vary along all.
        lab = rng.normal(size=(400, 20)) @ rng.normal(size=(20, 64)) / 4 + 0.1 * rng.normal(size=(400, 64))
        lab, elsewhere = (each + 0.7 * targets[:, None] for each in (lab, 1.5 * rng.normal(size=(400, 64))))
        training, validation = points(lab[:300], targets[:300]), points(lab[300:], targets[300:])
        for scores, reach in ((fine, -1.0), (smooth, 0.7)):
            scores.append(np.mean(head_of(training, validation, reach)(elsewhere)[0].argmax(1) == targets))
    assert np.mean(smooth) > np.mean(fine) + 0.01


def test_a_picture_that_is_left_out_is_not_near_its_own_groups_landmarks():
    rng = np.random.default_rng(0)
    twins = points(rng.normal(size=(20, 64)).repeat(2, 0), np.arange(40) // 2 % 2, np.arange(40) // 2)
    left_out = np.arange(40) < 20
    similarity, distance = fitting._nearness(fit_kernel(twins, twins, 2), twins, twins, left_out)
    assert (similarity[left_out].max() < 0.6, distance[left_out].min() > 0.4) == (True, True)
    assert distance[~left_out] == pytest.approx(0, abs=1e-4)
