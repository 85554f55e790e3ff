import numpy as np
import pytest

from vendimia.data.balance import group_weights
from vendimia.models.head import Head
from vendimia.training import fitting
from vendimia.training.solvers import Points, Ridge, fit_kernel


def points(embeddings, targets, groups=None, repeats=1.0):
    groups = np.arange(len(targets)) if groups is None else groups
    return Points(
        embeddings.astype(np.float32), targets, repeats * np.ones(len(targets)), groups, group_weights(groups)
    )


def head_of(training, validation, reach=-1.0):
    return Head(fit_kernel(training, validation, 2).tensors | {"kernel.reach": np.array(reach)})


def test_leaving_a_group_out_gives_what_solving_without_it_does():
    rng = np.random.default_rng(0)
    data = points(rng.normal(size=(60, 8)), rng.integers(0, 3, 60), rng.integers(0, 20, 60), rng.integers(1, 4, 60))
    model = Ridge(data, 3)
    gram, moments = model.normal_equations(data)
    scores = model.leave_groups_out(data, model.factor(gram, 0.05), model.solve(gram, moments, 0.05))
    for group in set(data.groups):
        out = data.groups == group
        weights = model.solve(*model.normal_equations(data[~out]), 0.05)
        assert scores[out] == pytest.approx(model.scores(data[out], weights), abs=1e-6)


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
