"""Call the steps of a run: as Prefect tasks inside a flow, and as plain functions outside one.

A brief run starts no flow, and so never imports Prefect.
"""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from vendimia.errors import UserError, is_disk_full

Call = Callable[[], Any]
RETRY_DELAYS = [2, 10]  # seconds
_delays: ContextVar[Sequence[float]] = ContextVar("delays", default=())


@contextmanager
def retrying() -> Iterator[None]:
    """Retry outside a flow as Prefect does inside one."""
    token = _delays.set(RETRY_DELAYS)
    try:
        yield
    finally:
        _delays.reset(token)


def call(title: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`title` reads `kind@subject`."""
    if in_flow():
        return _task(title, lambda: function(*args, **options))()
    for delay in _delays.get():
        try:
            return function(*args, **options)
        except Exception as error:
            if not _is_transient(error):
                raise
        time.sleep(delay)
    return function(*args, **options)


def call_each(functions: Mapping[str, Call]) -> Iterator[Any]:
    """Each title's result or exception, in order. In a flow the calls are concurrent."""
    if in_flow():
        futures = [_task(title, function).submit() for title, function in functions.items()]
        yield from (future.result(raise_on_failure=False) for future in futures)
        return
    for title, function in functions.items():
        try:
            yield call(title, function)
        except Exception as error:
            yield error


def in_flow() -> bool:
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
        retry_condition_fn=lambda task, run, state: _is_transient(state.result(raise_on_failure=False)),
    )


def _is_transient(error: BaseException) -> bool:
    return not isinstance(error, UserError) and not is_disk_full(error)
