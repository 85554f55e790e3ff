"""Call the steps of a run: as Prefect tasks inside a flow, and as plain functions outside one.

A run with nothing stale starts no flow, and so never imports Prefect.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vendimia.errors import UserError, is_disk_full

Call = Callable[[], Any]
RETRY_DELAYS = [2, 10]  # seconds


def call(title: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`title` reads `kind@subject`."""
    if _in_flow():
        return _task(title, lambda: function(*args, **options))()
    return function(*args, **options)


def call_each(functions: Mapping[str, Call]) -> Iterator[Any]:
    """Each title's result or exception, in order. In a flow the calls are concurrent."""
    if _in_flow():
        futures = [_task(title, function).submit() for title, function in functions.items()]
        yield from (future.result(raise_on_failure=False) for future in futures)
        return
    for title, function in functions.items():
        try:
            yield call(title, function)
        except Exception as error:
            yield error


def _in_flow() -> bool:
    context = sys.modules.get("prefect.context")
    return bool(context and context.FlowRunContext.get())


def _task(title: str, function: Call) -> Any:
    """A task that is retried unless only the user can fix its failure. DVC is the cache, so Prefect's is off."""
    from prefect import task
    from prefect.cache_policies import NO_CACHE

    return task(
        lambda: function(),  # Prefect wants a plain function, and inspects its parameters
        name=title.partition("@")[0],
        task_run_name=title,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS),
        retry_delay_seconds=RETRY_DELAYS,
        retry_condition_fn=_is_transient,
    )


def _is_transient(task: Any, run: Any, state: Any) -> bool:
    error = state.result(raise_on_failure=False)
    return not isinstance(error, UserError) and not is_disk_full(error)
