"""Train a registered model's recipe again on today's split, for a gate that has too few pictures new to the model."""

from collections.abc import Sequence

from vendimia.config.schema import Candidate, Filter
from vendimia.data.records import Example
from vendimia.data.shards import Pictures
from vendimia.evaluation.metrics import Outcome
from vendimia.files import remove
from vendimia.layout import Workspace
from vendimia.models.bundle import Bundle
from vendimia.training.job import outcomes_of
from vendimia.training.recipes import Job
from vendimia.training.weights import starting_weights


def refit(
    workspace: Workspace, name: str, bundle: Bundle, examples: Sequence[Example], pictures: Pictures
) -> list[Outcome]:
    settings = dict(bundle.card.lineage["settings"])
    seed, filters = settings.pop("seed"), [Filter(**each) for each in settings.pop("filters")]
    candidate = Candidate.model_construct(**settings)  # validation would refuse the defaults that have no effect
    job = Job(
        title=f"{name} champion's recipe",
        candidate=candidate,
        seed=seed,
        filters=filters,
        examples=examples,
        pictures=pictures,
        start=starting_weights(candidate, seed, workspace.root, workspace.cache),
        cache=workspace.cache,
    )
    outcomes = outcomes_of(job, scratch := workspace.checkpoints(name, "champion.refit"))
    remove(scratch)
    return outcomes
