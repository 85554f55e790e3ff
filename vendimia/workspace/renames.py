"""What an earlier version's classes are called today."""

from collections.abc import Callable, Collection

from vendimia.config.params import load_params
from vendimia.data.names import current_names
from vendimia.layout import Workspace
from vendimia.workspace.registry import Version


def since(workspace: Workspace, name: str, version: Version, today: Collection[str]) -> Callable[[str], str]:
    """A function from a label, as this version has it, to its name now. `today` holds the present classes."""
    dataset = load_params(workspace.params).datasets.get(name)
    return lambda label: current_names([label], today, dataset.rename if dataset else {})[0]
