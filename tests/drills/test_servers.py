"""Schedules, work pools, a Spark cluster and AWS Batch, on servers on loopback."""

import contextlib
import json
import os
import shutil
import signal
import sys
import urllib.request
from pathlib import Path

import pyspark
import pytest
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.workers.process import ProcessWorker

from tests import batch, bench, servers
from tests.bench import LEARNER, ROOT, TINY, command, sets, stages_of, start, upload, vendimia, wait_for
from vendimia import storage
from vendimia.data.synthetic import draw_set
from vendimia.flows.server import connection, is_up
from vendimia.layout import Workspace
from vendimia.processes import free_port


def ended_runs(api):
    """Without the firings that were cancelled because they fell within a run."""
    with SyncPrefectClient(api) as client:
        runs = [run for run in client.read_flow_runs() if run.deployment_id and run.start_time and run.end_time]
    return sorted((run for run in runs if run.end_time > run.start_time), key=lambda run: run.start_time)


@pytest.fixture
def inbox():
    with servers.webhook() as hook:
        yield hook


def test_a_schedule_picks_up_new_pictures_from_s3_then_rests_then_reports_a_failure(
    workspace, leaves, s3, tmp_path, inbox
):
    upload(leaves, f"{s3}/pictures")
    bench.run_here(workspace, "notify=custom-webhook/alerts", source=f"{s3}/pictures", name="leaves")
    draw_set(tmp_path / "new", {"healthy": 6, "rot": 6}, first=100)
    upload(tmp_path / "new", f"{s3}/pictures")
    port = free_port()
    api = f"http://127.0.0.1:{port}/api"
    arguments = ("-C", workspace.root, "schedule", "--cron", "* * * * *", "--port", port)
    with servers.process("vendimia", *arguments, log=tmp_path / "log") as schedule:
        wait_for(lambda: is_up(api), pause=0.5)
        assert b"<title>Prefect" in urllib.request.urlopen(f"http://127.0.0.1:{port}/").read()
        with temporary_settings({PREFECT_API_URL: api}):
            CustomWebhookNotificationBlock(name="alerts", url=inbox[0], json_data={"text": "{{body}}"}).save("alerts")
        first, second = wait_for(lambda: ended_runs(api)[1:] and ended_runs(api)[:2], seconds=900, pause=3)
        assert (first.state_name, second.state_name) == ("Completed", "Completed")
        assert first.end_time <= second.start_time
        print(f"with new pictures: {first.total_run_time}; without: {second.total_run_time}")
        assert stages_of(workspace) == [("v1.0.0", None), ("v2.0.0", "prod")]
        assert len(bench.rows(vendimia(workspace, "manifest", "leaves@v2").stdout)) == 74 + 12

        for entry in list(storage.walk(f"{s3}/pictures/rot")):
            storage.delete(f"{s3}/pictures/rot/{entry.name}")
        news, failure = wait_for(lambda: inbox[1][1:] and inbox[1][:2], seconds=600, pause=1)
        assert news.startswith("leaves@v2.0.0 is the new champion")
        assert "where it had 86" in failure
        schedule.send_signal(signal.SIGINT)
        schedule.wait(120)
        assert not servers.listens(port)


def test_the_command_starts_a_server_to_tell_of_a_failure_and_ctrl_c_on_a_schedule_tells_nothing(
    workspace, tmp_path, inbox
):
    bench.run_here(workspace, "notify=custom-webhook/alerts")
    with connection(workspace) as connect:
        connect()
        CustomWebhookNotificationBlock(name="alerts", url=inbox[0], json_data={"text": "{{body}}"}).save("alerts")
    said = vendimia(workspace, "run", "--set", "sead=1", ok=False).stderr
    assert [f"Error: {message}" for message in inbox[1]] == said.splitlines()[-1:]

    workspace.params.write_text(workspace.params.read_text().replace("seed: 0", "seed: 1"))
    arguments = ("-C", workspace.root, "schedule", "--cron", "* * * * *", "--port", free_port())
    with servers.process("vendimia", *arguments, log=tmp_path / "log") as schedule:
        wait_for(lambda: "Task run 'refresh'" in (tmp_path / "log").read_text())
        os.killpg(schedule.pid, signal.SIGINT)  # as a terminal does
        schedule.wait(120)
    assert len(inbox[1]) == 1


