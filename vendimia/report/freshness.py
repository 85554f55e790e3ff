"""Whether a report is up to date, found without building it."""

from vendimia import __version__
from vendimia.files import digest, file_hash
from vendimia.layout import Workspace
from vendimia.workspace.registry import Registry


def stamp(workspace: Workspace, name: str) -> str:
    paths, registry = workspace.dataset(name), Registry(workspace, name)
    versions = [[each.commit for each in group] for group in (registry.versions, registry.history)]
    return digest(
        [file_hash(path) for path in (paths.metrics, paths.manifest, paths.model / "bundle.json")],
        versions,
        __version__,
    )


def is_current(workspace: Workspace, name: str) -> bool:
    report = workspace.dataset(name).report
    if not report.exists():
        return False
    with report.open("rb") as page:
        return stamp(workspace, name).encode() in page.read(1000)
