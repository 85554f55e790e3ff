"""The catalog flow's task."""

from vendimia.sorting.job import Sorting
from vendimia.tasks.policy import step


@step("sort")
def sort(job: Sorting, move: bool) -> dict[str, int]:
    """Safe to retry: it goes on from its journal."""
    return job.run(move=move)
