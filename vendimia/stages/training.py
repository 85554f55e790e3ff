"""The stages that need PyTorch."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from vendimia.config.schema import Candidate, seconds
from vendimia.data.records import TRAIN, VAL, Example
from vendimia.data.shards import Pictures
from vendimia.errors import UserError
from vendimia.evaluation import budget, race
from vendimia.files import atomic, read_json, remove, write_json
from vendimia.stages import Context
from vendimia.tables import read_rows
from vendimia.training import job as jobs
from vendimia.training.cost import measure
from vendimia.training.recipes import Job
from vendimia.training.weights import spec_of, starting_weights


def check(context: Context) -> None:
    """Not in dvc.yaml: finds the mistakes in params.yaml that only timm can see."""
    for key in context.params.entrants(context.name):
        try:
            spec_of(context.params.candidates[key])
        except UserError as error:
            raise UserError(f"params.yaml: candidates.{key}: {error}") from None


def fetch(context: Context, key: str) -> str:
    """Not in dvc.yaml: loads a candidate's weights, so that a failure shows before any training."""
    workspace = context.workspace
    return str(starting_weights(context.params.candidates[key], context.params.seed, workspace.root, workspace.cache))


def plan(context: Context) -> None:
    """Decide who races, and record what each candidate would cost."""
    params, dataset = context.params, context.dataset
    examples = read_rows(context.paths.examples, Example)
    racers = params.racers(context.name) if race.is_worth_racing(examples) else []
    record: dict[str, object] = {"allowance": None, "estimates": {}}
    if dataset.budget:
        if not dataset.speed:
            raise UserError("A budget needs this machine's speed: run `vendimia sync` to record it.")
        training = [example for example in examples if example.split == TRAIN]
        counts = budget.Counts(
            train=len(training),
            repeated=sum(example.repeats for example in training),
            val=sum(example.split == VAL for example in examples),
            total=len(examples),
        )
        size = len(race.sample(examples))
        entrants = {key: params.candidates[key] for key in params.entrants(context.name)}
        estimates = {key: budget.estimate(c, measure(spec_of(c)), counts, size) for key, c in entrants.items()}
        allowance = seconds(dataset.budget) * dataset.speed - budget.overhead(counts)
        racers = budget.choose_racers({key: estimates[key] for key in racers}, allowance)
        record = {"allowance": allowance, "estimates": {key: asdict(each) for key, each in estimates.items()}}
    write_json(context.paths.estimates, record)
    remove(context.paths.plans)
    for key in params.entrants(context.name):
        write_json(context.paths.plan(key), {"races": len(racers) > 1 and key in racers})


def trial(context: Context, key: str) -> None:
    result = {}
    if read_json(context.paths.plan(key))["races"]:
        examples = race.sample(read_rows(context.paths.examples, Example))
        result = jobs.trial(_job(context, key, context.params.candidates[key], examples), context.dataset.unsure)
    write_json(context.paths.trial(key), result)


def train(context: Context, key: str) -> None:
    candidate, output = context.params.candidates[key], context.paths.candidate(key)
    order = read_json(context.paths.order(key))
    if not order["train"]:
        with atomic(output) as draft:
            write_json(draft / "result.json", {})
        return
    epochs = min(candidate.epochs, order["max_epochs"] or candidate.epochs)
    frozen_epochs = candidate.frozen_epochs * epochs // candidate.epochs
    candidate = candidate.model_copy(update={"epochs": epochs, "frozen_epochs": frozen_epochs})
    checkpoints = context.checkpoints or str(context.workspace.checkpoints(context.name, key))
    job = _job(context, key, candidate, read_rows(context.paths.examples, Example))
    jobs.train(job, context.dataset.unsure, checkpoints, output)
    remove(context.workspace.checkpoints(context.name, key))


def _job(context: Context, key: str, candidate: Candidate, examples: Sequence[Example]) -> Job:
    return Job(
        title=f"{context.name}-{key}",
        candidate=candidate,
        seed=context.params.seed,
        filters=context.dataset.filters,
        examples=examples,
        pictures=Pictures(context.paths.shards),
        start=context.weights or Path(fetch(context, key)),
        cache=context.workspace.cache,
    )
