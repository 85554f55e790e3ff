"""What a run has to do."""

from collections.abc import Sequence

from vendimia.config.params import load_params
from vendimia.config.schema import Params
from vendimia.files import read_json
from vendimia.layout import Workspace
from vendimia.stage_table import DATA, MODELS
from vendimia.workspace import dvc, pipeline, promotion


def stages_of(workspace: Workspace, params: Params, name: str) -> list[str]:
    inputs = read_json(workspace.inputs)
    return [target for stage in (*DATA, *MODELS) for target in pipeline.targets(stage, params, inputs, name)]


def restore_outputs(workspace: Workspace, names: Sequence[str]) -> dict[str, list[str]]:
    """`dvc pull` for the outputs that are not as recorded. Returns each data set's stale stages."""
    params = load_params(workspace.params)
    stages = {name: stages_of(workspace, params, name) for name in names}
    wanted = [stage for group in stages.values() for stage in group]
    stale = dvc.stale(workspace, wanted)
    lock = workspace.root / "dvc.lock"
    recorded = lock.read_text(encoding="utf-8") if lock.exists() else ""
    lost = [stage for stage, why in stale.items() if "changed outs" in str(why) and f"\n  {stage}:" in recorded]
    if lost:
        dvc.restore(workspace, lost)
        stale = dvc.stale(workspace, wanted)
    return {name: [stage for stage in group if stage in stale] for name, group in stages.items()}


def unfinished(workspace: Workspace, stale: dict[str, list[str]]) -> list[str]:
    """The data sets with a stale stage, or with a selected model that has not been through the gate."""
    return [name for name, stages in stale.items() if stages or not promotion.registered(workspace, name)]
