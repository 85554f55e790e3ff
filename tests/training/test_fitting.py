from dataclasses import replace

import numpy as np
import pytest

from tests.fits import fit
from vendimia.evaluation.calibration import USUAL_TEMPERATURE
from vendimia.models.head import Head, softmax
from vendimia.training import regression


def head_of(*data, **options):
    return Head.read(fit(*data, **options).heads[0].tensors())


def test_accuracy_goes_on_rising_once_the_pictures_outnumber_the_fewest_centres(monkeypatch):
    monkeypatch.setattr(regression, "MIN_CENTRES", 400)
    rng = np.random.default_rng(0)
    kinds = rng.normal(size=(1500, 24))

    def draw(count):
        chosen = rng.integers(0, len(kinds), count)
        return kinds[chosen] + 0.3 * rng.normal(size=(count, 24)), chosen % 2

    def accuracy(count):
        return np.mean(head_of(*draw(count))(fresh).logits.argmax(1) == truth)

    fresh, truth = draw(2000)
    growing = accuracy(8000)
    monkeypatch.setattr(regression, "MAX_CENTRES", 400)
    assert growing > accuracy(8000) + 0.02


def test_a_class_of_seven_pictures_beside_seven_hundred_is_seldom_denied_with_confidence():
    rng = np.random.default_rng(0)

    def draw(common, rare):
        codes = np.array([0] * common + [1] * rare)
        embeddings = rng.normal(size=(len(codes), 64))
        embeddings[:, :16] += 1.3 * codes[:, None]
        return embeddings, codes

    fitted = fit(*draw(700, 7))
    common = softmax(Head.read(fitted.heads[0].tensors())(draw(500, 200)[0]).logits / fitted.temperature)[:, 0]
    assert np.mean(common[500:] > 0.8) < 0.15
    assert np.mean(common[:500] > 0.8) > 0.9


def test_small_classes_that_cannot_be_learnt_take_little_from_the_others():
    rng, centres = np.random.default_rng(0), np.random.default_rng(1).normal(size=(3, 64))

    def draw(codes):
        return 0.35 * centres[codes] + rng.normal(size=(len(codes), 64))

    codes, truth = np.arange(450) % 3, np.arange(900) % 3
    embeddings, fresh = draw(codes), draw(truth)
    with_noise = np.concatenate([3 + np.arange(20) % 4, codes[20:]])
    before, after = (np.mean(head_of(embeddings, e)(fresh).logits.argmax(1) == truth) for e in (codes, with_noise))
    assert after > before - 0.02


def test_a_few_pictures_of_a_varied_kind_make_it_familiar_and_a_lone_oddity_does_not_make_everything_so():
    rng = np.random.default_rng(0)
    places = rng.normal(size=(4, 64))

    def draw(place, spread, count):
        return places[place] + spread * rng.normal(size=(count, 64))

    seen = np.concatenate([draw(0, 0.2, 500), draw(1, 0.5, 12), draw(2, 0.5, 1)])
    head = head_of(seen, np.arange(len(seen)) % 2)
    usual, varied, foreign = (head(draw(*each, 200)).similarity for each in ((0, 0.2), (1, 0.5), (3, 0.5)))
    assert np.mean(varied >= usual.min()) > 0.9
    assert foreign.max() < usual.min()


def test_out_of_reach_the_pooled_output_alone_answers_however_the_earlier_layers_mislead():
    rng, codes = np.random.default_rng(0), np.arange(400) % 2
    signs = 2.0 * codes[:, None] - 1
    lab = np.hstack([3 + 0.2 * signs + 0.3 * rng.normal(size=(400, 16)), signs + rng.normal(size=(400, 32))])
    elsewhere = np.hstack([3 + 0.6 * signs + 1.5 * rng.normal(size=(400, 16)), -9 * signs + np.zeros((400, 32))])
    head = head_of(lab, codes, pooled=16)
    near, far = (np.mean(each(elsewhere).logits.argmax(1) == codes) for each in (replace(head, reach=-1), head))
    assert (near < 0.5, far > 0.85) == (True, True)


def test_a_training_picture_is_not_near_its_own_groups_centres():
    twins = np.random.default_rng(0).normal(size=(20, 64)).repeat(2, 0)
    fitted = fit(twins, np.arange(40) // 2 % 2, np.arange(40) // 2)
    assert (fitted.similarity.max() < 0.6, fitted.notes["distance"].min() > 0.4) == (True, True)
    assert Head.read(fitted.heads[0].tensors())(twins).similarity == pytest.approx(1, abs=1e-4)


def test_a_class_with_a_single_group_does_not_make_the_model_doubt_everything():
    rng, codes = np.random.default_rng(0), np.arange(60) // 30
    fitted = fit(rng.normal(size=(2, 32))[codes] + 0.1 * rng.normal(size=(60, 32)), codes, codes)
    assert (fitted.temperature, fitted.notes["representative"].any()) == (USUAL_TEMPERATURE, False)
