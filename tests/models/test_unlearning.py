"""A head that is refitted without a picture answers as before, and does not give that picture's vector away."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from tests import fits
from vendimia.files import file_hash
from vendimia.models import unlearning
from vendimia.models.centres import Centres
from vendimia.models.head import Head, unit
from vendimia.models.stand_ins import NOBODY, stand_in, vouched_sha256
from vendimia.models.unlearning import WEIGHTS
from vendimia.training import regression

CLASSES, SIZE = 4, 64


def clusters(count, seed):
    targets, means = np.arange(count) % CLASSES, np.random.default_rng(0).normal(size=(CLASSES, SIZE))
    vectors = 0.4 * means[targets] + np.random.default_rng(seed).normal(size=(count, SIZE))
    return fits.points(vectors.astype(np.float16), targets)


def fitted(points, pooled=SIZE):
    head = fits.fit(points.embeddings, points.codes, pooled=pooled).heads[0].tensors()
    hashes = np.arange(1, len(points) + 1, dtype=np.uint64)
    centres = Centres(head.pop("kernel.centres"), hashes, np.zeros(len(hashes), np.uint8))
    return head | {"trained": hashes}, centres


def kernel(head, centres):
    return Head.read(head | {"kernel.centres": centres.values}).kernel


def basis(head, centres, vectors):
    return kernel(head, centres).basis(vectors.astype(float))


@pytest.mark.parametrize("pooled", [SIZE, SIZE // 4])
@pytest.mark.parametrize("vector_is_at_hand", [True, False])
def test_it_answers_nearly_as_before(vector_is_at_hand, pooled):
    (head, centres), fresh = fitted(clusters(300, 1), pooled), clusters(1000, 3).embeddings
    before, gone = basis(head, centres, fresh) @ head["kernel.weights"], centres.hashes[:1]
    erased = replace(centres, values=np.where((centres.hashes == 1)[:, None], 0, centres.values), forgotten=gone)
    new = unlearning.unlearnt(head, centres, gone) if vector_is_at_hand else unlearning.unlearnt(head, erased, NOBODY)
    after = basis(new, erased, fresh) @ new["kernel.weights"]
    assert (before.argmax(1) == after.argmax(1)).mean() >= 0.98
    assert np.abs(after - before).mean() < (0.02 if vector_is_at_hand else 0.03)
    assert (1 in new["trained"], new["kernel.weights"][0].any(), list(new["forgotten"])) == (False, False, [1])


def read_back(points, head, centres, row):
    """How well the row's vector is recovered from the refitted head, as a cosine; and that of its nearest neighbour.

    It grants far more than a reader has: every label, and the old head's moments and weights for that row.
    """
    new, others = unlearning.unlearnt(head, centres, centres.hashes[[row]]), np.arange(len(points)) != row
    vectors = centres.values.astype(float)
    truth, known = (directions := kernel(head, centres).directions(vectors))[row], directions[others]
    scores = basis(new, centres, vectors[others]) @ new[WEIGHTS]
    weights = (np.eye(CLASSES)[points.codes[others]] - scores) / regression.RIDGE
    missing = scores - basis(head, centres, vectors[others])[:, others] @ weights
    column = missing @ (own := head[WEIGHTS][row]) / (own @ own)
    from_weights = unit(np.linalg.lstsq(known, column - column.mean(), rcond=0.1)[0][None])[0]
    return from_weights @ truth, (known @ truth).max()


def test_the_mean_no_longer_counts_the_picture():
    head, centres = fitted(points := clusters(300, 1))
    vector, others = points.embeddings[0], points.embeddings[1:]
    assert 300 * head["kernel.mean"] - others.sum(0) == pytest.approx(vector, abs=1e-3)
    new = unlearning.unlearnt(head, centres, centres.hashes[:1])
    assert new["kernel.mean"] == pytest.approx(others.mean(0), abs=1e-6)


def test_the_weights_say_no_more_about_the_vector_than_its_nearest_neighbour_does(monkeypatch):
    head, centres = fitted(points := clusters(300, 1))
    recovered, neighbour = np.mean([read_back(points, head, centres, row) for row in range(8)], axis=0)
    assert recovered < neighbour + 0.05

    monkeypatch.setattr(unlearning, "SCORE_STEP", 1e-6)  # which shows that this way of reading works
    monkeypatch.setattr(unlearning, "RIDGE", 1e-9)
    assert read_back(points, head, centres, 0)[0] > 0.9


def test_a_stand_in_passes_for_its_original_only_while_it_is_intact(tmp_path):
    (original := tmp_path / "original").write_bytes(safetensors.numpy.save({"values": np.ones(64)}))
    first = stand_in(original.read_bytes(), {"values": np.zeros(64)})
    second = stand_in(first, {"values": np.zeros(32)})
    assert vouched_sha256(first) == vouched_sha256(second) == file_hash(original)
    assert file_hash(original) not in (vouched_sha256(first[:-1] + b"\1"), vouched_sha256(first[:-8]))
