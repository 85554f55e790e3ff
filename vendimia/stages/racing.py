"""The stages that decide which candidates train in full: a plan, the trials, the leader's refinements, the verdict."""

from dataclasses import asdict, replace
from typing import Any

from vendimia.config.schema import seconds
from vendimia.data.records import VAL, Example
from vendimia.errors import UserError
from vendimia.evaluation import race as rules
from vendimia.evaluation.metrics import Outcome
from vendimia.files import read_json, remove, write_json
from vendimia.stages import Context
from vendimia.stages.training import job_of
from vendimia.tables import read_rows
from vendimia.training import budget
from vendimia.training import job as jobs
from vendimia.training.cost import measure
from vendimia.training.weights import spec_of

OVER_BUDGET = "it does not fit in the budget"


def plan(context: Context) -> None:
    """Decide who races, and record what each candidate would cost."""
    params, name = context.params, context.name
    examples = read_rows(context.paths.examples, Example)
    racers = params.racers(name) if rules.is_worth_racing(examples) else []
    record: dict[str, Any] = {"allowance": None, "estimates": {}}
    if limit := params.budget(name):
        estimates, overhead = _estimates(context, examples)
        allowance = seconds(limit) - overhead
        racers = budget.choose_racers({key: estimates[key] for key in racers}, allowance)
        record = {"allowance": allowance, "estimates": {key: asdict(each) for key, each in estimates.items()}}
    has_rival = len(racers) > 1 or any(params.candidates[key].refines in racers for key in params.refinements(name))
    write_json(context.paths.estimates, record)
    remove(context.paths.plans)
    for key in params.entrants(name):
        write_json(context.paths.plan(key), {"races": has_rival and key in racers})


def _estimates(context: Context, examples: list[Example]) -> tuple[dict[str, budget.Estimate], float]:
    """Each entrant's work, and the run's overhead."""
    if not context.dataset.speed:
        raise UserError("A budget needs this machine's speed: run `vendimia sync` to record it.")
    machine = budget.Machine(context.dataset.speed, context.dataset.gpu_speed)
    counts, sample = budget.count(examples), budget.count(rules.sample(examples))
    entrants = {key: context.params.candidates[key] for key in context.params.entrants(context.name)}
    costs = {key: measure(spec_of(candidate), context.workspace.cache) for key, candidate in entrants.items()}
    estimates = {key: budget.estimate(entrants[key], cost, counts, sample, machine) for key, cost in costs.items()}
    if machine.gpu_speed:  # validation and test still go through the CPU predictor
        cpu, held_out = budget.Machine(machine.speed), counts.total - counts.train
        for key, each in estimates.items():
            scoring = held_out * cpu.seconds(network=costs[key].serving_gflops)
            estimates[key] = replace(each, fixed=each.fixed + scoring)
    return estimates, budget.overhead(len(examples), costs.values(), machine)


def trial(context: Context, key: str) -> None:
    races = read_json(context.paths.plan(key))["races"]
    write_json(context.paths.trial(key), _try(context, key) if races else {})


def refine(context: Context, key: str) -> None:
    """Try a refinement on the sample, if what it refines leads the race and there is time."""
    candidates, trials = context.params.candidates, _trials(context)
    ran = _ran(trials)
    leader, parent = next(iter(rules.judge(ran)[0]), None), candidates[key].refines
    rivals = [each for each in context.params.refinements(context.name) if candidates[each].refines == parent]
    estimates, allowance = _left(context, list(ran))
    if leader is None:  # without a race, it is a candidate like any other
        result = {}
    elif parent != leader:
        result = {"reason": f"it refines {parent}, which does not lead the race"}
    elif ran[leader].is_flawless:
        result = {"reason": f"{parent} makes no mistake on the sample"}
    elif estimates and key not in budget.choose_refinements(
        {each: estimates[each] for each in rivals}, allowance - estimates[leader].work()
    ):
        result = {"reason": OVER_BUDGET}
    else:
        result = _try(context, key)
    write_json(context.paths.refinement(key), result)


def _try(context: Context, key: str) -> dict[str, Any]:
    examples = rules.sample(read_rows(context.paths.examples, Example))
    checkpoints = context.workspace.checkpoints(context.name, f"{key}.trial")
    job = job_of(context, key, context.params.candidates[key], examples)
    result = jobs.trial(job, context.dataset.unsure, checkpoints)
    remove(checkpoints)
    return result


def race(context: Context) -> None:
    """Give each candidate its orders: whether to train, and under a budget for how long."""
    params, paths = context.params, context.paths
    entrants, first_round = params.entrants(context.name), _trials(context)
    second_round = {key: read_json(paths.refinement(key)) for key in params.refinements(context.name)}
    trials = first_round | second_round
    ran, reasons = _ran(trials), {key: trial["reason"] for key, trial in trials.items() if "reason" in trial}
    finalists, dropped = rules.judge(_ran(first_round))
    waiting, outdone = rules.judge_refinements(finalists, list(_ran(second_round)), ran)
    reasons |= dropped | outdone
    waiting += [key for key in entrants if key not in waiting and key not in reasons]

    estimates, allowance = _left(context, list(ran))
    epochs: dict[str, int | None] = dict.fromkeys(waiting)
    if estimates:
        epochs = {**budget.allot({key: estimates[key] for key in waiting}, allowance)}
        reasons |= {key: OVER_BUDGET for key in waiting if key not in epochs}
    remove(paths.orders)
    # An order holds nothing about the others, so a change to one candidate does not retrain the rest.
    for key in entrants:
        write_json(paths.order(key), {"train": key in epochs, "max_epochs": epochs.get(key)})
    samples = {key: {k: v for k, v in trials[key].items() if k != "outcomes"} for key in ran}
    write_json(paths.standings, {key: {"reason": reason, **samples.get(key, {})} for key, reason in reasons.items()})


def _trials(context: Context) -> dict[str, Any]:
    return {key: read_json(context.paths.trial(key)) for key in context.params.racers(context.name)}


def _ran(trials: dict[str, Any]) -> dict[str, rules.Trial]:
    return {
        key: rules.Trial([Outcome(split=VAL, **row) for row in trial["outcomes"]], trial["loss"], trial["gflops"])
        for key, trial in trials.items()
        if "outcomes" in trial
    }


def _left(context: Context, tried: list[str]) -> tuple[dict[str, budget.Estimate], float]:
    """Each candidate's work, and the allowance, after these trials. Without a budget there are no estimates."""
    plan = read_json(context.paths.estimates)
    estimates = {key: budget.Estimate(**fields) for key, fields in plan["estimates"].items()}
    spent = sum(each.trial for key, each in estimates.items() if key in tried)
    left = {key: each.after_trial() if key in tried else each for key, each in estimates.items()}
    return left, (plan["allowance"] or 0) - spent
