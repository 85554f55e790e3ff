"""The race stage: decide which candidates train in full, from trials on a sample and within the budget."""

import math
from collections.abc import Collection, Iterable
from dataclasses import asdict, replace

from pydantic import TypeAdapter

from vendimia import storage
from vendimia.config.schema import OWN, seconds
from vendimia.data.records import TRAIN, Example
from vendimia.errors import UserError
from vendimia.evaluation import race as rules
from vendimia.evaluation import screening
from vendimia.evaluation.race import Order, Record, Standing, Trial
from vendimia.files import digest, read_json, remove, write_json
from vendimia.stage_table import COSTS, LOAD, TRIAL
from vendimia.stages import CandidatesFailed, Context
from vendimia.tables import read_rows
from vendimia.training import budget
from vendimia.training.budget import Cost, Plan

OVER_BUDGET = "it does not fit in the budget"


def race(context: Context) -> None:
    """Write each candidate's standing, and its order: whether to train, and under a budget for how long."""
    params, paths, name = context.params, context.paths, context.name
    examples = read_rows(paths.examples, Example)
    # A refinement's weights wait for its trial, which it may never get.
    failed = context.fan_out(LOAD, [key for key in params.entrants(name) if key not in params.refinements(name)])[1]
    plan = _plan(context, examples, failed)
    loaded = [key for key in params.entrants(name) if key not in failed]
    screens, record = _screens(context, loaded, plan), _record(context, examples)

    def run_trials(keys: Iterable[str]) -> dict[str, Trial]:
        keys = [key for key in keys if key in loaded]
        results, causes = context.fan_out(TRIAL, [key for key in keys if key not in record.trials])
        failed.update(causes)
        record.trials.update({key: TypeAdapter(Trial).validate_python(result) for key, result in results.items()})
        return {key: record.trials[key] for key in keys if key in record.trials}

    trials = rules.comparable(run_trials(_racers(context, screens, plan)))
    finalists, dropped = rules.judge(trials)
    wanted, skipped = _refinements(context, finalists[0], trials, plan) if finalists else ([], {})
    refined = run_trials(wanted)
    trials = rules.comparable(trials | refined)
    finalists, outdone = rules.judge_refinements(finalists, list(refined), trials)
    reasons = screens | skipped | dropped | outdone | dict.fromkeys(failed, "it failed")
    finalists += [key for key in loaded if key not in finalists and key not in reasons]

    epochs: dict[str, int | None] = dict.fromkeys(finalists)
    max_passed: dict[str, int] = {}
    if plan:
        left = plan.after_trials(trials)
        allotted = budget.allot(left.of(finalists), left.allowance)
        epochs, max_passed = {**allotted}, budget.limit_passed(left, allotted)
        for key in (key for key in finalists if key not in epochs):
            needed = seconds(params.budget(name) or "0s") - left.allowance + left.estimates[key].work(1)
            reasons[key] = f"{OVER_BUDGET}; alone it needs about {math.ceil(needed / 60)}m"
    write_json(paths.estimates, asdict(plan) if plan else {"allowance": None, "estimates": {}})
    storage.write(str(paths.trials), TypeAdapter(Record).dump_json(record))
    brief = {key: replace(trial, outcomes=[]) for key, trial in trials.items()}
    write_json(paths.standings, {k: asdict(Standing(reasons.get(k), brief.get(k))) for k in params.entrants(name)})
    remove(paths.orders)
    # An order holds nothing about the others, so a change to one candidate does not retrain the rest.
    for key in params.entrants(name):
        write_json(paths.order(key), asdict(Order(key in epochs, epochs.get(key), max_passed.get(key))))
    if failed:
        raise CandidatesFailed(name, failed)


def _record(context: Context, examples: list[Example]) -> Record:
    """The last race's trials if they still hold, and otherwise none."""
    inputs, path = read_json(context.workspace.inputs), context.paths.trials
    filters = [each.model_dump() for each in context.dataset.filters]
    fresh = Record.of(
        digest(inputs["entrants"][context.name], inputs["code"]["race"], context.params.seed, filters), examples
    )
    last = TypeAdapter(Record).validate_json(path.read_bytes()) if path.exists() else None
    return last if last and last.holds_for(fresh) else fresh


def _plan(context: Context, examples: list[Example], failed: dict[str, str]) -> Plan | None:
    """Candidates whose cost cannot be counted are added to `failed`."""
    if not (limit := context.params.budget(context.name)):
        return None
    if not context.dataset.speed:
        raise UserError("A budget needs this machine's speed: run `vendimia sync` to record it.")
    counted, causes = context.fan_out(
        COSTS, [key for key in context.params.entrants(context.name) if key not in failed]
    )
    failed.update(causes)
    machine = budget.Machine(context.dataset.speed, context.dataset.gpu_speed)
    counts, sample = budget.count(examples), budget.count(rules.sample(examples))
    held_out = [each for each in examples if each.split != TRAIN][::2]  # a guess at how many a screen passes on
    least = budget.count([*{*held_out, *rules.balanced_sample(examples, screening.SAMPLE)}])
    costs = {key: {role: Cost(**cost) for role, cost in each.items()} for key, each in counted.items()}

    def estimate(key: str) -> budget.Estimate:
        candidates = {OWN: context.params.candidates[key], **context.params.members(key)}
        networks = {role: (candidate, costs[key][role]) for role, candidate in candidates.items()}
        return budget.estimate_whole(networks, counts, least, sample, machine)

    every = {cost for each in costs.values() for cost in each.values()}
    return Plan(seconds(limit) - budget.overhead(len(examples), every, machine), {key: estimate(key) for key in costs})


def _screens(context: Context, loaded: Collection[str], plan: Plan | None) -> dict[str, str]:
    """A preset's candidates that do not train alone, and why. One would tie with its cascade, and win by its cost."""
    candidates = context.params.candidates
    cascades = [key for key in loaded if not candidates[key].refines and not context.dataset.only]
    screened = {candidates[key].screen: key for key in cascades if not plan or plan.fits(key)}
    frozen = [key for key in loaded if candidates[key].recipe_settings == candidates[key].frozen().recipe_settings]
    return {key: f"it is the screen of {screened[key]}" for key in frozen if key in screened}


def _racers(context: Context, screens: Collection[str], plan: Plan | None) -> list[str]:
    """Those that get a trial: none if one would be alone."""
    params = context.params
    racers = [key for key in params.racers(context.name) if key not in screens]
    if plan:
        racers = budget.choose_racers(plan.of(racers), plan.allowance)
    has_refinement = any(params.candidates[key].refines in racers for key in params.refinements(context.name))
    return racers if len(racers) > 1 or has_refinement else []


def _refinements(
    context: Context, leader: str, trials: dict[str, Trial], plan: Plan | None
) -> tuple[list[str], dict[str, str]]:
    """The refinements that get a trial, and why each other one does not."""
    parents = {key: context.params.candidates[key].refines for key in context.params.refinements(context.name)}
    skipped = {
        key: f"it refines {each}, which does not lead the race" for key, each in parents.items() if each != leader
    }
    wanted = chosen = [key for key in parents if key not in skipped]
    if trials[leader].accuracy >= (1 if plan else rules.GOOD_ENOUGH):
        return [], skipped | dict.fromkeys(wanted, f"{leader} already gets {trials[leader].accuracy:.1%} on the sample")
    if plan:
        left = plan.after_trials(trials)
        chosen = budget.choose_refinements(left.of(wanted), left.allowance - left.estimates[leader].work())
    return chosen, skipped | {key: OVER_BUDGET for key in wanted if key not in chosen}