def test_prefect_yamls_deployments_run_on_a_worker(workspace, leaves, tmp_path, prefect_api):
    env = {"PREFECT_API_URL": prefect_api, "VENDIMIA_WORKSPACE": str(workspace.root)}
    with SyncPrefectClient(prefect_api) as client:
        # `prefect work-pool create` would have the server fetch a list from the internet.
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(WorkPoolCreate(name="vendimia", type="process", base_job_template=template))
    shutil.copy(ROOT / "prefect.yaml", tmp_path)
    command("prefect", "--no-prompt", "deploy", "--all", cwd=tmp_path, **env)
    workspace.params.write_text(workspace.params.read_text().replace("seed: 0", "seed: 1"))
    with servers.process(
        "prefect",
        "worker",
        "start",
        "--pool",
        "vendimia",
        "--type",
        "process",
        log=tmp_path / "log",
        cwd=tmp_path,
        **env,
    ):
        command("prefect", "deployment", "run", "retrain/nightly", "--watch", **env)
        parameters = json.dumps({"model": "leaves", "source": str(leaves), "destination": str(tmp_path / "sorted")})
        command("prefect", "deployment", "run", "catalog/on-demand", "--params", parameters, "--watch", **env)
    assert len(stages_of(workspace)) == 2
    assert len(bench.rows((tmp_path / "sorted/decisions.csv").read_text())) == 74


