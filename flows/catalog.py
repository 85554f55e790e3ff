"""Sort pictures into a folder per class."""

from prefect import flow
from prefect.artifacts import create_table_artifact

from vendimia.flows.alerts import sort_and_alert
from vendimia.flows.ui import logged
from vendimia.layout import Workspace
from vendimia.sorting.job import open_job


@flow(persist_result=False)
def catalog(
    model: str, source: str, destination: str, workspace: str = ".", move: bool = False, gpu: bool = False
) -> dict[str, int]:
    """`model` is a data set's name, or `name@version`. The two folders may be on S3."""
    with logged():
        counts = sort_and_alert(open_job(Workspace.at(workspace), model, source, destination, gpu=gpu), move=move)
        create_table_artifact([{"Folder": key, "Files": count} for key, count in counts.items()], key="catalog")
    return counts
