"""How each data set's last run on this machine ended, and when its schedule expects the next."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from filelock import FileLock, Timeout

from vendimia.config.params import peek
from vendimia.errors import UserError, describe
from vendimia.files import read_json, remove, write_json
from vendimia.layout import Workspace

FORMAT = 1
RUNNING, SUCCEEDED, FAILED = "running", "succeeded", "failed"
GRACE, LONGEST = 600, 86400  # seconds: how late a run may start, and after how long one counts as stuck
_UNRECORDED = "unrecorded-run."
Begin = Callable[[Iterable[str] | None], None]
_ALL = "all data sets"  # which no data set can be called


@dataclass(frozen=True)
class LastRun:
    status: str
    started: float
    ended: float | None = None
    error: str | None = None
    last_success: float | None = None  # when the last run that succeeded started


@dataclass(frozen=True)
class Schedule:
    cron: str
    timezone: str
    since: float

    def missed(self, run: LastRun | None, now: float) -> float | None:
        """The time of the first firing that no run has answered, once it is overdue."""
        from croniter import croniter

        if run and run.status == RUNNING and now - run.started < LONGEST:
            return None
        last = max(self.since, (run.ended or run.started) if run else 0)
        firings = croniter(self.cron, datetime.fromtimestamp(last, ZoneInfo(self.timezone)))
        due, following = (firings.get_next(float) for _ in range(2))
        return due if now > min(due + GRACE, following) else None


def _file(workspace: Workspace) -> Path:
    return workspace.state / "runs.json"


def _lock(workspace: Workspace, timeout: float) -> FileLock:
    """Not the workspace's own, which a look at it could take from a run that is starting."""
    return FileLock(workspace.state / "runs.lock", timeout=timeout)


def _stored(workspace: Workspace) -> dict[str, LastRun]:
    stored = read_json(file)["runs"] if (file := _file(workspace)).exists() else {}
    runs = {name: LastRun(**fields) for name, fields in stored.items()}
    for mark in workspace.state.glob(f"{_UNRECORDED}*"):
        name, when = mark.name.removeprefix(_UNRECORDED), mark.stat().st_mtime
        cause = "The disk was full, so not even its end could be recorded: free some space and run again."
        runs[name] = LastRun(FAILED, when, when, cause, runs[name].last_success if name in runs else None)
    return runs


def _save(workspace: Workspace, runs: Mapping[str, LastRun], changed: Iterable[str]) -> None:
    """A full disk still takes an empty file, which then stands for the record of each data set that `changed`."""
    with suppress(OSError):  # or this would hide the run's own error
        try:
            write_json(_file(workspace), {"format": FORMAT, "runs": {name: vars(run) for name, run in runs.items()}})
        except OSError:
            for name in changed:
                (workspace.state / f"{_UNRECORDED}{name}").touch()
        else:
            for mark in workspace.state.glob(f"{_UNRECORDED}*"):
                mark.unlink()


def last_runs(workspace: Workspace) -> dict[str, LastRun]:
    runs = _stored(workspace)
    if any(run.status == RUNNING for run in runs.values()):
        with suppress(Timeout, OSError), _lock(workspace, 0):
            cause = "It was killed, or the machine stopped. The next run resumes it."
            return {
                k: replace(r, status=FAILED, error=cause) if r.status == RUNNING else r
                for k, r in _stored(workspace).items()
            }
    return runs


def dataset_names(workspace: Workspace) -> list[str]:
    """Without validation, and from the earlier runs if params.yaml cannot be read at all."""
    try:
        return list(map(str, peek(workspace.params).get("datasets") or ()))
    except (UserError, TypeError):
        return list(_stored(workspace))


@contextmanager
def recorded(workspace: Workspace, outcomes: Mapping[str, Exception | None]) -> Iterator[Begin]:
    """Record a run, which puts the data sets that end in `outcomes`.

    It calls the yielded function with the data sets that it takes on, or with None if it turns out not to count.
    """
    started, before, names = time.time(), last_runs(workspace), set[str]()

    def save(runs: Mapping[str, LastRun]) -> None:
        if workspace.params.exists():
            _save(workspace, {**before, **runs}, runs)

    def begun(name: str) -> LastRun:
        return LastRun(RUNNING, started, last_success=before[name].last_success if name in before else None)

    def ended(name: str, error: BaseException | None) -> LastRun:
        if error is None:
            return LastRun(SUCCEEDED, started, time.time(), last_success=started)
        cause = describe(error) if isinstance(error, Exception) else "It was interrupted. The next run resumes it."
        return replace(begun(name), status=FAILED, ended=time.time(), error=cause)

    def begin(more: Iterable[str] | None) -> None:
        names.clear() if more is None else names.update(more)
        save({name: begun(name) for name in names})

    with _lock(workspace, 10):
        failure: BaseException | None = None
        try:
            yield begin
        except BaseException as error:
            failure = error
            raise
        finally:
            save({name: ended(name, outcomes.get(name, failure)) for name in names})


def _schedule_file(workspace: Workspace, name: str | None) -> Path:
    return workspace.state / "schedules" / f"{name or _ALL}.json"


def note_schedule(workspace: Workspace, name: str | None, cron: str, timezone: str) -> None:
    """It outlives its process, as a schedule that has died is what `status` must notice."""
    old = _read_schedule(file := _schedule_file(workspace, name))
    if not old or (old.cron, old.timezone) != (cron, timezone):
        write_json(file, {"format": FORMAT, **vars(Schedule(cron, timezone, time.time()))})


def clear_schedule(workspace: Workspace, name: str | None) -> None:
    if not (file := _schedule_file(workspace, name)).exists():
        raise UserError(f"No schedule is expected for {name or 'all data sets; give its --name'}.")
    remove(file)


def schedules_of(workspace: Workspace, name: str) -> list[Schedule]:
    return list(filter(None, (_read_schedule(_schedule_file(workspace, each)) for each in (name, None))))


def _read_schedule(file: Path) -> Schedule | None:
    return Schedule(**{k: v for k, v in read_json(file).items() if k != "format"}) if file.exists() else None
