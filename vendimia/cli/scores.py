"""Commands that score and compare versions."""

from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Context, Option

from vendimia.cli.display import print_json, print_table, showing_progress
from vendimia.cli.registry import Reference

SHOWN = 20


def evaluate(
    context: Context,
    reference: Reference,
    source: Annotated[str, Argument(help="Labelled pictures, in any form that `run` takes.")],
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    save_as: Annotated[str | None, Option(metavar="NAME", help="Keep them, for every later run to score.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="part, layout or columns.*")
    ] = None,
) -> None:
    """Score a version on labelled pictures, less any copies of those that it trained on."""
    from vendimia.report import evaluating

    reading = {key.strip(): value for key, _, value in (each.partition("=") for each in assignments or ())}
    with showing_progress():
        result = evaluating.evaluate(context.obj, reference, source, save_as, reading)
    if as_json:
        print_json(result)
        return
    scores = result.scores
    columns = {"Recall": scores.recall, "Precision": scores.precision, "F1": scores.f1}
    print_table([{"Class": key} | {h: f"{values[key]:.1%}" for h, values in columns.items()} for key in scores.recall])
    wrong = "" if scores.error_when_ok is None else f", and {scores.error_when_ok:.1%} of the others are wrong"
    print(f"{reference.partition('@')[0]}@{result.version}:", *result.headline)
    print(f"{scores.unsure:.1%} are unsure{wrong}.")
    if save_as:
        print(f"Saved as '{save_as}'. Every later run scores it.")


def diff(
    context: Context,
    name: str,
    first: Annotated[str, Argument(metavar="VERSION")],
    second: Annotated[str, Argument(metavar="VERSION")],
    as_json: Annotated[bool, Option("--json", help="Print every change as JSON.")] = False,
) -> None:
    """Show what changed between two versions: pictures, settings and answers."""
    from vendimia.report.diff import diff as compare

    with showing_progress():
        found = compare(context.obj, name, first, second)
    if as_json:
        print_json(found)
        return
    print(f"{name}: from {found.before} to {found.after}")
    _section("Pictures added", [f"{each.subject} ({each.after})" for each in found.added])
    _section("Pictures removed", [f"{each.subject} ({each.before})" for each in found.removed])
    for title, changes in (("Pictures relabelled", found.relabelled), ("Pictures moved", found.moved)):
        _section(title, [f"{each.subject}: {each.before} -> {each.after}" for each in changes])
    _section("Settings changed", [f"{each.subject}: {each.before} -> {each.after}" for each in found.settings])
    fixed, broken = (sum(getattr(each, side) == each.label for each in found.flipped) for side in ("after", "before"))
    _section(
        "Answers flipped",
        [f"{each.subject} ({each.label or 'no label'}): {each.before} -> {each.after}" for each in found.flipped],
        f" of {found.compared:,} pictures that neither trained on; {fixed:,} became right and {broken:,} wrong",
    )


def _section(title: str, lines: Sequence[str], note: str = "") -> None:
    print(f"{title}: {len(lines):,}{note}")
    for line in lines[:SHOWN]:
        print(f"  {line}")
    if len(lines) > SHOWN:
        print(f"  and {len(lines) - SHOWN:,} more, which --json lists")
