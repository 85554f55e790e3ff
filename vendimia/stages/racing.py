"""The race stage: decide which candidates train in full. docs/training.md gives the procedure in five steps."""

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace

from pydantic import TypeAdapter

from vendimia import storage
from vendimia.config.schema import OWN, seconds
from vendimia.data.records import TRAIN, Example
from vendimia.errors import UserError
from vendimia.evaluation import race as rules
from vendimia.evaluation import screening
from vendimia.evaluation.metrics import accuracy
from vendimia.evaluation.race import Order, Record, Standing, Trial
from vendimia.files import digest, read_json, remove, write_json
from vendimia.stage_table import COSTS, LOAD, TRIAL
from vendimia.stages import CandidatesFailed, Context
from vendimia.tables import read_rows
from vendimia.training.budget import Budget, Cost, Counts, Machine, estimate

OVER_BUDGET = "it does not fit in the budget"


def race(context: Context) -> None:
    """Write each candidate's standing, and its order: whether to train, and under a budget for how long."""
    params, paths, name = context.params, context.paths, context.name
    entrants, refinements = params.entrants(name), params.refinements(name)
    examples = read_rows(paths.examples, Example)
    # A refinement's weights wait for its trial, which it may never get.
    failed = context.fan_out(LOAD, [key for key in entrants if key not in refinements])[1]
    budget, record = _budget(context, examples, failed), _record(context, examples)
    allowance = budget.left
    write_json(paths.estimates, {key: asdict(each) for key, each in budget.estimates.items()})

    def tried(keys: Sequence[str]) -> dict[str, Trial]:
        results, causes = context.fan_out(TRIAL, [key for key in keys if key not in record.trials])
        failed.update(causes)
        record.trials.update({key: TypeAdapter(Trial).validate_python(result) for key, result in results.items()})
        return {key: record.trials[key] for key in keys if key in record.trials}

    reasons = _screens(context, examples, [key for key in entrants if key not in failed], budget)
    refinements = [key for key in refinements if key not in reasons and key not in failed]
    racers = [key for key in params.racers(name) if key not in reasons and key not in failed]
    racers = sorted((key for key in racers if budget.least(key) <= budget.left), key=budget.least)
    if len(racers) < 2 and not any(params.candidates[key].refines in racers for key in refinements):
        racers = []

    trials = tried([key for key in racers if budget.take_trial(key, reserve=budget.least(key))])
    trials = dict(sorted(trials.items(), key=lambda item: item[1].gflops))
    leader = rules.judge(trials)[0]
    for key in refinements:
        if reason := _reason_not_to_refine(context, key, leader, trials, budget):
            reasons[key] = reason
    trials |= tried([key for key in refinements if key not in reasons])
    leader, dropped = rules.judge(trials)
    reasons |= dropped | dict.fromkeys(failed, "it failed")

    finalists = sorted((key for key in entrants if key not in reasons), key=lambda key: key != leader)
    orders = budget.take_orders(finalists)
    for key in (key for key in finalists if key not in orders):
        needed = seconds(params.budget(name) or "0s") - allowance + budget.least(key)
        reasons[key] = f"{OVER_BUDGET}; alone it needs about {math.ceil(needed / 60)}m"

    storage.write(str(paths.trials), TypeAdapter(Record).dump_json(record))
    brief = {key: replace(trial, outcomes=[]) for key, trial in trials.items()}
    write_json(paths.standings, {key: asdict(Standing(reasons.get(key), brief.get(key))) for key in entrants})
    remove(paths.orders)
    # An order holds nothing about the others, so a change to one candidate does not retrain the rest.
    for key in entrants:
        write_json(paths.order(key), asdict(orders.get(key, Order(False))))
    if failed:
        raise CandidatesFailed(name, failed)


def _reason_not_to_refine(
    context: Context, key: str, leader: str | None, trials: dict[str, Trial], budget: Budget
) -> str | None:
    """Why a refinement gets no trial. If there is no reason, its trial is taken from the budget."""
    if not leader:
        return OVER_BUDGET if budget.left < math.inf else "no candidate was tried that it could refine"
    if leader != context.params.candidates[key].refines:
        return f"it refines {context.params.candidates[key].refines}, which does not lead the race"
    if (right := accuracy(trials[leader].outcomes)) >= (rules.GOOD_ENOUGH if budget.left == math.inf else 1):
        return f"{leader} already gets {right:.1%} on the sample"
    reserve = budget.estimates[leader].work() + budget.estimates[key].work()
    return None if budget.take_trial(key, reserve) else OVER_BUDGET


def _screens(context: Context, examples: Sequence[Example], loaded: Collection[str], budget: Budget) -> dict[str, str]:
    """A preset's candidates that do not train alone, and why. One would tie with its cascade, and win by its cost."""
    candidates = context.params.candidates
    cascades = [key for key in loaded if not candidates[key].refines and not context.dataset.only]
    screened = {candidates[key].screen: key for key in cascades if budget.least(key) <= budget.left}
    frozen = [key for key in loaded if candidates[key].recipe_settings == candidates[key].frozen().recipe_settings]
    reason = "it is the screen of {}" if screening.has_enough(examples) else "too few pictures for it to screen {}"
    return {key: reason.format(screened[key]) for key in frozen if key in screened}


def _record(context: Context, examples: list[Example]) -> Record:
    """The last race's trials if they still hold, and otherwise none."""
    inputs, path = read_json(context.workspace.inputs), context.paths.trials
    filters = [each.model_dump() for each in context.dataset.filters]
    fresh = Record.of(
        digest(inputs["entrants"][context.name], inputs["code"]["race"], context.params.seed, filters), examples
    )
    last = TypeAdapter(Record).validate_json(path.read_bytes()) if path.exists() else None
    return last if last and last.holds_for(fresh) else fresh


def _budget(context: Context, examples: list[Example], failed: dict[str, str]) -> Budget:
    """Candidates whose cost cannot be counted are added to `failed`."""
    params, dataset = context.params, context.dataset
    if not (limit := params.budget(context.name)):
        return Budget()
    if not dataset.speed:
        raise UserError("A budget needs this machine's speed: run `vendimia sync` to record it.")
    costs, causes = context.fan_out(COSTS, [key for key in params.entrants(context.name) if key not in failed])
    failed.update(causes)
    held_out = [each for each in examples if each.split != TRAIN][::2]  # a guess at how many a screen passes on
    least = [*{*held_out, *rules.balanced_sample(examples, screening.SAMPLE)}]
    counts = [Counts.of(each) for each in (examples, least, rules.sample(examples))]
    machine, estimates = Machine(dataset.speed, dataset.gpu_speed), {}
    for key, by_role in costs.items():
        candidates = {OWN: params.candidates[key], **params.members(key)}
        networks = {role: (each, Cost(**by_role[role])) for role, each in candidates.items()}
        estimates[key] = estimate(networks, counts[0], counts[1], counts[2], machine)
    return Budget(seconds(limit) - machine.overhead(len(examples)), estimates)
