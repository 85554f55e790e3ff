"""The steps that load, try and train one candidate."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vendimia.config.schema import Candidate
from vendimia.data.records import Example
from vendimia.data.shards import Pictures
from vendimia.errors import UserError
from vendimia.evaluation.race import Order, sample
from vendimia.files import atomic, read_json, remove, write_json
from vendimia.stages import Context
from vendimia.tables import read_rows
from vendimia.training import job as jobs
from vendimia.training.cost import measure
from vendimia.training.recipes import Job
from vendimia.training.weights import grouping_network, spec_of, starting_weights


def check(context: Context) -> None:
    """Find the mistakes in params.yaml that only timm can see."""
    for key in context.params.entrants(context.name):
        try:
            spec_of(context.params.candidates[key])
        except UserError as error:
            raise UserError(f"params.yaml: candidates.{key}: {error}") from None


def grouping_graph(context: Context) -> dict[str, Any]:
    """The spec and the files of the network whose features help to find groups."""
    return grouping_network(context.workspace)


def load(context: Context, key: str) -> dict[str, Any]:
    """Load a candidate's weights, so that a failure shows before any training. Under a budget, also count its cost."""
    weights, cost = _weights(context, key), None
    if context.params.budget(context.name):
        cost = asdict(measure(spec_of(context.params.candidates[key]), context.workspace.cache))
    return {"weights": str(weights), "cost": cost}


def trial(context: Context, key: str) -> dict[str, Any]:
    examples = sample(read_rows(context.paths.examples, Example))
    checkpoints = context.workspace.checkpoints(context.name, f"{key}.trial")
    result = jobs.trial(_job(context, key, context.params.candidates[key], examples), checkpoints)
    remove(checkpoints)
    return asdict(result)


def train(context: Context, key: str) -> None:
    candidate, output = context.params.candidates[key], context.paths.candidate(key)
    order = Order(**read_json(context.paths.order(key)))
    if not order.train:  # DVC wants an output from every stage
        with atomic(output) as draft:
            write_json(draft / "result.json", {"trained": False})
        return
    epochs = min(candidate.epochs, order.max_epochs or candidate.epochs)
    frozen_epochs = candidate.frozen_epochs * epochs // candidate.epochs
    candidate = candidate.model_copy(update={"epochs": epochs, "frozen_epochs": frozen_epochs})
    checkpoints = context.checkpoints or str(context.workspace.checkpoints(context.name, key))
    job = _job(context, key, candidate, read_rows(context.paths.examples, Example))
    jobs.train(job, checkpoints, output)
    remove(context.workspace.checkpoints(context.name, key))


def _weights(context: Context, key: str) -> Path:
    workspace = context.workspace
    return starting_weights(context.params.candidates[key], context.params.seed, workspace.root, workspace.cache)


def _job(context: Context, key: str, candidate: Candidate, examples: Sequence[Example]) -> Job:
    return Job(
        title=f"{context.name}-{key}",
        candidate=candidate,
        seed=context.params.seed,
        filters=context.dataset.filters,
        examples=examples,
        pictures=Pictures.at(context.paths.shards),
        start=context.weights or _weights(context, key),
        cache=context.workspace.cache,
    )
