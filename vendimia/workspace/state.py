"""What a run has to do."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vendimia.config.params import load_params
from vendimia.config.schema import Params
from vendimia.data.sources import locate
from vendimia.files import digest, read_json, write_text
from vendimia.layout import Workspace
from vendimia.stage_table import DATA, MODELS
from vendimia.workspace import dvc, pipeline, promotion


def stages_of(workspace: Workspace, params: Params, name: str) -> list[str]:
    inputs = read_json(workspace.inputs)
    return [target for stage in (*DATA, *MODELS) for target in pipeline.targets(stage, params, inputs, name)]


def restore_outputs(workspace: Workspace, names: Sequence[str]) -> dict[str, list[str]]:
    """`dvc pull` for the outputs that are not as recorded. Returns each data set's stale stages."""
    stale = stale_stages(workspace, names)
    lock = workspace.root / "dvc.lock"
    recorded = lock.read_text(encoding="utf-8") if lock.exists() else ""
    lost = [stage for stage, why in stale.items() if "changed outs" in str(why) and f"\n  {stage}:" in recorded]
    if lost:
        dvc.restore(workspace, lost)
        stale = stale_stages(workspace, names)
    params = load_params(workspace.params)
    return {name: [stage for stage in stages_of(workspace, params, name) if stage in stale] for name in names}


def stale_stages(workspace: Workspace, names: Sequence[str]) -> dict[str, list[Any]]:
    """DVC takes a second to import and ask, so it is not asked again while all that it looked at is untouched."""
    params, path = load_params(workspace.params), workspace.state / "settled"
    stamp = _stamp(workspace, params, names)
    if path.exists() and path.read_text() == stamp:
        return {}
    if not (stale := dvc.stale(workspace, [stage for name in names for stage in stages_of(workspace, params, name)])):
        write_text(path, stamp)
    return stale


def _stamp(workspace: Workspace, params: Params, names: Sequence[str]) -> str:
    """inputs.json stands for the sources' pictures. A folder's time shows that an object has left DVC's cache."""
    paths = [workspace.root / name for name in ("params.yaml", "inputs.json", "dvc.yaml", "dvc.lock", ".dvcignore")]
    paths += [*workspace.root.glob(".dvc/config*"), *dvc.usual_cache(workspace).glob("files/md5/*")]
    for name in names:
        paths.append(Path(locate(params.datasets[name].source, workspace.root)))
        outputs = [each.path for stage in (*DATA, *MODELS) for each in stage.writes(workspace.dataset(name))]
        for output in (*outputs, workspace.dataset(name).candidates):
            paths += [output, *output.rglob("*")]
    stats = [(str(path), path.stat()) for path in paths if path.exists()]
    return digest(names, sorted((path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats))


def is_unfinished(workspace: Workspace, name: str, stale: Sequence[str]) -> bool:
    """Whether a data set has a stale stage, or a selected model that has not been through the gate."""
    return bool(stale) or not promotion.registered(workspace, name)
