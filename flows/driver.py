"""What surrounds the pipeline in every run: from the command line, the Python API, a schedule or a test."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field

from vendimia.config.params import Changes
from vendimia.errors import TransientError, UserError, describe
from vendimia.flows.alerts import announce_drift
from vendimia.flows.notifications import Notifier
from vendimia.layout import Workspace
from vendimia.report.results import RunResult, result_of
from vendimia.tasks import forgotten, routine, steps
from vendimia.tasks.runner import Runner
from vendimia.watching import runs, status
from vendimia.workspace import pruning, shared_cache, state
from vendimia.workspace.guard import exclusive


@dataclass(frozen=True)
class Work:
    """The data sets of a run. A failure in one does not stop the others."""

    stale: dict[str, list[str]]  # each data set's stale stages
    due: list[str]  # the data sets with something to do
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
    outcomes: dict[str, Exception | None] = {}
    with notifier.on_failure(), exclusive(workspace), _watched(workspace, changes, outcomes, notifier) as begin:
        stale = steps.call("refresh", routine.refresh, workspace, changes, accept_shrink=accept_shrink)
        begin(stale)
        work = Work(stale, state.unfinished(workspace, stale), outcomes=outcomes)
        with notifier.on_new_champion(stale), closing(Runner(workspace)) as runner:
            (pipeline if work.due else finish)(runner, work)
        if work.due:
            pruning.prune(workspace)
            with suppress(UserError, TransientError):  # only so that the next run can tell at once that nothing changed
                state.stale_stages(workspace, list(stale))
        return {name: result_of(workspace, name, changed=name in work.due) for name in stale}


@contextmanager
def _watched(
    workspace: Workspace, changes: Changes, outcomes: Mapping[str, Exception | None], notifier: Notifier
) -> Iterator[Callable[[Iterable[str]], None]]:
    """Record how the run ends, and show that in the reports. An option that is refused fails no run."""
    try:
        with runs.recorded(workspace, outcomes) as begin:
            if changes == Changes(name=changes.name):
                begin(name for name in runs.dataset_names(workspace) if changes.name in (None, name))
            yield begin
    finally:
        for name in runs.dataset_names(workspace):
            status.show_in_report(workspace, name)
    for name in outcomes:
        announce_drift(notifier, workspace, name)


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
    if len(work.failures) > 1:
        raise UserError(" ".join(f"{name}: {describe(error)}" for name, error in work.failures.items()))
    for error in work.failures.values():
        raise error
