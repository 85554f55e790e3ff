"""What surrounds the pipeline in every run: from the command line, the Python API, a schedule or a test."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field

from vendimia import progress
from vendimia.config.params import Changes
from vendimia.errors import TransientError, UserError, describe
from vendimia.flows.alerts import announce_drift
from vendimia.flows.notifications import Notifier
from vendimia.layout import Workspace
from vendimia.report.results import RunResult, result_of
from vendimia.tasks import forgotten, routine, steps
from vendimia.tasks.runner import Runner
from vendimia.watching import runs, status
from vendimia.workspace import pruning, setup, shared_cache, state
from vendimia.workspace.guard import exclusive


@dataclass
class Work:
    """The data sets of a run. A failure in one does not stop the others."""

    changes: Changes
    accept_shrink: bool = False
    has_options: bool = False  # whether the command changes settings, as against a night's run, which takes them
    stale: dict[str, list[str]] = field(default_factory=dict)  # each data set's stale stages
    due: list[str] = field(default_factory=list)  # the data sets with something to do
    failures: dict[str, Exception] = field(default_factory=dict)
    outcomes: dict[str, Exception | None] = field(default_factory=dict)  # the same, and None once one is published

    @contextmanager
    def recording_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures[name] = self.outcomes[name] = error

    def succeeded(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.failures]


def run(
    workspace: Workspace,
    changes: Changes,
    *,
    pipeline: Callable[[Runner, Work], None],
    notifier: Notifier,
    accept_shrink: bool = False,
) -> dict[str, RunResult]:
    """`pipeline` is that of pipeline.py, or a wrapper that starts Prefect first. It is skipped if nothing is due."""
    work = Work(changes, accept_shrink, setup.would_change(workspace, changes))
    with notifier.on_failure(), exclusive(workspace), _watched(workspace, work, notifier) as begin:
        steps.call("pull", routine.catch_up, workspace)
        with setup.trying_options(workspace, on_refusal=lambda: begin(None)):
            steps.call("refresh", _refresh, workspace, work)
            begin([*work.stale, *work.failures])
            with notifier.on_new_champion(work.stale), closing(Runner(workspace)) as runner:
                (pipeline if work.due else finish)(runner, work)
        if accept_shrink and not work.due:
            progress.say("--accept-shrink has no bearing on a model that is registered already: `promote` takes that.")
        if work.due:
            with suppress(UserError, TransientError):  # only so that the next run can tell at once that nothing changed
                state.stale_stages(workspace, list(work.stale))
        return {name: result_of(workspace, name, changed=name in work.due) for name in work.stale}


def _refresh(workspace: Workspace, work: Work) -> None:
    """Save the options, scan the sources, and find what each data set has to do."""
    guard = None if work.has_options else work.recording_failure  # options are saved for all data sets or for none
    work.failures.clear()  # of an earlier try
    changes = setup.with_source(workspace, work.changes)
    names = setup.configure(workspace, changes, accept_shrink=work.accept_shrink, guard=guard)
    work.stale, work.due = routine.restore(workspace, work.succeeded(names)), []
    for name, stages in work.stale.items():
        with work.recording_failure(name):
            work.due += [name] if state.is_unfinished(workspace, name, stages) else []


@contextmanager
def _watched(workspace: Workspace, work: Work, notifier: Notifier) -> Iterator[runs.Begin]:
    """Record how the run ends, and tell of what needs a person. An option that is refused fails no run."""
    try:
        with runs.recorded(workspace, work.outcomes) as begin:
            if not work.has_options:
                only = setup.with_source(workspace, work.changes).name
                begin(name for name in runs.dataset_names(workspace) if only in (None, name))
            yield begin
    except Exception:
        with suppress(Exception):  # which would hide the run's own error; the next run erases, and `status` knows
            forgotten.after_run(workspace)
        _conclude(workspace, work, notifier)
        raise
    _conclude(workspace, work, notifier)


def _conclude(workspace: Workspace, work: Work, notifier: Notifier) -> None:
    """What is still to do after any run that was not stopped from outside, a failed one too."""
    notifier.tell_problems(names := sorted({*work.stale, *work.outcomes}))
    for name in names:
        announce_drift(notifier, workspace, name)
    if work.due:
        with suppress(UserError, OSError):  # the run has failed on it too
            pruning.prune(workspace)
    for name in runs.dataset_names(workspace):
        status.show_in_report(workspace, name)


def finish(runner: Runner, work: Work) -> None:
    """Write reports and push for the data sets that succeeded, then raise the others' errors."""
    for name in (registered := work.succeeded(work.stale)):
        with work.recording_failure(name):
            steps.call(f"report@{name}", routine.conclude, runner, name)
    if registered:
        steps.call("push", routine.publish, runner, work.succeeded(registered))
        steps.call("push-features", shared_cache.push, runner.workspace, work.succeeded(registered))
        steps.call("erase", forgotten.after_run, runner.workspace)
        work.outcomes.update(dict.fromkeys(work.succeeded(registered)))
    if work.failures and len(work.outcomes) > 1:  # the error will take the place of the results
        for name in work.succeeded(registered):
            progress.say(f"{name}: {result_of(runner.workspace, name, changed=name in work.due).verdict}")
        causes = (f"{name}: {describe(error)}" for name, error in work.failures.items())
        raise UserError(" ".join(causes)) from next(iter(work.failures.values()))
    for error in work.failures.values():
        raise error
