"""Sort pictures into a folder per class."""

from prefect import flow
from prefect.artifacts import create_table_artifact

from vendimia.flows.alerts import announce_drift
from vendimia.flows.notifications import Notifier
from vendimia.flows.ui import logged
from vendimia.layout import Workspace
from vendimia.sorting.job import open_job
from vendimia.tasks import steps


@flow(persist_result=False)
def catalog(model: str, source: str, destination: str, workspace: str = ".", move: bool = False) -> dict[str, int]:
    """`model` is a data set's name, or `name@version`. The two folders may be on S3."""
    with logged():
        job = open_job(Workspace.at(workspace), model, source, destination)
        counts: dict[str, int] = steps.call("sort", job.run, move=move)  # a retry resumes from the journal
        announce_drift(Notifier(job.workspace), job.workspace, job.name)
        create_table_artifact([{"Folder": key, "Files": count} for key, count in counts.items()], key="catalog")
    return counts
