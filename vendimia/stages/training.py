"""The stages that load and train one candidate."""

from collections.abc import Sequence
from pathlib import Path

from vendimia.config.schema import Candidate
from vendimia.data.records import Example
from vendimia.data.shards import Pictures
from vendimia.errors import UserError
from vendimia.files import atomic, read_json, remove, write_json
from vendimia.stages import Context
from vendimia.tables import read_rows
from vendimia.training import job as jobs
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
    job = job_of(context, key, candidate, read_rows(context.paths.examples, Example))
    jobs.train(job, context.dataset.unsure, checkpoints, output)
    remove(context.workspace.checkpoints(context.name, key))


def job_of(context: Context, key: str, candidate: Candidate, examples: Sequence[Example]) -> Job:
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
