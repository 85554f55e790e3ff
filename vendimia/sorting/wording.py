"""What the names in a sorted folder stand for today, as classes may have been renamed since it was sorted."""

from collections.abc import Callable

from vendimia.layout import Workspace
from vendimia.sorting.journal import Decision, Journal
from vendimia.workspace import renames
from vendimia.workspace.registry import Registry


class Wording:
    def __init__(self, workspace: Workspace, name: str, journal: Journal) -> None:
        self._workspace, self._name, self._journal = workspace, name, journal
        self.naming = renames.naming_now(workspace, name)
        self._by_sort: dict[tuple[int, str], Callable[[str], str]] = {}

    def today(self, label: str, decision: Decision) -> str:
        """Today's name for a label that is in the names of the sort which made this decision."""
        if (sort := (decision.round, decision.model)) not in self._by_sort:
            then = self._journal.renames.get(decision.round)
            if then is None:  # an earlier release, which filed under the model's own names
                versions = Registry(self._workspace, self._name).versions
                version = next((v for v in versions if decision.model == f"{self._name}@{v.version}"), None)
                then = renames.naming_at(self._workspace, self._name, version).renames if version else ()
            self._by_sort[sort] = self.naming.since(then)
        return self._by_sort[sort](label)
