"""The steps that load, try and train one candidate."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from vendimia.config.schema import OWN, Candidate
from vendimia.data.names import named_classes
from vendimia.data.records import Example
from vendimia.data.shards import Pictures
from vendimia.errors import UserError
from vendimia.evaluation.race import Order, sample
from vendimia.files import atomic, read_json, remove, write_json
from vendimia.models.graph_cache import WeightsFile
from vendimia.stages import Context
from vendimia.tables import read_rows
from vendimia.training import few_shot_job
from vendimia.training import job as jobs
from vendimia.training.cost import measure
from vendimia.training.recipes import Job
from vendimia.training.weights import as_member, grouping_network, spec_of, starting_weights


def check(context: Context) -> None:
    """Find the mistakes in params.yaml that only timm can see."""
    for key in context.params.entrants(context.name):
        try:
            for each in (context.params.candidates[key], *context.params.members(key).values()):
                spec_of(each, cache=context.workspace.cache)
        except UserError as error:
            raise UserError(f"params.yaml: candidates.{key}: {error}") from None


def grouping_graph(context: Context) -> dict[str, Any]:
    """The spec and the files of the network whose features help to find groups."""
    return grouping_network(context.workspace, str(context.params.grouping_fit(context.name)))


def load(context: Context, key: str) -> None:
    """Load each network's weights, so that a failure shows before any training."""
    _networks(context, key)


def costs(context: Context, key: str) -> dict[str, Any]:
    """Each network's, by role."""
    cache = context.workspace.cache
    return {role: asdict(measure(spec_of(each, cache=cache), cache)) for role, each in _roles(context, key).items()}


def weight_files(context: Context, key: str) -> dict[str, str]:
    return {role: str(start.path()) for role, (_, start) in _networks(context, key).items()}


def trial(context: Context, key: str) -> dict[str, Any]:
    """Its checkpoint is left for the train stage, which need not repeat a trial that had all the pictures."""
    job = _job(context, key, context.params.candidates[key], sample(read_rows(context.paths.examples, Example)))
    return asdict(jobs.trial(job, context.workspace.checkpoints(context.name, key)))


def train(context: Context, key: str) -> None:
    candidate, output = context.params.candidates[key], context.paths.candidate(key)
    order = Order(**read_json(context.paths.order(key)))
    if order.train:
        epochs = min(candidate.epochs, order.max_epochs or candidate.epochs)
        limits = {
            "epochs": epochs,
            "frozen_epochs": candidate.frozen_epochs * epochs // candidate.epochs,
            "max_passed": min((n for n in (candidate.max_passed, order.max_passed) if n is not None), default=None),
        }
        checkpoints = context.checkpoints or str(context.workspace.checkpoints(context.name, key))
        job = _job(context, key, candidate.model_copy(update=limits), read_rows(context.paths.examples, Example))
        jobs.train(job, checkpoints, output)
    else:  # DVC wants an output from every stage
        with atomic(output) as draft:
            write_json(draft / "result.json", {"trained": False})
    remove(context.workspace.checkpoints(context.name, key))


def train_few_shot(context: Context, key: str) -> None:
    job = _job(context, key, context.params.candidates[key], read_rows(context.paths.examples, Example))
    few_shot_job.train(job, named_classes(context.dataset), context.workspace.root, context.paths.candidate(key))


def _roles(context: Context, key: str) -> dict[str, Candidate]:
    own, members = context.params.candidates[key], context.params.members(key)
    return {OWN: own} | {role: as_member(each, own, context.workspace.cache) for role, each in members.items()}


def _networks(context: Context, key: str) -> dict[str, tuple[Candidate, WeightsFile]]:
    """The candidate and its members by role, each with its starting weights."""

    def start(role: str, candidate: Candidate) -> WeightsFile:
        if role in context.weights:
            return WeightsFile.at(context.weights[role])
        return starting_weights(candidate, context.params.seed, context.workspace.root, context.workspace.cache)

    return {role: (each, start(role, each)) for role, each in _roles(context, key).items()}


def _job(context: Context, key: str, candidate: Candidate, examples: Sequence[Example]) -> Job:
    members = _networks(context, key)
    return Job(
        title=f"{context.name}-{key}",
        candidate=candidate,
        seed=context.params.seed,
        filters=context.dataset.filters,
        examples=examples,
        pictures=Pictures.at(context.paths.shards),
        start=members.pop(OWN)[1],
        members=members,
        cache=context.workspace.cache,
        cluster=context.cluster,
    )
