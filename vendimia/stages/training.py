"""The steps that load, try and train one candidate."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from vendimia.config.schema import GROUPING, OWN, Candidate
from vendimia.data.names import named_classes
from vendimia.data.records import Example
from vendimia.data.shards import Pictures, read_fingerprints
from vendimia.errors import TransientError, UserError
from vendimia.evaluation.race import Order, sample
from vendimia.files import atomic, read_json, remove, write_json
from vendimia.models.graph_cache import WeightsFile
from vendimia.stages import Context
from vendimia.tables import read_rows
from vendimia.training import job as jobs
from vendimia.training.cost import measure
from vendimia.training.recipes import Job, Trained
from vendimia.training.weights import as_member, spec_of, starting_weights


def check(context: Context) -> None:
    """Find the mistakes in params.yaml that only timm can see."""
    for key in context.params.entrants(context.name):
        try:
            for each in (context.params.candidates[key], *context.params.members(key).values()):
                spec_of(each, cache=context.workspace.cache)
        except UserError as error:
            raise UserError(f"params.yaml: candidates.{key}: {error}") from None


def grouping_graph(context: Context) -> None:
    """Export the network whose features help to find groups. That needs no picture, so it can start early."""
    _grouping_job(context, Pictures([]))


def grouping_features(context: Context) -> tuple[str, tuple[str, ...]]:
    """Cache them for every picture. Returns the cache's file, and the suffixes of their keys."""
    job, trained = _grouping_job(context, pictures := Pictures.at(context.paths.shards))
    features = replace(job.features(trained, on_cpu=True), title="Finding groups")
    prints = read_fingerprints(pictures.shards)
    features.fill([(content, 0) for content, each in prints.items() if not each.problem])
    return str(features.cached.cache.path), features.cached.suffixes


def _grouping_job(context: Context, pictures: Pictures) -> tuple[Job, Trained]:
    candidate = GROUPING.model_copy(update={"fit": context.params.grouping_fit(context.name)})
    root, cache = context.workspace.root, context.workspace.cache
    try:
        start = starting_weights(candidate, 0, root, cache)
        job = Job(
            title=context.name,
            candidate=candidate,
            seed=0,
            filters=(),
            examples=(),
            pictures=pictures,
            start=start,
            cache=cache,
            cluster=context.cluster,
        )
        return job, job.untrained()
    except TransientError as error:
        cause = str(error).partition(": check the network")[0]
        raise TransientError(f"{cause}: check the network, or group without them by split.network=false.") from None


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
        names=named_classes(context.dataset) if context.dataset.is_few_shot else None,
        root=context.workspace.root,
        cache=context.workspace.cache,
        cluster=context.cluster,
    )
