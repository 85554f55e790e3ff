"""How every task is run."""

from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from vendimia.errors import UserError, is_disk_full


def _is_transient(task: Any, run: Any, state: Any) -> bool:
    error = state.data if isinstance(state.data, BaseException) else state.result(raise_on_failure=False)
    return not isinstance(error, UserError) and not is_disk_full(error)


def step(title: str) -> Any:
    """A task that is retried unless its failure needs a person. DVC is the cache, so Prefect's is off."""
    return task(
        task_run_name=title,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=2,
        retry_delay_seconds=[2, 10],
        retry_condition_fn=_is_transient,
    )
