"""`vendimia doctor`: what a run needs, and how to fix what is missing."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from vendimia import machine, storage
from vendimia.config.params import load_params
from vendimia.config.schema import Batch, Params
from vendimia.data import spark
from vendimia.data.scan import scan
from vendimia.data.sources import KAGGLE
from vendimia.errors import UserError, describe
from vendimia.layout import Workspace
from vendimia.watching.status import status_of
from vendimia.workspace import dvc, shared_cache
from vendimia.workspace.git import Git

MIN_FREE_GIB = 2


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    text: str


def examine(workspace: Workspace) -> Iterator[Finding]:
    yield _try("Java", _java)
    yield _try("Git", lambda: Git(workspace.root.parent).run("--version"))
    yield _try("GPU", _gpu)
    yield _try("Disk", partial(_disk, workspace))
    yield _try("Prefect", _prefect)
    if not workspace.params.exists():
        yield Finding("Workspace", True, f"{workspace.root} is none yet; `vendimia -C DIR run SOURCE` makes one")
        return
    yield (settings := _try("Settings", lambda: f"{len(load_params(workspace.params).datasets)} data sets"))
    yield _try("DVC remote", partial(_dvc_remote, workspace))
    yield _try("Git remote", partial(_git_remote, workspace))
    if settings.ok:
        params = load_params(workspace.params)
        for name in params.datasets:
            yield _try(f"Source of {name}", partial(_source, workspace, params, name))
            yield from (Finding(f"Status of {name}", False, each) for each in status_of(workspace, name).problems)
        if shared_cache.location(workspace):
            yield _try("Feature cache", partial(_feature_cache, workspace))
        if params.compute.batch:
            yield _try("AWS Batch", partial(_batch, params.compute.batch))


def _try(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, check())
    except Exception as error:
        advice = " Check AWS_ENDPOINT_URL and the AWS credentials (`aws configure`)." if "s3://" in str(error) else ""
        return Finding(subject, False, describe(error) + advice)


def _java() -> str:
    spark.check_java()
    return f"version {spark.java_version()}"


def _gpu() -> str:
    if not machine.gpus():
        return "none, so training uses the CPU"
    import torch

    for index in range(max(1, torch.cuda.device_count())):
        if problem := machine.gpu_problem(index):
            raise UserError(problem)
    return ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))


def _disk(workspace: Workspace) -> str:
    free = shutil.disk_usage(next(p for p in (workspace.root, *workspace.root.parents) if p.exists())).free / 2**30
    if free < MIN_FREE_GIB:
        raise UserError(f"only {free:.1f} GiB are free: delete .vendimia/cache, or run `dvc gc --all-tags`.")
    return f"{free:.0f} GiB free"


def _prefect() -> str:
    from prefect.client.orchestration import get_client
    from prefect.settings import PREFECT_API_URL

    if not PREFECT_API_URL.value():
        return "no server is set, so runs start their own"
    with get_client(sync_client=True) as client:
        if client.api_healthcheck():
            raise UserError("the server at PREFECT_API_URL does not answer: start it, or unset the variable.")
    return "the server at PREFECT_API_URL answers"


def _dvc_remote(workspace: Workspace) -> str:
    if not dvc.remote(workspace):
        return "none, so data and models are only on this disk; `dvc remote add -d store s3://…` sets one"
    if dvc.config_has_secret(workspace):
        raise UserError(".dvc/config holds a credential: move it with `dvc remote modify --local`.")
    dvc.check_remote(workspace)
    return "answers"


def _feature_cache(workspace: Workspace) -> str:
    url = str(shared_cache.location(workspace))
    try:
        shared_cache.at(workspace, url).check()
    except Exception as error:
        raise UserError(f"{url} takes no files ({describe(error)}): check compute.feature_cache.") from None
    return f"{url} takes files"


def _git_remote(workspace: Workspace) -> str:
    git = Git(workspace.root)
    remotes = (git.ask("remote") or "").split()
    if not remotes or not dvc.remote(workspace):
        return "not used; runs are shared only when both a Git remote and a DVC remote are set"
    if git.ask("ls-remote", "--heads", remotes[0]) is None:
        raise UserError(f"'{remotes[0]}' does not answer: check its address and your access with `git fetch`.")
    return f"'{remotes[0]}' answers"


def _source(workspace: Workspace, params: Params, name: str) -> str:
    if params.datasets[name].source.startswith(KAGGLE):
        return "on Kaggle, which only a run contacts"
    return f"{scan(workspace, name, params.datasets[name]).summary['pictures']:,} pictures"


def _batch(settings: Batch) -> str:
    with storage.aws_errors("AWS Batch"):
        client = storage.aws_client("batch")
        queues = client.describe_job_queues(jobQueues=[settings.queue])["jobQueues"]
    if not queues or (queues[0]["state"], queues[0]["status"]) != ("ENABLED", "VALID"):
        raise UserError(f"the queue '{settings.queue}' is missing, disabled or invalid: see docs/aws.md.")
    storage.listing(storage.join(settings.staging, "doctor"))
    return f"the queue '{settings.queue}' is ready"
