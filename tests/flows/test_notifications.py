"""What the schedule's flow and the command line check and report, with a real server and a webhook on loopback."""

import asyncio
import uuid
from contextlib import nullcontext

import pytest
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.concurrency._leases import maintain_concurrency_lease
from prefect.settings import PREFECT_API_URL, temporary_settings

from tests import bench, servers
from vendimia.config.params import Changes
from vendimia.errors import UserError
from vendimia.evaluation.gate import Verdict
from vendimia.flows import launch
from vendimia.flows.retrain import retrain
from vendimia.flows.server import _drain
from vendimia.tasks import routine
from vendimia.tasks.runner import Runner
from vendimia.workspace import promotion, setup, sync
from vendimia.workspace.registry import Registry

DRIVERS = {
    "schedule": lambda workspace: retrain(str(workspace.root)),
    "command": lambda workspace: launch.run(workspace, Changes()),
}


@pytest.fixture
def inbox(workspace, prefect_api):
    """The messages that `workspace` sends."""
    setup.configure(workspace, Changes(assignments=["notify=custom-webhook/inbox"]))
    with servers.webhook() as (url, messages), temporary_settings({PREFECT_API_URL: prefect_api}):
        text = {"text": "{{subject}}: {{body}}"}
        CustomWebhookNotificationBlock(name="inbox", url=url, json_data=text).save("inbox", overwrite=True)
        yield messages
        _drain()


def raising(error):
    def fail(*args, **options):
        raise error

    return fail


def test_a_lapsed_lease_is_told_though_the_server_no_longer_gives_the_block(workspace, inbox, monkeypatch):
    def lose_lease(*args, **options):
        CustomWebhookNotificationBlock.delete("inbox")
        with maintain_concurrency_lease(uuid.uuid4(), 300, raise_on_lease_renewal_failure=True):
            bench.wait_for(lambda: False, seconds=60)

    monkeypatch.setattr("prefect.concurrency._leases._RENEWAL_MAX_ATTEMPTS", 1)
    monkeypatch.setattr(routine, "refresh", lose_lease)
    with pytest.raises(asyncio.CancelledError):
        DRIVERS["schedule"](workspace)
    [message] = inbox
    assert message.startswith("A Vendimia run was cancelled: The run was stopped from outside (CancelledError)")


@pytest.mark.parametrize("driver", DRIVERS)
def test_ctrl_c_is_not_told(workspace, inbox, monkeypatch, driver):
    monkeypatch.setattr(routine, "refresh", raising(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        DRIVERS[driver](workspace)
    assert inbox == []


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_mistake_in_the_settings_is_told_once(workspace, inbox, driver):
    workspace.params.write_text(workspace.params.read_text().replace("seed: 0", "sead: 0"))
    with pytest.raises(UserError, match="'sead' is not a setting") as raised:
        DRIVERS[driver](workspace)
    assert inbox == [f"A Vendimia run failed: {raised.value}"]


@pytest.mark.parametrize("driver", DRIVERS)
def test_an_unknown_architecture_stops_the_run_before_any_stage_and_is_told_once(workspace, inbox, driver):
    setup.configure(workspace, Changes(assignments=["seed=3", "tiny.architecture=resnet5O"]))
    lock = (workspace.root / "dvc.lock").read_text()
    with pytest.raises(UserError, match=r"^params\.yaml: candidates\.tiny: 'resnet5O' is not an") as raised:
        DRIVERS[driver](workspace)
    assert (workspace.root / "dvc.lock").read_text() == lock
    assert inbox == [f"A Vendimia run failed: {raised.value}"]


@pytest.fixture
def reports(monkeypatch):
    """The champion at each writing of the report, which is itself too slow for here."""
    written = []
    monkeypatch.setattr(
        routine, "update_report", lambda runner, name: written.append(Registry(runner.workspace, name).champion.version)
    )
    return written


def unregister(workspace):
    """Leave the selected model as a run does just before the gate."""
    bench.git(workspace, "tag", "--delete", *bench.git(workspace, "tag").split())


def test_a_failed_push_is_told_when_nothing_is_stale(workspace, inbox, reports, monkeypatch):
    monkeypatch.setattr(sync, "push", raising(UserError("No access.")))
    with pytest.raises(UserError, match="No access"):
        DRIVERS["command"](workspace)
    assert inbox == ["A Vendimia run failed: No access."]


@pytest.mark.parametrize("push", ["fails", "renumbers", "loses"])
def test_news_and_report_follow_what_the_push_left_in_the_registry(workspace, inbox, reports, monkeypatch, push):
    def lose_race(workspace):
        unregister(workspace)
        registry = Registry(workspace, "leaves")
        registry.promote(registry.register({"identity": "another clone's"}))
        bench.git(workspace, "commit", "--allow-empty", "--message", "Gate again")
        promotion.register(workspace, "leaves", Verdict(push == "renumbers", "it beats v1.0.0"))

    unregister(workspace)
    monkeypatch.setattr(Runner, "run", lambda *args: None)  # only `check` is left to run, in a slow new process
    monkeypatch.setattr(sync, "push", raising(UserError("No access.")) if push == "fails" else lose_race)
    with pytest.raises(UserError) if push == "fails" else nullcontext():
        DRIVERS["schedule"](workspace)
    news = "Vendimia has a new champion: leaves@{} is the new champion: {}."
    assert (inbox, reports[-1]) == {
        "fails": ([news.format("v1.0.0", "it is the first model"), "A Vendimia run failed: No access."], "v1.0.0"),
        "renumbers": ([news.format("v2.0.0", "it beats v1.0.0")], "v2.0.0"),
        "loses": ([], "v1.0.0"),
    }[push]


def test_sigterm_is_told_once(workspace, inbox, prefect_api):
    changes = bench.sets(*bench.LEARNER, "learner.epochs=100000")
    run = bench.start(workspace, "run", "--only", "learner", *changes, PREFECT_API_URL=prefect_api)
    try:
        bench.wait_for(lambda: any(workspace.state.glob("checkpoints/*/*/*.pt")))
        run.terminate()
        assert run.wait(60) != 0
    finally:
        servers.kill(run)
    assert [message.partition(":")[0] for message in inbox] == ["A Vendimia run was cancelled"]
