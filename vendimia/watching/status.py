"""`vendimia status`: whether each data set's loop is turning. It reads only this machine's files."""

import html
import re
import shutil
import sqlite3
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from vendimia.data import feedback
from vendimia.data.records import PERSON
from vendimia.errors import UserError
from vendimia.evaluation import drift
from vendimia.files import write_text
from vendimia.layout import Workspace
from vendimia.watching import runs, servers
from vendimia.watching.answers import AnswerLog, usual_for
from vendimia.watching.collected import CAPS, Collected
from vendimia.watching.outbox import Outbox
from vendimia.watching.runs import FAILED, RUNNING, LastRun
from vendimia.workspace import erasing, promotion
from vendimia.workspace.git import GitError
from vendimia.workspace.registry import Registry, newest_registry
from vendimia.workspace.standing import held_back

MIN_FREE_BYTES = 2**20
_ALERTS = re.compile(r'(?<=<div id="alerts">).*?(?=</div>)', re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Status:
    problems: list[str]  # none if all is well
    champion: str | None
    age_days: float | None  # since it was trained
    held_back: str | None  # the verdict on a newer model that did not become the champion
    last_run: dict[str, Any] | None
    schedules: list[str]
    overdue_since: str | None
    answers: int  # the champion's recent ones
    unfamiliar: float | None  # their share
    drift: list[str]
    labels_waiting: int  # for a run
    pictures_waiting: int  # collected, for a label
    servers: list[servers.Server]

    def lines(self) -> list[str]:
        run = self.last_run
        when = "started" if run and run["status"] == RUNNING else "ended"
        age = _span(self.age_days or 0)
        facts = {
            "Champion": f"{self.champion}, trained {age} ago" if self.champion else "none",
            **({"Held back": self.held_back} if self.held_back and self.held_back not in self.problems else {}),
            "Last run": f"{run['status']} ({run[when] or run['started']})" if run else "none on this machine",
            "Schedule": ", ".join(self.schedules) + ", overdue" * bool(self.overdue_since) or "none",
            "Drift": f"{'yes' if self.drift else 'none'}; recent answers: {self.answers:,}"
            + (f", of which {self.unfamiliar:.0%} unfamiliar" if self.answers else ""),
            "Waiting": f"{self.labels_waiting:,} labels for a run, "
            f"{self.pictures_waiting:,} collected pictures for a label",
            **{f"Server {each.address}": each.version for each in self.servers},
        }
        return [f"  {key}: {value}" for key, value in facts.items()] + [f"  PROBLEM: {each}" for each in self.problems]


def _span(days: float) -> str:
    if days >= 2:
        return f"{days:.0f} days"
    return f"{24 * days:.0f} hours" if days >= 2 / 24 else f"{24 * 60 * days:.0f} min"


def _moment(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else None


def status_of(workspace: Workspace, name: str) -> Status:
    now, registry, run = time.time(), newest_registry(workspace, name), runs.last_runs(workspace).get(name)
    champion, schedules = registry.champion, runs.schedules_of(workspace, name)
    recent = AnswerLog(workspace, name).recent(champion) if champion else []
    evidence = drift.evidence(recent, usual_for(champion)) if champion else []
    overdue = _moment(min(filter(None, (each.missed(run, now) for each in schedules)), default=None))
    running = servers.running(workspace, name)
    problems = [f"The last run, of {_moment(run.started)}, failed. {run.error}"] if run and run.status == FAILED else []
    if (held := held_back(registry, promotion.selected(workspace, name))) and held.needs_person:
        problems.append(held.text)
    if shutil.disk_usage(workspace.root).free < MIN_FREE_BYTES:
        problems.append("The disk is full, so the next run will fail: free some space.")
    if undelivered := Outbox(workspace).waiting():
        problems.append(
            f"Notifications have not been delivered ({len(undelivered):,}, from '{undelivered[0].subject}' on): "
            "check 'notify' in params.yaml. Every run tries again."
        )
    if overdue:
        problems.append(f"The run due at {overdue} has not happened: start `vendimia schedule` again, or `--clear` it.")
    if evidence:
        problems.append(f"Recent pictures have drifted. {' '.join(evidence)} Label some with `vendimia review {name}`.")
    problems += [
        f"The server at {each.address} is on {each.version}. {each.problem}" for each in running if each.problem
    ]
    problems += erasing.problems(workspace)
    waiting, labelled = _labels(workspace, name, registry, run)
    collected = Collected(workspace, name)
    return Status(
        problems=problems,
        champion=champion.version if champion else None,
        age_days=round(max(0, now - champion.time) / 86400, 3) if champion else None,
        held_back=held.text if held else None,
        last_run={
            "status": run.status,
            "started": _moment(run.started),
            "ended": _moment(run.ended),
            "error": run.error,
        }
        if run
        else None,
        schedules=[f"{each.cron} ({each.timezone})" for each in schedules],
        overdue_since=overdue,
        answers=len(recent),
        unfamiliar=drift.Profile.of(recent).unfamiliar if recent else None,
        drift=evidence,
        labels_waiting=waiting,
        pictures_waiting=sum(file.stem not in labelled for kind in CAPS for file in collected.files(kind)),
        servers=running,
    )


def _labels(workspace: Workspace, name: str, registry: Registry, run: LastRun | None) -> tuple[int, set[str]]:
    """How many of people's labels have changed since the last run that succeeded, and which pictures have one."""
    since = run.last_success if run and run.last_success else max((each.time for each in registry.versions), default=0)
    try:
        batches = feedback.read_batches(workspace.dataset(name).feedback, inbox=True)
    except (UserError, FileNotFoundError):  # a fresh clone lacks them, and a run may just be sealing the inbox
        return 0, set()
    now, then = (
        {key: each.label for key, each in feedback.latest(some).items() if each.by == PERSON and each.label}
        for some in (batches, [batch for batch in batches if batch.time.timestamp() <= since])
    )
    return sum(now.get(key) != then.get(key) for key in now | then), set(now)


def show_in_report(workspace: Workspace, name: str) -> None:
    """Put today's problems at the top of the report, without building it again."""
    with suppress(OSError, UserError, GitError, sqlite3.Error):  # or this would hide a run's own error
        page = (report := workspace.dataset(name).report).read_text(encoding="utf-8")
        texts = (
            re.sub("`(.*?)`", r"<code>\1</code>", html.escape(each)) for each in status_of(workspace, name).problems
        )
        alerts = "".join(f'<p class="verdict warning">{text}</p>' for text in texts)
        write_text(report, _ALERTS.sub(lambda match: alerts, page, count=1))
