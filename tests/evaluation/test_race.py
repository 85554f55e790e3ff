import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.outcomes import outcomes
from vendimia.config.schema import Candidate
from vendimia.data.records import Example
from vendimia.evaluation import race
from vendimia.training.budget import Budget, Cost, Counts, Estimate, Machine, estimate


def trials(**mistakes):
    """From each one's mistakes in 300, the cheapest first."""
    return {name: race.Trial(outcomes(wrong, 300), 1) for name, wrong in mistakes.items()}


def test_a_costlier_candidate_must_be_clearly_better_and_a_cheaper_one_not_far_behind():
    leader, dropped = race.judge(trials(poor=range(60), small=range(8), mid=range(5), big=range(1, 5)))
    assert leader == "mid"
    assert dropped == {
        "poor": "18.3 points behind mid on the sample",
        "big": "not clearly better than mid (98.7% right on the sample, to 98.3%)",
    }


@given(st.lists(st.sets(st.integers(0, 40)), min_size=1, max_size=4))
def test_the_leader_goes_on_and_is_at_least_as_good_as_the_cheapest(mistakes):
    field = {f"c{n}": wrong for n, wrong in enumerate(mistakes)}
    leader, dropped = race.judge(trials(**field))
    assert leader not in dropped
    assert len(field[leader]) <= len(mistakes[0])


def test_the_races_sample_has_as_many_of_each_class():
    examples = [
        Example(hash=f"{n:05}", label="ab"[n % 10 == 0], group="", split="train", repeats=3) for n in range(3000)
    ]
    assert [sum(e.repeats for e in race.sample(examples) if e.label == label) for label in "ab"] == [160, 160]
    assert race.sample(examples[:300]) == examples[:300]


def test_trials_are_compared_on_the_pictures_that_both_answered():
    frozen, tuned = outcomes(range(100, 200), 300), outcomes(count=100)
    assert race.judge({"frozen": race.Trial(frozen, 1), "tuned": race.Trial(tuned, 1)})[0] == "frozen"


@pytest.mark.parametrize(("seconds", "limit"), [(400, None), (150, 250), (90, 0)])
def test_a_cascade_trains_on_as_many_passed_pictures_as_the_time_allows(seconds, limit):
    budget = Budget(seconds, {"cascade": Estimate(fixed=100, passed=1000, passed_work=200)})
    assert budget.take_orders(["cascade"])["cascade"].max_passed == limit


@given(st.lists(st.tuples(st.integers(1, 100), st.integers(0, 30)), min_size=1, max_size=5), st.integers(-10, 500))
def test_trials_and_orders_fit_the_budget_or_are_the_least_that_can_run(costs, seconds):
    estimates = {str(n): Estimate(fixed=f, per_epoch=e, epochs=5, trial=f / 4) for n, (f, e) in enumerate(costs)}
    budget = Budget(seconds, estimates)
    spent = sum(each.trial for key, each in estimates.items() if budget.take_trial(key, budget.least(key)))
    orders = budget.take_orders(list(estimates))
    assert orders
    assert all(1 <= (order.max_epochs or 5) <= 5 for order in orders.values())
    spent += sum(estimates[key].work(order.max_epochs) for key, order in orders.items())
    assert spent <= max(seconds, min(map(budget.least, estimates)))


def test_without_a_budget_everyone_trains_in_full():
    assert Budget().take_orders(["a", "b"]) == {"a": race.Order(True), "b": race.Order(True)}


def test_more_cores_shorten_the_arithmetic_but_not_the_start_and_a_gpu_only_the_network():
    counts = Counts(train=7000, repeated=7000, val=2000, total=10_000)
    networks = {"own": (Candidate(architecture="x"), Cost(trunk_gflops=100))}

    def work(*speeds):
        return estimate(networks, counts, counts, counts, Machine(*speeds)).work()

    assert work(100) == pytest.approx(10 * work(1000), rel=0.01)
    assert work(100, 1e9) == pytest.approx(3000, rel=0.01)  # the held-out pictures, on the CPU
    assert Machine(100).overhead(0) == Machine(10_000).overhead(0)


@given(st.integers(2, 300))
def test_one_picture_never_takes_the_lead(count):
    field = {"cheap": race.Trial(outcomes([0], count), 1), "costly": race.Trial(outcomes([], count), 2)}
    assert race.judge(field)[0] == "cheap"
