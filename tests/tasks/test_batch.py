import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch

import boto3
import pytest

from tests import batch, bench
from vendimia import progress, storage
from vendimia.config.params import load_params
from vendimia.config.schema import Batch
from vendimia.data.synthetic import draw_leaf
from vendimia.errors import UserError
from vendimia.evaluation import race
from vendimia.files import read_json, remove
from vendimia.stage_table import TRAIN
from vendimia.tasks.batch import BatchJobs


@pytest.fixture(scope="module")
def stack(moto_url):
    return batch.deploy_stack(moto_url)


@pytest.fixture
def scheduler(moto_url, bucket, monkeypatch):
    with batch.serving(scheduler := batch.Scheduler(moto_url)) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL_BATCH", url)
        yield scheduler


@pytest.fixture
def train(workspace, stack, bucket, scheduler):
    def run(**changes):
        settings = {
            "queue": stack["Queue"],
            "job_definition": stack["JobDefinition"],
            "staging": bucket,
            "poll": "0.3s",
        }
        [weights] = workspace.cache.glob("weights/*.safetensors")
        BatchJobs(workspace, load_params(workspace.params), Batch(**settings | changes)).run(
            TRAIN, "leaves", "tiny", {"own": str(weights)}
        )

    return run


def test_the_template_makes_a_private_bucket_and_spot_machines_that_scale_to_zero(stack, moto_url):
    s3, name = boto3.client("s3", endpoint_url=moto_url), stack["Staging"].split("/")[2]
    assert s3.get_bucket_encryption(Bucket=name)["ServerSideEncryptionConfiguration"]["Rules"]
    machines = boto3.client("batch", endpoint_url=moto_url).describe_compute_environments()["computeEnvironments"][0]
    assert (machines["computeResources"]["type"], machines["computeResources"]["minvCpus"]) == ("SPOT", 0)


def test_a_job_with_only_s3_builds_the_same_model_and_is_not_submitted_twice(workspace, scheduler, train):
    output = workspace.dataset("leaves").candidate("tiny")
    local = read_json(output / "bundle/bundle.json")
    scheduler.machines.set()
    for _ in range(2):
        remove(output)
        train()
        assert read_json(output / "bundle/bundle.json") == local
    assert [job["status"] for job in scheduler.jobs.values()] == ["SUCCEEDED"]


def test_a_job_that_gets_no_machine_is_given_up_with_the_reason(scheduler, train):
    with pytest.raises(UserError, match="got no machine in 1s: CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY"):
        train(queue_timeout="1s")
    assert [job["status"] for job in scheduler.jobs.values()] == ["FAILED"]


def test_a_wrong_queue_is_the_users_mistake(train, bucket):
    with pytest.raises(UserError, match="AWS refused the Batch queue nowhere"):
        train(queue="nowhere")
    assert not any(b"test-secret-key" in storage.read(f"{bucket}/{entry.name}") for entry in storage.walk(bucket))


def test_the_wait_behind_the_runs_own_job_is_not_counted(workspace, stack, bucket, scheduler):
    settings = {"queue": stack["Queue"], "job_definition": stack["JobDefinition"], "staging": bucket}
    jobs = BatchJobs(workspace, load_params(workspace.params), Batch(**settings, poll="0.1s", queue_timeout="1s"))
    first, second = (jobs._attach(title, f"{bucket}/jobs/{title}") for title in ("first", "second"))
    scheduler.jobs[first]["status"] = "RUNNING"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(jobs._follow, second, "second")
        time.sleep(2)
        behind_ours = scheduler.jobs[second]["status"]
        scheduler.jobs[first]["status"] = "SUCCEEDED"
        assert "got no machine in 1s" in str(waiting.exception(60))
    assert behind_ours == "RUNNABLE"


def test_the_flows_policy_and_job_definition_outlive_an_update(stack, moto_url):
    batches, iam = (boto3.client(service, endpoint_url=moto_url) for service in ("batch", "iam"))
    policy = iam.get_policy_version(PolicyArn=stack["FlowPolicy"], VersionId="v1")["PolicyVersion"]["Document"]

    def allows(action, resource):
        return any(
            action in listed(rule["Action"]) and any(fnmatch(resource, each) for each in listed(rule["Resource"]))
            for rule in policy["Statement"]
        )

    [definition] = batches.describe_job_definitions(jobDefinitionName=stack["JobDefinition"])["jobDefinitions"]
    latest = definition["jobDefinitionArn"].removesuffix(":1")
    assert [allows("batch:SubmitJob", latest + end) for end in ("", ":2", "-other:1")] == [True, True, False]
    bucket = f"arn:aws:s3:::{stack['Staging'].split('/')[2]}"
    assert allows("s3:DeleteObject", f"{bucket}/heap/leaf.jpg")
    assert allows("s3:DeleteObject", f"{bucket}/dvc/files/md5/00/0")
    assert not allows("s3:DeleteObjectVersion", f"{bucket}/dvc/files/md5/00/0")


def listed(value):
    return value if isinstance(value, list) else [value]


def test_g5_is_only_asked_for_where_the_user_says_so(stack, moto_url):
    batch.deploy_stack(moto_url, InstanceTypes="g4dn.xlarge,g5.xlarge")
    found = boto3.client("batch", endpoint_url=moto_url).describe_compute_environments()["computeEnvironments"]
    types = [each["computeResources"]["instanceTypes"] for each in found]
    assert types[-2:] == [["g4dn.xlarge", "g4dn.2xlarge"], ["g4dn.xlarge", "g5.xlarge"]]


@pytest.mark.drill
def test_the_race_runs_on_batch_and_a_later_job_computes_only_new_pictures(
    workspace, leaves, stack, bucket, scheduler, moto_url, tmp_path, monkeypatch
):
    source, said = shutil.copytree(leaves, tmp_path / "source"), []
    shutil.copyfile(next(workspace.cache.glob("weights/*.safetensors")), tmp_path / "start.safetensors")
    racer = f"architecture: logo-cnn, size: 24, presets: r, weights: {tmp_path}/start.safetensors"
    settings = {"queue": stack["Queue"], "job_definition": stack["JobDefinition"], "staging": bucket, "poll": "0.3s"}
    changes = f"candidates.plain={{{racer}}}", f"candidates.finer={{{racer}, refines: plain, views: 1}}"
    monkeypatch.setattr(race, "GOOD_ENOUGH", 0)
    scheduler.machines.set()
    with progress.listening(lambda event: said.append(event.text)):
        bench.run_here(workspace, *changes, f"compute.batch={settings}", source=str(source), name="leaves", preset="r")
        assert [job["jobName"].split("-")[1] for job in scheduler.jobs.values()] == ["plain"] * 2
        draw_leaf("rot", 999).save(source / "rot/new.jpg")
        bench.run_here(workspace)
    assert len(scheduler.jobs) == 3
    assert sum(map(int, re.findall(r"plain features: (\d+)", " ".join(said)))) == 74 + 1
