"""Commands about registered versions."""

import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from vendimia.errors import UserError
from vendimia.layout import Workspace

Reference = Annotated[str, Argument(metavar="NAME[@VERSION]")]


def manifest(context: Context, reference: Reference) -> None:
    """Print a CSV row for each source file: its hash, label, group, split, repeats and status."""
    from vendimia.data.manifest import write_manifest
    from vendimia.data.records import SourceFile
    from vendimia.tables import read_rows
    from vendimia.workspace import store

    name, _, wanted = reference.partition("@")
    registry, path = store.open_registry(context.obj, name), context.obj.dataset(name).manifest
    if wanted or not path.exists():
        path = store.versioned(context.obj, name, registry.find(wanted or "latest"), path)
    write_manifest(sys.stdout, read_rows(path, SourceFile))


def models(
    context: Context,
    name: str,
    as_json: Annotated[bool, Option("--json", help="With full metrics and lineage.")] = False,
) -> None:
    """List a data set's versions. The champion's stage is prod."""
    from vendimia.cli.display import print_json, print_table
    from vendimia.workspace.registry import PROD
    from vendimia.workspace.standing import outcome
    from vendimia.workspace.store import open_registry

    registry = open_registry(context.obj, name)
    champion = registry.champion
    versions = [
        {
            "version": each.version,
            "stage": PROD if each == champion else None,
            "registered": datetime.fromtimestamp(each.time, UTC).isoformat(),
            "commit": each.commit,
            "verdict": outcome(registry, each) if each.record else None,
            **each.record,
        }
        for each in registry.versions
    ]
    if as_json:
        print_json(versions)
    elif versions:
        print_table([_line(version) for version in versions])
    else:
        print(f"'{name}' has no model yet: `vendimia run` trains one.")


def _line(version: dict[str, Any]) -> dict[str, str]:
    from vendimia.report.leaderboard import score_cells

    gate = version.get("gate")
    return {
        "Version": version["version"],
        "Stage": version["stage"] or "",
        "Registered": version["registered"][:10],
        "Winner": version.get("winner", ""),
        **score_cells(version.get("metrics", {})),
        "Data": version.get("lineage", {}).get("data_hash", "")[:8],
        "Gate": f"{'passed' if gate['promote'] else 'held'}: {gate['reason']}" if gate else "",
    }


def promote(context: Context, name: str, version: Annotated[str, Argument(metavar="VERSION|CANDIDATE")]) -> None:
    """Make a version, or a candidate that the last run trained in full, the champion, whatever the gate said."""
    _move_champion(context.obj, name, version)


def rollback(context: Context, name: str) -> None:
    """Go back to the champion before this one. Repeat it to go further. It stands until the data or settings change."""
    _move_champion(context.obj, name, None)


def _move_champion(workspace: Workspace, name: str, version: str | None) -> None:
    from vendimia.cli.display import showing_progress
    from vendimia.flows.launch import move_champion

    with showing_progress():
        print(f"{name}@{move_champion(workspace, name, version)} is the champion.")


def export(
    context: Context, reference: Reference, out: Annotated[Path, Argument(help="An .onnx file or a folder.")]
) -> None:
    """Write the model as ONNX, with its class names, preprocessing and thresholds."""
    from vendimia.models.export import export as write_onnx
    from vendimia.workspace.store import open_model

    if out.suffix.lower() not in ("", ".onnx") and not out.is_dir():
        raise UserError(f"`export` writes ONNX, not {out.suffix}: name an .onnx file, or a folder that exists.")
    model = open_model(context.obj, reference)
    target = out if out.suffix.lower() == ".onnx" else out / f"{reference.partition('@')[0]}.onnx"
    if target.exists():
        raise UserError(f"{target} exists already: delete it, or name another file.")
    gap = write_onnx(model, target)
    print(f"Wrote {target}; its probabilities are within {gap:.1g} of the model's.")