@pytest.fixture
def cluster(tmp_path, s3):
    """A master and two workers. Each worker is in its own mount namespace, where the workspace is hidden."""
    spark_class, port = Path(pyspark.__file__).parent / "bin/spark-class", free_port()
    (tmp_path / "master.conf").write_text("spark.master.rest.enabled false\n")
    (hidden := tmp_path / "driver").mkdir()
    env = {
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_DAEMON_JAVA_OPTS": "-XX:TieredStopAtLevel=1",
    }
    hide = ("unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', hidden)
    with contextlib.ExitStack() as stack:

        def daemon(*words):
            options = ("--host", "127.0.0.1", "--webui-port", free_port())
            return stack.enter_context(servers.process(*words, *options, log=tmp_path / "cluster.log", **env))

        daemon(
            spark_class,
            "org.apache.spark.deploy.master.Master",
            "--port",
            port,
            "--properties-file",
            tmp_path / "master.conf",
        )
        wait_for(lambda: servers.listens(port))
        url = f"spark://127.0.0.1:{port}"
        workers = [
            daemon(
                *hide,
                spark_class,
                "org.apache.spark.deploy.worker.Worker",
                url,
                "--cores",
                1,
                "--work-dir",
                tmp_path / f"work{n}",
            )
            for n in range(2)
        ]
        wait_for(lambda: (tmp_path / "cluster.log").read_text().count("Successfully registered") == 2, pause=1)
        yield url, workers, hidden


def test_a_cluster_without_a_shared_disk_gives_the_same_manifest_though_a_worker_dies(
    cluster, trained, s3, tmp_path, prefect_api
):
    url, workers, hidden = cluster
    draw_set(tmp_path / "pictures", {"healthy": 300, "mildew": 1100, "rot": 1100})
    upload(tmp_path / "pictures", f"{s3}/pictures")
    local, remote = Workspace(hidden / "local"), Workspace(hidden / "remote")
    options = {"source": f"{s3}/pictures", "name": "leaves", "only": "tiny"}
    bench.run_here(local, *TINY, **options, until="oversample")
    settings = (
        f"compute.spark_master={url}",
        "compute.spark_conf.spark.scheduler.minRegisteredResourcesRatio=1",
        "compute.spark_conf.spark.cores.max=2",
    )
    run = start(
        remote,
        "run",
        options["source"],
        "--name",
        "leaves",
        "--only",
        "tiny",
        *sets(*TINY, *settings),
        PREFECT_API_URL=prefect_api,
    )

    def staged_shards():
        return [entry for entry in storage.walk(f"{s3}/.vendimia") if entry.name.endswith(".parquet")]

    assert len(wait_for(lambda: run.poll() is not None or staged_shards(), seconds=600)) < 10
    servers.kill(workers[0])
    said = run.communicate()[0]
    assert run.returncode == 0, said
    assert "Lost executor" in remote.log("spark").read_text()
    assert vendimia(remote, "manifest", "leaves").stdout == vendimia(local, "manifest", "leaves").stdout

    vendimia(remote, "sort", "leaves", f"{s3}/pictures/healthy", f"{s3}/sorted", PREFECT_API_URL=prefect_api)
    decisions = bench.rows(storage.read(f"{s3}/sorted/decisions.csv").decode())
    assert [row["label"] for row in decisions].count("healthy") > 290


@pytest.fixture
def on_batch(workspace, s3, moto_url, prefect_api, monkeypatch):
    stack = batch.deploy_stack(moto_url)
    values = {"queue": stack["Queue"], "job_definition": stack["JobDefinition"], "staging": f"{s3}/staging"}
    settings = f"compute.batch={json.dumps(values | {'poll': '1s'})}"
    with batch.serving(scheduler := batch.Scheduler(moto_url)) as url:
        for name, value in {
            "AWS_ENDPOINT_URL_BATCH": url,
            "AWS_ENDPOINT_URL_CLOUDWATCH_LOGS": moto_url,
            "PREFECT_API_URL": prefect_api,
        }.items():
            monkeypatch.setenv(name, value)
        yield scheduler, ("run", "--only", "tiny,learner", *sets(settings, *LEARNER, "learner.epochs=30", "seed=1"))


def test_batch_whole_with_a_restarted_flow_and_an_interrupted_job(workspace, trained, on_batch, s3, tmp_path):
    scheduler, arguments = on_batch
    run = start(workspace, *arguments)
    wait_for(lambda: len(scheduler.jobs) == 2)  # both, before either has a machine
    servers.kill(run)
    run = start(workspace, *arguments)
    reattached = (line for line in run.stdout if "reattached" in line)
    assert all([next(reattached), next(reattached)])
    scheduler.machines.set()
    wait_for(lambda: any(entry.name.endswith(".pt") for entry in storage.walk(f"{s3}/staging/jobs")))
    [learner] = [job for job in scheduler.jobs.values() if "learner" in job["jobName"]]
    servers.kill(scheduler.processes[learner["jobId"]])
    said = run.stdout.read()
    assert run.wait() == 0, said
    assert "leaves-learner | leaves-learner resumes after epoch" in said
    assert (len(scheduler.jobs), len(learner["attempts"]), len(stages_of(workspace))) == (2, 2, 2)

    here = Workspace(shutil.copytree(trained.root, tmp_path / "here"))
    bench.run_here(here, *LEARNER, "learner.epochs=30", "seed=1", only="learner")
    cards = [each.dataset("leaves").candidate("learner") / "bundle/bundle.json" for each in (workspace, here)]
    assert cards[0].read_text() == cards[1].read_text()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_cancelling_the_flow_cancels_its_jobs(workspace, on_batch, how):
    scheduler, arguments = on_batch
    run = start(workspace, *arguments)
    wait_for(lambda: len(scheduler.jobs) == 2)
    run.send_signal(how)
    assert run.wait(120) != 0
    assert [job["statusReason"] for job in scheduler.jobs.values()] == ["The Vendimia run was cancelled"] * 2
