"""How every task is run."""

from collections.abc import Iterator, Mapping
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from vendimia.errors import UserError, is_disk_full
from vendimia.tasks.orchestrator import Call, Orchestrator


def _is_transient(task: Any, run: Any, state: Any) -> bool:
    error = state.result(raise_on_failure=False)
    return not isinstance(error, UserError) and not is_disk_full(error)


def step(title: str) -> Any:
    """A task that is retried unless its failure needs a person. DVC is the cache, so Prefect's is off."""
    return task(
        name=title.partition("@")[0],
        task_run_name=title,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=2,
        retry_delay_seconds=[2, 10],
        retry_condition_fn=_is_transient,
    )


def _task(title: str, function: Call) -> Any:
    return step(title)(lambda: function())  # Prefect wants a plain function, and inspects its parameters


class PrefectTasks(Orchestrator):
    def call(self, title: str, function: Call) -> Any:
        return _task(title, function)()

    def call_each(self, functions: Mapping[str, Call]) -> Iterator[Any]:
        futures = [_task(title, function).submit() for title, function in functions.items()]
        return (future.result(raise_on_failure=False) for future in futures)
