"""The files that deploy the flows. No Docker engine is at hand, so its files are only read."""

import asyncio
import re
import shutil
from datetime import UTC, datetime

import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.server.schemas.schedules import CronSchedule
from prefect.workers.process import ProcessWorker
from ruamel.yaml import YAML

from tests.bench import ROOT, command


@pytest.mark.parametrize(("zone", "utc_hour"), [("Europe/Madrid", 1), (None, 2)])
def test_the_nightly_schedule_is_in_the_given_time_zone_or_in_utc(prefect_api, tmp_path, zone, utc_hour):
    env = {"PREFECT_API_URL": prefect_api, "VENDIMIA_WORKSPACE": str(tmp_path)}
    shutil.copy(ROOT / "prefect.yaml", tmp_path)
    with SyncPrefectClient(prefect_api) as client:
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(WorkPoolCreate(name="vendimia", type="process", base_job_template=template), True)
        env |= {"VENDIMIA_TIMEZONE": zone} if zone else {}
        command("prefect", "--no-prompt", "deploy", "--name", "nightly", cwd=tmp_path, **env)
        deployment = client.read_deployment_by_name("retrain/nightly")
        client.delete_deployment(deployment.id)
    [nightly] = [CronSchedule(**each.schedule.model_dump()) for each in deployment.schedules]
    dates = asyncio.run(nightly.get_dates(n=1, start=datetime(2030, 1, 1, tzinfo=UTC)))
    assert dates == [datetime(2030, 1, 1, utc_hour, tzinfo=UTC)]


def test_the_image_is_for_the_stacks_processors_and_has_what_triton_compiles_with():
    text = (ROOT / "infra/Dockerfile").read_text()
    assert re.findall(r"^FROM (\S+)", text, re.M) == ["--platform=linux/amd64"]
    assert {"gcc", "g++", "libc6-dev"} <= set(re.search(r"apt-get install (.*)", text)[1].split())


def test_compose_builds_the_image_once_and_never_pulls_it():
    services = YAML(typ="safe").load(ROOT / "infra/compose.yaml")["services"]
    ours = {name: service for name, service in services.items() if service["image"] == "vendimia"}
    assert [name for name, service in ours.items() if "build" in service] == ["prefect"]
    assert ours["worker"]["pull_policy"] == "never"
    assert {service["platform"] for service in ours.values()} == {"linux/amd64"}
