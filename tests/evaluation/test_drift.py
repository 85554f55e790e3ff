import numpy as np
import pytest

from vendimia.evaluation.drift import Answer, Profile, evidence

EVEN = [0.25] * 4


def answers(count, seed, unfamiliar=0.03, mix=EVEN, confidence=0.97):
    rng = np.random.default_rng(seed)
    columns = rng.choice(len(mix), count, p=mix), rng.beta(3 * confidence, 3 - 3 * confidence, count), rng.random(count)
    return [
        Answer(str(label), float(sure), bool(draw < unfamiliar)) for label, sure, draw in zip(*columns, strict=True)
    ]


def first_alarm(stream, usual, step=10):
    return next((n for n in range(step, len(stream) + 1, step) if evidence(stream[:n][::-1], usual)), None)


@pytest.mark.parametrize(
    "traffic", [{}, {"unfamiliar": 0.15, "confidence": 0.6, "mix": [0.01] * 100}], ids=["easy", "hard"]
)
def test_usual_traffic_raises_no_alarm_even_against_a_small_validation_set(traffic):
    trials = ((answers(600, seed, **traffic), [Profile.of(answers(80, 1000 + seed, **traffic))]) for seed in range(50))
    assert sum(bool(first_alarm(stream, usual, 40)) for stream, usual in trials) <= 1


@pytest.mark.parametrize(
    ("traffic", "within", "word"),
    [
        ({"unfamiliar": 0.95}, 20, "unfamiliar"),
        ({"unfamiliar": 0.22}, 300, "unfamiliar"),
        ({"confidence": 0.6}, 100, "confidence"),
        ({"mix": [1, 0, 0, 0]}, 200, "'0' is 100%"),
    ],
)
def test_each_kind_of_drift_is_raised_with_its_evidence(traffic, within, word):
    for seed in range(10):
        usual, stream = [Profile.of(answers(800, 1000 + seed))], answers(within, seed, **traffic)
        assert first_alarm(stream, usual)
        assert word in " ".join(evidence(stream, usual))


def test_traffic_like_what_people_have_labelled_since_is_no_drift_but_a_stranger_kind_is():
    field = {"unfamiliar": 0.25, "mix": [0.5, 0.5, 0, 0], "confidence": 0.85}
    usual = [Profile.of(answers(800, 0)), Profile.of(answers(20, 1, **field))]
    assert first_alarm(answers(600, 2, **field), usual[:1])
    assert not first_alarm(answers(600, 2, **field), usual)
    assert first_alarm(answers(50, 3, unfamiliar=1), usual)
