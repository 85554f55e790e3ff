"""Training jobs on the shared workspace's pictures."""

from vendimia.config.schema import Candidate
from vendimia.data.records import Example
from vendimia.data.shards import Pictures
from vendimia.models.classifier import Classifier
from vendimia.tables import read_rows
from vendimia.training import job as training
from vendimia.training.recipes import Job
from vendimia.training.weights import as_member, starting_weights

SCRATCH = {"architecture": "grape-cnn", "recipe": "scratch", "size": 32, "epochs": 3, "batch_size": 8}


def examples_of(workspace):
    return read_rows(workspace.dataset("leaves").examples, Example)


def make_job(workspace, folder, *, examples=None, seed=0, filters=(), members=None, **settings):
    candidate = Candidate(**settings)
    members = {
        role: as_member(Candidate(**each), candidate, folder / "cache") for role, each in (members or {}).items()
    }
    return Job(
        title="job",
        candidate=candidate,
        seed=seed,
        filters=filters,
        examples=examples or examples_of(workspace),
        pictures=Pictures.at(workspace.dataset("leaves").shards),
        start=starting_weights(candidate, seed, folder, folder / "cache"),
        cache=folder / "cache",
        members={
            role: (each, starting_weights(each, seed, folder, folder / "cache")) for role, each in members.items()
        },
    )


def train(workspace, folder, **settings):
    """Train into `folder`, and open the bundle as a user would."""
    job = make_job(workspace, folder, **settings)
    training.train(job, str(folder / "checkpoints"), folder / "out")
    return Classifier(folder / "out/bundle", folder / "cache")
