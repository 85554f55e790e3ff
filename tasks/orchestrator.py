"""How a run's steps are called. This one calls them plainly; `policy.PrefectTasks` makes each a task."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Call = Callable[[], Any]


class Orchestrator:
    def call(self, title: str, function: Call) -> Any:
        """`title` reads `kind@subject`."""
        return function()

    def call_each(self, functions: Mapping[str, Call]) -> Iterator[Any]:
        """Each title's result, in order. A failure is returned, so that the others go on."""
        for title, function in functions.items():
            try:
                yield self.call(title, function)
            except Exception as error:
                yield error
