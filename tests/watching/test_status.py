import itertools
import json
import shlex
import signal
import sqlite3
from datetime import datetime

import pytest

from tests import bench, heaps
from vendimia.errors import UserError
from vendimia.evaluation.drift import Answer
from vendimia.flows import alerts
from vendimia.labelling.sitting import Answer as Given
from vendimia.labelling.sitting import Sitting
from vendimia.sorting.job import open_job
from vendimia.watching import answers, collected, runs
from vendimia.watching.runs import RUNNING, SUCCEEDED, LastRun, Schedule
from vendimia.watching.status import status_of
from vendimia.workspace.registry import Registry


def with_report(workspace):
    (report := workspace.dataset("leaves").report).parent.mkdir(parents=True, exist_ok=True)
    report.write_text('<h1>leaves</h1><div id="alerts"></div><div>rest</div>')
    return report


def test_a_failed_run_shows_in_status_doctor_and_the_report_until_one_succeeds(workspace):
    report, settings = with_report(workspace), workspace.params.read_text()
    assert "leaves: ok" in bench.vendimia(workspace, "status").stdout
    for broken, cause in ((settings.replace("seed: 0", "seed: <b>"), "&lt;b&gt;"), ("a: [", "params.yaml, line")):
        workspace.params.write_text(broken)
        with pytest.raises(UserError):
            bench.run_here(workspace)
        assert cause in report.read_text()
        found = json.loads(bench.vendimia(workspace, "status", "--json", ok=False).stdout)["datasets"]["leaves"]
        assert (found["champion"], found["last_run"]["status"]) == ("v1.0.0", "failed")
    workspace.params.write_text(settings)
    assert "FAIL  Status of leaves: The last run" in bench.vendimia(workspace, "doctor", ok=False).stdout
    bench.run_here(workspace)
    assert status_of(workspace, "leaves").problems == []
    assert report.read_text() == '<h1>leaves</h1><div id="alerts"></div><div>rest</div>'


def test_another_data_sets_run_neither_hides_a_failure_nor_shares_it(workspace, leaves, tmp_path):
    with pytest.raises(UserError):
        bench.run_here(workspace, source=str(tmp_path / "typo"), name="other")
    with pytest.raises(UserError):
        bench.run_here(workspace, "seed=many")
    assert status_of(workspace, "leaves").problems == []
    workspace.params.write_text(workspace.params.read_text().replace("architecture: logo-cnn", "architecture: no"))
    with pytest.raises(UserError):
        bench.run_here(workspace)
    bench.run_here(workspace, *bench.TINY, until="refresh")
    bench.run_here(workspace, source=str(leaves), name="other", only="tiny")
    assert [bool(status_of(workspace, name).problems) for name in ("leaves", "other")] == [True, False]


def test_a_killed_run_counts_as_failed(workspace):
    run = bench.start(workspace, "run", "--set", "seed=5")
    bench.wait_for(lambda: status_of(workspace, "leaves").last_run["status"] == "running", pause=0.02)
    assert status_of(workspace, "leaves").problems == []
    run.send_signal(signal.SIGKILL)
    run.communicate()
    assert "killed" in status_of(workspace, "leaves").problems[0]


def at(text):
    return datetime.fromisoformat(f"2027-01-{text}+01:00").timestamp()


@pytest.mark.parametrize(
    ("run", "now", "missed"),
    [
        (None, "02T02:05", None),
        (None, "02T02:11", "02T02:00"),
        (LastRun(SUCCEEDED, at("02T02:00"), at("02T02:30")), "03T02:00", None),
        (LastRun(SUCCEEDED, at("02T02:00"), at("02T02:30")), "05T12:00", "03T02:00"),
        (LastRun(RUNNING, at("02T01:00")), "02T09:00", None),
        (LastRun(RUNNING, at("02T01:00")), "03T09:00", "02T02:00"),
    ],
)
def test_when_a_schedule_is_overdue(run, now, missed):
    assert Schedule("0 2 * * *", "Europe/Madrid", at("01T12:00")).missed(run, at(now)) == (missed and at(missed))


