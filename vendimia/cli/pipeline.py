"""Commands that run the pipeline."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from vendimia import processes
from vendimia.cli.display import print_json, print_table, showing_progress
from vendimia.data.records import DRAWN
from vendimia.errors import UserError
from vendimia.layout import Workspace

if TYPE_CHECKING:
    from vendimia.config.params import Changes

_SMALL = "recipe: scratch, size: 48, batch_size: 16, learning_rate: 0.002, presets: [demo]"
DEMO_CANDIDATES = (
    f"candidates.small-cnn={{architecture: grape-cnn, epochs: 5, {_SMALL}}}",
    f"candidates.dense-cnn={{architecture: logo-cnn, head: hidden, epochs: 5, {_SMALL}}}",
    f"candidates.resnet10={{architecture: resnet10t, epochs: 3, {_SMALL}}}",
)
ON_SPARK = "compute.spark_master=local[2]"  # which so few pictures would not need


def demo(context: Context, folder: Annotated[Path | None, Argument(metavar="[DIR]")] = None) -> None:
    """Run the whole pipeline on a small synthetic data set, in DIR (default: ./demo). Needs no download."""
    from vendimia.config.params import Changes
    from vendimia.data.synthetic import DEMO, draw_set

    workspace = Workspace.at(folder or ("demo" if context.obj.root == Path.cwd().resolve() else context.obj.root))
    pictures = workspace.root / ".pictures"
    if workspace.root.exists() and not pictures.exists() and any(workspace.root.iterdir()):
        raise UserError(f"{workspace.root} is not empty: name a new folder for the demo.")
    draw_set(pictures)
    counts = ", ".join(f"{count} {label}" for label, count in DEMO.items())
    print(f"The demo's pictures are synthetic, so its scores say nothing about real leaves: {counts}.", flush=True)
    _run(workspace, Changes(name="demo", source=str(pictures), preset="demo", assignments=(*DEMO_CANDIDATES, ON_SPARK)))
    print(f"Try: vendimia -C {shlex.quote(str(workspace.root))} predict demo {shlex.quote(str(pictures / 'healthy'))}")


def run(
    context: Context,
    source: Annotated[str | None, Argument(help="A folder, archive, table, s3://prefix or kaggle:owner/name.")] = None,
    name: Annotated[str | None, Option(help="The data set; by default all, or named after SOURCE.")] = None,
    classes: Annotated[
        str | None, Option(metavar="NAME[: DESCRIPTION],…", help="Start from these names, with few labels or none.")
    ] = None,
    preset: Annotated[str | None, Option(help="quick, default, best, grape-study or logo-study.")] = None,
    only: Annotated[str | None, Option(metavar="CANDIDATE,…", help="Train these, in place of the preset's.")] = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting.")] = None,
    budget: Annotated[str | None, Option(help="Plan for about this long, such as 5m; or none.")] = None,
    update_presets: Annotated[bool, Option("--update-presets", help="Take this release's presets.")] = False,
    accept_shrink: Annotated[bool, Option("--accept-shrink", help="Go on although the source shrank.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Say how the source is read, and write nothing.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print each data set's result as JSON.")] = False,
) -> None:
    """Bring the workspace up to date. SOURCE first adds a data set. Options are saved to params.yaml."""
    from vendimia.config.params import Changes

    changes = Changes(
        name=name,
        source=source,
        classes=classes,
        preset=preset,
        only=only,
        budget=budget,
        update_presets=update_presets,
        assignments=assignments or (),
    )
    if dry_run:
        _dry_run(context.obj, changes, as_json=as_json)
    else:
        _run(context.obj, changes, accept_shrink=accept_shrink, as_json=as_json)


def _dry_run(workspace: Workspace, changes: "Changes", *, as_json: bool) -> None:
    from vendimia.workspace import setup

    with showing_progress():
        overviews = setup.dry_run(workspace, changes)
    if as_json:
        print_json(overviews)
    else:
        print(*(line for name, overview in overviews.items() for line in overview.lines(name)), sep="\n")


def _run(workspace: Workspace, changes: "Changes", *, accept_shrink: bool = False, as_json: bool = False) -> None:
    processes.collect_seldom()
    from vendimia.evaluation.verdict import table
    from vendimia.files import read_json
    from vendimia.flows import launch
    from vendimia.report.leaderboard import leaderboard

    with showing_progress():
        results = launch.run(workspace, changes, accept_shrink=accept_shrink)
    if as_json:
        print_json(results)
        return
    for name, result in results.items():
        if result.changed:
            if DRAWN not in (metrics := read_json(workspace.dataset(name).metrics)):  # a few-shot model has no rivals
                rows = leaderboard(metrics)
                print_table(rows, "* on a sample" if any("*" in row["Val macro-F1"] for row in rows) else None)
            print(*result.headline, sep="\n")
            if result.checks:
                print_table(table(result.checks))
        print(f"{name}: {'' if result.changed else 'nothing changed. '}{result.verdict}")
        print(f"Report: {result.report}")
        if result.changed and DRAWN in metrics:
            print(f"To label the pictures that help most: vendimia -C {shlex.quote(str(workspace.root))} review {name}")


def schedule(
    context: Context,
    cron: Annotated[str | None, Option(help="Five cron fields, such as '0 2 * * *'.")] = None,
    timezone: Annotated[str | None, Option(help="Such as Europe/Madrid; by default this machine's.")] = None,
    name: Annotated[str | None, Option(help="Retrain only this data set.")] = None,
    port: Annotated[int, Option(min=1, help="For Prefect's server and UI, unless PREFECT_API_URL is set.")] = 4200,
    systemd: Annotated[bool, Option("--systemd", help="Print a systemd unit for it, and start nothing.")] = False,
    clear: Annotated[bool, Option("--clear", help="Tell `status` to expect a stopped schedule no more.")] = False,
) -> None:
    """Retrain on a schedule, until interrupted."""
    if clear == bool(cron):
        raise UserError("Give either --cron, such as '0 2 * * *', or --clear.")
    if not cron:
        from vendimia.watching.runs import clear_schedule

        clear_schedule(context.obj, name)
        return
    os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "INFO"  # here, Prefect's log is the only progress
    from vendimia.flows import schedule as scheduling

    if systemd:
        print(scheduling.systemd_unit(context.obj, cron, timezone, port, name), end="")
        return
    with showing_progress():
        scheduling.serve(context.obj, cron, timezone, port, name)


def doctor(context: Context) -> None:
    """Check Java, GPU, disk, remotes and credentials, and say how to fix each."""
    from vendimia.cli.checks import examine

    findings = list(examine(context.obj))
    for finding in findings:
        print(f"{'ok  ' if finding.ok else 'FAIL'}  {finding.subject}: {finding.text}")
    raise Exit(0 if all(finding.ok for finding in findings) else 1)


def sync(context: Context) -> None:
    """Rewrite dvc.yaml and inputs.json from params.yaml and the sources, before a plain `dvc repro`."""
    from vendimia.config.params import Changes
    from vendimia.workspace import labels
    from vendimia.workspace.guard import exclusive
    from vendimia.workspace.setup import configure

    with exclusive(context.obj):
        labels.seal(context.obj)
        configure(context.obj, Changes())


def stage(context: Context, kind: str, name: str, candidate: Annotated[str | None, Argument()] = None) -> None:
    """Run one stage, as dvc.yaml does."""
    from vendimia.data import spark
    from vendimia.stages import run_stage

    context.call_on_close(spark.stop)
    with showing_progress():
        run_stage(context.obj, kind, name, *([candidate] if candidate else []))
