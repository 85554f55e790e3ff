from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.outcomes import outcomes
from vendimia.config.schema import Candidate
from vendimia.data.records import Example
from vendimia.evaluation import race
from vendimia.training import budget


def trials(**racers):
    """From each one's mistakes in 300, loss and cost."""
    return {name: race.Trial(outcomes(range(n), 300), loss, gflops) for name, (n, loss, gflops) in racers.items()}


def test_clear_losers_and_slower_rivals_are_dropped_and_cheaper_rivals_go_on():
    finalists, dropped = race.judge(trials(poor=(60, 0.5, 1), small=(7, 0.12, 2), mid=(5, 0.1, 5), big=(6, 0.11, 9)))
    assert finalists == ["mid", "small"]
    assert dropped == {
        "poor": "18.3 points of macro-F1 behind mid on the sample",
        "big": "slower than mid, and no better on the sample",
    }


def test_the_cheapest_racer_keeps_its_nearest_rival():
    assert race.judge(trials(small=(5, 0.1, 1), mid=(7, 0.12, 5), big=(6, 0.11, 9)))[0] == ["small", "big"]


def test_a_refinement_goes_on_only_if_it_pays_and_alone_if_it_outclasses():
    def judged(loss):
        field = trials(base=(9, 0.2, 2), rival=(9, 0.21, 1), finer=(9, loss, 4))
        return race.judge_refinements(["base", "rival"], ["finer"], field)

    assert judged(0.195) == (
        ["base", "rival"],
        {"finer": "it does not pay, with a loss of 0.195 on the sample to base's 0.2"},
    )
    assert judged(0.185) == (["finer", "base", "rival"], {})
    assert judged(0.1)[0] == ["finer"]
    assert judged(0.1)[1]["base"] == "outclassed, with a loss of 0.2 on the sample to finer's 0.1"


@given(st.lists(st.tuples(st.integers(0, 40), st.floats(0.01, 1), st.integers(1, 3)), min_size=2, max_size=4))
def test_everyone_either_goes_on_or_is_told_why_not(lines):
    *racers, finer = field = trials(**{f"c{n}": line for n, line in enumerate(lines)})
    finalists, dropped = race.judge({name: field[name] for name in racers})
    going, outdone = race.judge_refinements(finalists, [finer], field)
    assert going
    assert sorted([*going, *dropped, *outdone]) == list(field)


def test_the_races_sample_has_as_many_of_each_class():
    examples = [
        Example(hash=f"{n:05}", label="ab"[n % 10 == 0], group="", split="train", repeats=3) for n in range(3000)
    ]
    assert [sum(e.repeats for e in race.sample(examples) if e.label == label) for label in "ab"] == [160, 160]
    assert race.sample(examples[:300]) == examples[:300]


def test_trials_are_compared_on_the_pictures_that_all_of_them_answered():
    rows = [replace(each, likelihood=0.5 if n < 100 else 1) for n, each in enumerate(outcomes(count=300))]
    compared = race.comparable({"frozen": race.Trial(rows, 0.23, 1), "tuned": race.Trial(rows[:100], 0.69, 1)})
    assert compared["frozen"].loss == compared["tuned"].loss == pytest.approx(0.693, abs=1e-3)


@pytest.mark.parametrize(("allowance", "limits"), [(400, {}), (150, {"cascade": 250}), (90, {"cascade": 0})])
def test_a_cascade_trains_on_as_many_passed_pictures_as_the_time_allows(allowance, limits):
    each = budget.Estimate(fixed=100, per_epoch=0, epochs=1, trial=0, saved_by_trial=0, passed=1000, passed_work=200)
    assert budget.limit_passed(budget.Plan(allowance, {"cascade": each}), {"cascade": 1}) == limits


@given(st.lists(st.tuples(st.integers(1, 100), st.integers(0, 30)), min_size=1, max_size=5), st.integers(-10, 500))
def test_a_plan_fits_its_budget_or_is_the_least_that_can_run(costs, allowance):
    estimates = {
        str(n): budget.Estimate(fixed=f, per_epoch=e, epochs=5, trial=f / 4, saved_by_trial=0)
        for n, (f, e) in enumerate(costs)
    }
    epochs = budget.allot(estimates, allowance)
    assert epochs
    assert all(1 <= count <= 5 for count in epochs.values())
    work = sum(estimates[name].work(count) for name, count in epochs.items())
    assert work <= max(allowance, min(each.work(1) for each in estimates.values()))
    assert sum(estimates[name].trial for name in budget.choose_racers(estimates, allowance)) <= max(allowance, 0)
    tried = [estimates[name] for name in budget.choose_refinements(estimates, allowance)]
    assert all(sum(other.trial for other in tried) + each.work() <= allowance for each in tried)


def test_more_cores_shorten_the_arithmetic_but_not_the_start_and_a_gpu_only_the_network():
    counts, cost = budget.Counts(train=7000, repeated=7000, val=2000, total=10_000), budget.Cost(trunk_gflops=100)

    def work(*speeds):
        return budget.estimate(Candidate(architecture="x"), cost, counts, counts, budget.Machine(*speeds)).work()

    assert work(100) == pytest.approx(10 * work(1000), rel=0.01)
    held_out_on_cpu = 3000 * cost.trunk_gflops / 100
    assert 20 < work(100, 1e9) - held_out_on_cpu < work(100) / 100
    assert budget.overhead(0, [cost], budget.Machine(100)) == budget.overhead(0, [cost], budget.Machine(10_000))
