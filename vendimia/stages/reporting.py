"""Not in dvc.yaml: the report also shows the registry's state, which is no stage's input."""

from vendimia.files import write_text
from vendimia.report.page import render
from vendimia.stages import Context


def report(context: Context) -> None:
    write_text(context.paths.report, render(context.workspace, context.params, context.name))
