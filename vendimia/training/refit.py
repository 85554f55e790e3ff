"""Train a registered model's recipe again on today's split, for a gate that has too few pictures new to the model."""

from collections.abc import Sequence
from typing import Any

from vendimia.config.schema import Candidate, Filter
from vendimia.data.records import Example
from vendimia.data.shards import Pictures
from vendimia.evaluation.metrics import Outcome
from vendimia.files import remove
from vendimia.layout import Workspace
from vendimia.models.bundle import Bundle
from vendimia.models.graph_cache import WeightsFile
from vendimia.training.job import unsaved
from vendimia.training.recipes import Job
from vendimia.training.weights import starting_weights


def refit(
    workspace: Workspace, name: str, bundle: Bundle, examples: Sequence[Example], pictures: Pictures
) -> list[Outcome]:
    settings = dict(bundle.card.lineage["settings"])
    seed, filters = settings.pop("seed"), [Filter(**each) for each in settings.pop("filters")]

    def restored(settings: dict[str, Any]) -> tuple[Candidate, WeightsFile]:
        candidate = Candidate.model_construct(**settings)  # validation would refuse the defaults that have no effect
        return candidate, starting_weights(candidate, seed, workspace.root, workspace.cache)

    members = {role: restored(each) for role, each in settings.pop("members", {}).items()}
    candidate, start = restored(settings)
    job = Job(
        title=f"{name} champion's recipe",
        candidate=candidate,
        seed=seed,
        filters=filters,
        examples=examples,
        pictures=pictures,
        start=start,
        cache=workspace.cache,
        members=members,
    )
    outcomes = unsaved(job, scratch := workspace.checkpoints(name, "champion.refit")).outcomes
    remove(scratch)
    return outcomes
