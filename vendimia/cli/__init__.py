"""The command line: parse, call, print. Each command imports what it needs, so that --help is instant."""

import locale
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

import vendimia
from vendimia.cli import labels, pictures, pipeline, registry, scores, serving
from vendimia.errors import TransientError, UserError, describe, is_disk_full
from vendimia.layout import Workspace

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    *(pipeline.demo, pipeline.run, registry.manifest, registry.models, registry.promote, registry.rollback),
    *(scores.evaluate, scores.diff),
    *(pictures.predict, pictures.sort, labels.queue, labels.review, labels.feedback, registry.export, pictures.filter_),
    *(serving.serve, serving.status, labels.forget),
    *(pipeline.schedule, pipeline.doctor, pipeline.sync, pipeline.stage),
):
    app.command(command.__name__.rstrip("_"))(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"vendimia {vendimia.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    folder: Annotated[Path, typer.Option("-C", metavar="DIR", help="The workspace.")] = Path(),
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Keeps the best image classifier for a growing collection of labelled pictures."""
    context.obj = Workspace.at(folder)


def _restart_in_utf8() -> None:
    """Labels, file names and output are UTF-8 whatever the locale, here and in every child process."""
    wanted = {"PYTHONUTF8": "1", "LC_ALL": "C.UTF-8"}  # Spark's JVM goes by the locale alone
    if locale.getencoding().lower() != "utf-8" and not wanted.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | wanted)


def main() -> None:
    _restart_in_utf8()
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    # Pictures are worked on side by side. On such small ones, OpenCV's own threads double the processor time.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="vendimia")
    except Exception as error:
        if not isinstance(error, UserError | TransientError | OSError) and not is_disk_full(error):
            traceback.print_exc()
        print(f"Error: {describe(error)}", file=sys.stderr)
        sys.exit(1)
