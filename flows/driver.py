"""The one way to bring a workspace up to date: for the command line, the Python API, a schedule and the tests."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

from vendimia.config.params import Changes
from vendimia.errors import UserError, describe
from vendimia.flows.notifications import Notifier
from vendimia.layout import Workspace
from vendimia.report.results import RunResult, result_of
from vendimia.tasks import routine
from vendimia.tasks.orchestrator import Orchestrator
from vendimia.tasks.runner import Runner
from vendimia.workspace import pruning, state
from vendimia.workspace.guard import exclusive


@dataclass(frozen=True)
class Work:
    """One run's data sets. One's failure does not stop the others."""

    stale: dict[str, list[str]]  # each data set's stale stages
    due: list[str]  # the data sets with something to do
    failures: dict[str, Exception] = field(default_factory=dict)

    @contextmanager
    def on(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures[name] = error

    def going(self, names: Iterable[str]) -> list[str]:
        """Those that have not failed."""
        return [name for name in names if name not in self.failures]


def run(
    workspace: Workspace,
    changes: Changes,
    *,
    pipeline: Callable[[Runner, Work], None],
    notifier: Notifier,
    tasks: Orchestrator,
    accept_shrink: bool = False,
) -> dict[str, RunResult]:
    """`pipeline` is `retrain.pipeline`, inside whatever it needs started. It is not called if nothing is due."""
    with notifier.on_failure(), exclusive(workspace):
        stale = tasks.call("refresh", partial(routine.refresh, workspace, changes, accept_shrink=accept_shrink))
        work = Work(stale, state.unfinished(workspace, stale))
        with notifier.on_new_champion(stale), closing(Runner(workspace, tasks)) as runner:
            (pipeline if work.due else finish)(runner, work)
        if work.due:
            pruning.prune(workspace)
        return {name: result_of(workspace, name, changed=name in work.due) for name in stale}


def finish(runner: Runner, work: Work) -> None:
    """Report on and push what succeeded, and then fail for what did not."""
    for name in (registered := work.going(work.stale)):
        with work.on(name):
            runner.tasks.call(f"report@{name}", partial(routine.conclude, runner, name))
    if registered:
        runner.tasks.call("push", partial(routine.publish, runner, work.going(registered)))
    if len(work.failures) > 1:
        raise UserError(" ".join(f"{name}: {describe(error)}" for name, error in work.failures.items()))
    for error in work.failures.values():
        raise error
