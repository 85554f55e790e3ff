"""What the schedule's flow and the command line check and report, with a real server and a webhook on loopback."""

import asyncio
import re
import uuid
from contextlib import nullcontext
from urllib.parse import urlsplit

import pytest
from prefect.blocks.notifications import CustomWebhookNotificationBlock, MattermostWebhook
from prefect.concurrency._leases import maintain_concurrency_lease
from prefect.settings import PREFECT_API_URL, temporary_settings

from tests import bench, servers
from vendimia.config.params import Changes
from vendimia.errors import UserError
from vendimia.evaluation.verdict import Verdict
from vendimia.flows import launch
from vendimia.flows.notifications import Notifier
from vendimia.flows.retrain import retrain
from vendimia.flows.server import _drain
from vendimia.tasks import routine
from vendimia.tasks.runner import Runner
from vendimia.watching.outbox import Message, Outbox
from vendimia.watching.status import status_of
from vendimia.workspace import promotion, setup, sync
from vendimia.workspace.registry import Registry

DRIVERS = {
    "schedule": lambda workspace: retrain(str(workspace.root)),
    "command": lambda workspace: launch.run(workspace, Changes()),
}


@pytest.fixture
def refusals():
    """The statuses with which the webhook answers its next messages."""
    return []


@pytest.fixture
def inbox(workspace, prefect_api, refusals):
    """The messages that `workspace` sends."""
    setup.configure(workspace, Changes(assignments=["notify=custom-webhook/inbox"]))
    with servers.webhook(refusals) as (url, messages), temporary_settings({PREFECT_API_URL: prefect_api}):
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
    monkeypatch.setattr(routine, "catch_up", lose_lease)
    with pytest.raises(asyncio.CancelledError):
        DRIVERS["schedule"](workspace)
    [message] = inbox
    assert message.startswith("A Vendimia run was cancelled: The run was stopped from outside (CancelledError)")


@pytest.mark.parametrize("driver", DRIVERS)
def test_ctrl_c_is_not_told(workspace, inbox, monkeypatch, driver):
    monkeypatch.setattr(routine, "catch_up", raising(KeyboardInterrupt))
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


@pytest.mark.parametrize("kind", [MattermostWebhook, CustomWebhookNotificationBlock])
def test_a_message_that_a_webhook_refuses_fails_status_and_is_sent_by_the_next_run(workspace, inbox, refusals, kind):
    url = CustomWebhookNotificationBlock.load("inbox").url
    if kind is MattermostWebhook:  # as Slack and Teams, it goes through Apprise, which only logs a refusal
        MattermostWebhook(hostname="127.0.0.1", port=urlsplit(url).port, token="t").save("inbox", overwrite=True)
        setup.configure(workspace, Changes(assignments=["notify=mattermost-webhook/inbox"]))
    refusals.append(503)
    Notifier(workspace).post(Message("News", "once"))
    assert (inbox, "have not been delivered (1, from 'News' on)" in status_of(workspace, "leaves").problems[0]) == (
        [],
        True,
    )
    for _ in range(2):
        Notifier(workspace).tell_problems(["leaves"])
    assert (["once" in message for message in inbox], status_of(workspace, "leaves").problems) == ([True], [])


def test_a_model_that_is_held_back_is_told_once_with_the_gates_table(workspace, inbox):
    bench.run_here(workspace, *bench.HOPELESS, only="hopeless", until="register")
    for _ in range(2):
        Notifier(workspace).tell_problems(["leaves"])
    [message] = inbox
    assert message.startswith("Vendimia needs a person: leaves: v2.0.0 (hopeless) was held back, as it is worse")
    assert re.search(r"\n- Right answers: [\d.]+%, limit at least [\d.]+%: failed\n", message)


def test_a_model_that_is_held_back_is_told_though_the_push_fails(workspace, inbox, monkeypatch):
    unregister(workspace)
    monkeypatch.setattr(Runner, "run", lambda *args: None)
    monkeypatch.setattr(promotion, "gate", lambda *args, **options: Verdict(False, "it is odd", needs_person=True))
    monkeypatch.setattr(routine, "update_report", lambda *args: None)
    monkeypatch.setattr(sync, "push", raising(UserError("No access.")))
    with pytest.raises(UserError, match="No access"):
        DRIVERS["command"](workspace)
    assert [message.partition(":")[0] for message in inbox] == ["Vendimia needs a person", "A Vendimia run failed"]


def test_waiting_messages_outlast_unreadable_settings_and_one_that_is_refused(workspace, inbox, refusals):
    settings = workspace.params.read_text()
    for subject in ("First", "Second"):
        Outbox(workspace).add(Message(subject, "news", key=subject))
    workspace.params.write_text("a: [")
    Notifier(workspace).post()
    workspace.params.write_text(settings)
    refusals.append(400)
    Notifier(workspace).post()
    assert (len(inbox), len(Outbox(workspace).waiting())) == (1, 1)