def test_a_stopped_schedule_is_overdue_until_it_is_cleared(workspace, monkeypatch):
    runs.note_schedule(workspace, None, "* * * * *", "UTC")
    assert status_of(workspace, "leaves").problems == []
    later = datetime.now().timestamp() + 200
    monkeypatch.setattr("time.time", lambda: later)
    runs.note_schedule(workspace, None, "* * * * *", "UTC")  # as when it is started again
    assert "has not happened" in status_of(workspace, "leaves").problems[0]
    monkeypatch.undo()
    bench.vendimia(workspace, "schedule", "--clear")
    assert status_of(workspace, "leaves").schedules == []


def test_the_systemd_unit_holds_the_whole_command_as_text(workspace):
    odd = workspace.root.rename(workspace.root.with_name('100% "$HOME"'))
    unit = bench.command(
        "vendimia", "-C", odd, "schedule", "--cron", "0 2 * * *", "--timezone", "UTC", "--systemd"
    ).stdout
    words = shlex.split(next(line for line in unit.splitlines() if line.startswith("ExecStart=")).partition("=")[2])
    assert words[4:10] == ["-C", f'{odd.parent}/100%% "$$HOME"', "schedule", "--cron", "0 2 * * *", "--timezone"]
    assert "secret" not in unit


def test_labels_wait_until_a_run_has_used_them(named):
    sitting = Sitting(named, "colours")
    sitting.save(
        [Given(hash=each.entry.hash, label=heaps.truth(each.entry.file)) for each in sitting.guesses().queue(7)]
    )
    assert status_of(named, "colours").labels_waiting == 7
    bench.run_here(named)
    assert status_of(named, "colours").labels_waiting == 0


class Mailbox(list):
    is_down = False

    def send(self, subject, body):
        self.extend([] if self.is_down else [body])
        return not self.is_down


def test_a_sort_raises_drift_in_the_report_and_it_is_notified_once(workspace, leaves, tmp_path):
    report, sent = with_report(workspace), Mailbox()
    workspace.params.write_text(workspace.params.read_text() + "notify: some/block\n")
    open_job(workspace, "leaves", str(leaves), str(tmp_path / "usual")).run()
    alerts.announce_drift(sent, workspace, "leaves")
    assert (sent, status_of(workspace, "leaves").answers) == ([], 0)  # people labelled these, so they are no answers
    open_job(workspace, "leaves", str(heaps.draw(tmp_path / "heap", 5)), str(tmp_path / "sorted")).run()
    assert "100% of the last 20 pictures are unfamiliar" in report.read_text()
    for sent.is_down in (True, False, False):
        alerts.announce_drift(sent, workspace, "leaves")
    assert len(sent) == 1
    assert sent[0].startswith("leaves@v1.0.0: 100% of the last 20")


def test_the_log_and_the_collected_pictures_are_bounded(workspace, leaves, monkeypatch):
    monkeypatch.setattr(answers, "KEPT", 50)
    monkeypatch.setitem(collected.CAPS, collected.UNSURE, 3)
    log, kept = answers.AnswerLog(workspace, "leaves"), collected.Collected(workspace, "leaves")
    log.add(Registry(workspace, "leaves").find(), [(f"{n:016x}", Answer("rot", 1, False)) for n in range(200)])
    assert sqlite3.connect(log.path).execute("SELECT count(*), min(id) FROM answers").fetchone() == (50, 151)
    for name in "abcde":
        kept.add(collected.UNSURE, name, next(leaves.glob("rot/*")).read_bytes())
    kept.sweep({"b"})
    assert [file.name for file in kept.files(collected.UNSURE)] == ["a.jpeg", "c.jpeg"]


def test_drift_is_news_again_only_after_a_long_while_without(workspace):
    log, version, hashes = (
        answers.AnswerLog(workspace, "leaves"),
        Registry(workspace, "leaves").find(),
        itertools.count(),
    )

    def answer(count):
        log.add(version, [(f"{next(hashes):016x}", Answer("rot", 1, True)) for _ in range(count)])

    answer(20)
    assert log.claim_alert(version)
    for _ in range(3):
        answer(1000)
        log.extend_alert(version)
    assert not log.claim_alert(version)
    answer(answers.QUIET + 1)
    assert log.claim_alert(version)
