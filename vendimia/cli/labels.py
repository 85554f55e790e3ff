"""Commands about people's labels."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, confirm

from vendimia.data.records import MODEL, PERSON
from vendimia.errors import UserError
from vendimia.layout import Workspace

if TYPE_CHECKING:
    from vendimia.data.feedback import Change, Label

_KINDS = {PERSON: "labelled by a person", MODEL: "model-labelled, for training only", "": "withdrawn"}
_HISTORY = ("batch", "file", "before", "before_by", "after", "after_by", "undoes", "hash", "copy")


def queue(
    context: Context, name: str, count: Annotated[int, Option(min=1, max=1000, help="How many pictures.")] = 20
) -> None:
    """Print a CSV of the pictures most worth labelling next, each with the model's guess and a reason."""
    from vendimia.cli.display import showing_progress
    from vendimia.labelling.queue import table

    with showing_progress():
        sys.stdout.write(table(context.obj, name, count))


def review(
    context: Context,
    name: str,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="By default 8765, or a free one if that is taken.")
    ] = None,
) -> None:
    """Serve the page for labelling, on this machine only, until interrupted."""
    from vendimia.cli.display import until_interrupted
    from vendimia.web.review import serve

    with until_interrupted():
        serve(context.obj, name, port)


def feedback(
    context: Context,
    name: str,
    folder: Annotated[str | None, Argument(metavar="[DEST|CSV]", help="A sorted folder, or a table of labels.")] = None,
    checked: Annotated[bool, Option("--checked", help="A person has checked every guess in the CSV.")] = False,
    guesses: Annotated[bool, Option("--include-guesses", help="Also add the model's own, for training only.")] = False,
    whole: Annotated[bool, Option("--whole-folders", help="Also take a renamed class folder as a new class.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the changes and make none.")] = False,
    undo: Annotated[bool, Option("--undo", help="Cancel the last feedback, or the last from DEST.")] = False,
    history: Annotated[bool, Option("--history", help="Print a CSV of every change so far.")] = False,
) -> None:
    """Add a person's labels to the data set, for the next run: moves in a sorted folder, or the rows of a CSV."""
    from vendimia import storage
    from vendimia.cli.display import showing_progress
    from vendimia.data.label_tables import SUFFIXES
    from vendimia.sorting import corrections
    from vendimia.workspace import labels

    if (history and (folder or undo)) or ((guesses or whole) and (history or undo)):
        raise UserError("--history takes no folder and no other option, and --undo takes only --dry-run.")
    if history:
        _print_history(context.obj, name)
        return
    folder = folder and storage.absolute(folder)
    is_table = bool(
        folder and (Path(folder).is_file() or (folder.lower().endswith(SUFFIXES) and not Path(folder).is_dir()))
    )
    if (guesses or whole) if is_table else checked:
        raise UserError("--checked is for a CSV, and --include-guesses and --whole-folders are for a sorted folder.")
    with showing_progress():
        if undo:
            changes = corrections.undo(context.obj, name, folder, dry_run=dry_run)
        elif folder and is_table:
            from vendimia.labelling.answers import take

            changes = take(context.obj, name, folder, checked=checked, dry_run=dry_run)
        elif folder:
            changes = corrections.learn(
                context.obj, name, folder, guesses=guesses, whole_folders=whole, dry_run=dry_run
            )
        else:
            raise UserError("Name the sorted folder or the CSV to read, or give --undo or --history.")
    in_source = (
        labels.source_labels(context.obj, name) if changes and context.obj.dataset(name).manifest.exists() else {}
    )
    for change in sorted(changes, key=lambda change: change.picture.name):
        before, after = (_describe(label, in_source.get(change.hash)) for label in (change.before, change.after))
        print(f"{change.picture.name}: {f'stays {after}' if before == after else f'{before} -> {after}'}")
    if not changes and not undo:
        print(f"{name}: no new decisions in {storage.printable(folder or '')}.")
        return
    summary = f"{len(changes):,} changed by the undo" if undo else _summary(changes)
    print(f"{name}: {summary}. {'Nothing was saved, as this is a dry run.' if dry_run else 'The next run uses them.'}")


def _describe(label: "Label | None", in_source: str | None) -> str:
    if label is None:
        return f"{in_source} (in the source)" if in_source else "no label"
    return label.label if label.by == PERSON else f"{label.label} (model-labelled)"


def _summary(changes: Sequence["Change"]) -> str:
    counts = Counter(change.after.by if change.after else "" for change in changes)
    return ", ".join(f"{counts[key]:,} {text}" for key, text in _KINDS.items() if counts[key])


def _print_history(workspace: Workspace, name: str) -> None:
    from vendimia.data.feedback import history
    from vendimia.tables import write_csv
    from vendimia.workspace import labels, store

    def cells(label: "Label | None") -> tuple[str, str]:
        return (label.label, label.by) if label else ("", "")

    store.open_registry(workspace, name)
    rows = (
        (
            batch.name,
            each.picture.name,
            *cells(each.before),
            *cells(each.after),
            batch.undoes,
            each.hash,
            each.picture.location if Path(each.picture.location).exists() else "",
        )
        for batch, changes in history(labels.batches(workspace, name))
        for each in changes
    )
    write_csv(sys.stdout, _HISTORY, rows)


def forget(
    context: Context,
    name: str,
    pictures: Annotated[
        list[str], Argument(metavar="PICTURE...", help="Files, folders, the manifest's names or hashes.")
    ],
    yes: Annotated[bool, Option("--yes", help="Do not ask.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be erased, and stop.")] = False,
) -> None:
    """Erase pictures for good from every version, here and on the remotes, keep them out, and retrain."""
    from vendimia.cli.display import showing_progress
    from vendimia.flows import forgetting

    with showing_progress():
        plan = forgetting.plan(context.obj, name, pictures)
    print(*plan.lines(), sep="\n", flush=True)
    if dry_run:
        return
    if not yes:
        confirm("Erase them for good?", abort=True, err=True)
    with showing_progress():
        print(*forgetting.carry_out(context.obj, plan), sep="\n")
