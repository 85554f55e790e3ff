"""What the classes' names say of a heap, from how far each picture's own name leads the phrase for anything."""

from types import SimpleNamespace

import numpy as np
import pytest

from vendimia.config.params import TEMPLATE, load_params
from vendimia.config.schema import HEAP_CANDIDATE
from vendimia.data.records import NONE
from vendimia.models.task import SingleLabel
from vendimia.training import names


def guesses(leads, monkeypatch):
    """The probabilities of `a`, `b` and none, for pictures that fit `a` by these logits."""
    monkeypatch.setattr(names, "_has_text_tower", lambda job: True)
    monkeypatch.setattr(names, "_embedded", lambda job, phrases: np.eye(4)[:3])
    cosines = np.stack([10 + leads, 0 * leads, 10 + 0 * leads], 1) / names.SCALE
    heap = np.hstack([cosines, np.sqrt(1 - (cosines**2).sum(1, keepdims=True))])
    return names.zero_shot(SimpleNamespace(task=SingleLabel(["a", "b", NONE]), names={}), heap).probabilities(heap)


@pytest.mark.parametrize(("mean", "spread"), [(9, 2), (3.6, 2), (-1.5, 0.8)], ids=["good", "weak", "useless"])
def test_in_a_heap_of_named_classes_few_are_guessed_as_none_however_poor_the_names(mean, spread, monkeypatch):
    found = guesses(np.random.default_rng(0).normal(mean, spread, 500), monkeypatch)
    assert np.mean(found.argmax(1) == 2) < 0.1


def test_where_most_pictures_show_nothing_they_are_none_and_a_related_kind_is_left_open(monkeypatch):
    rng = np.random.default_rng(0)
    kinds = [rng.normal(mean, 1, count) for mean, count in ((9, 50), (2, 50), (-5, 900))]
    named, related, nothing = np.split(guesses(np.concatenate(kinds), monkeypatch), [50, 100])
    assert (named[:, 0].min() > 0.8, nothing[:, 2].mean() > 0.8) == (True, True)
    assert np.median(related.max(1)) < 0.3


def test_the_default_candidate_for_a_heap_reads_names():
    assert names._has_text_tower(SimpleNamespace(candidate=load_params(TEMPLATE).candidates[HEAP_CANDIDATE]))
