import numpy as np
import pytest

from vendimia.data.balance import group_weights
from vendimia.models.head import Head
from vendimia.training.solvers import Points, Ridge, fit_kernel


def points(embeddings, targets, groups=None, repeats=1.0):
    groups = np.arange(len(targets)) if groups is None else groups
    return Points(
        embeddings.astype(np.float32), targets, repeats * np.ones(len(targets)), groups, group_weights(groups)
    )


def test_leaving_a_group_out_gives_what_solving_without_it_does():
    rng = np.random.default_rng(0)
    data = points(rng.normal(size=(60, 8)), rng.integers(0, 3, 60), rng.integers(0, 20, 60), rng.integers(1, 4, 60))
    model = Ridge(data, 3)
    gram, moments = model.normal_equations(data)
    scores, similarity = model.leave_groups_out(data, model.factor(gram, 0.05), model.solve(gram, moments, 0.05))
    for group in set(data.groups):
        out = data.groups == group
        weights = model.solve(*model.normal_equations(data[~out]), 0.05)
        assert scores[out] == pytest.approx(model.scores(data[out], weights), abs=1e-6)
    assert similarity.max() < 0.99


def test_a_class_of_seven_pictures_beside_seven_hundred_is_named():
    rng = np.random.default_rng(0)

    def draw(common, rare):
        targets = np.array([0] * common + [1] * rare)
        embeddings = rng.normal(size=(len(targets), 64))
        embeddings[:, :16] += 1.3 * targets[:, None]
        return points(embeddings, targets, repeats=np.where(targets, 10, 1))

    head, fresh = Head(fit_kernel(draw(700, 7), draw(200, 2), 2).tensors), draw(500, 200)
    guesses = head(fresh.embeddings)[0].argmax(1)
    assert guesses[500:].mean() > 0.7
    assert guesses[:500].mean() < 0.03
