"""What a run does before and after its stages. A run with nothing stale does only this, without Prefect."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import closing

from vendimia import progress
from vendimia.config.params import TEMPLATE, Changes, known_dataset, load_params
from vendimia.config.schema import Params
from vendimia.data import spark
from vendimia.errors import TransientError, UserError
from vendimia.evaluation.race import read_standings
from vendimia.evaluation.verdict import Verdict
from vendimia.files import read_json, remove
from vendimia.layout import Workspace
from vendimia.report import freshness
from vendimia.stage_table import CHECK, GRAPH, INGEST, RACE, REPORT, SELECT, TRAIN
from vendimia.tables import row_count
from vendimia.tasks import forgotten
from vendimia.tasks.runner import Runner
from vendimia.watching import status
from vendimia.workspace import labels, pipeline, promotion, setup, state, sync
from vendimia.workspace.git import Git


def catch_up(workspace: Workspace) -> None:
    """Take in what other clones published, and the labels that wait for a run."""
    sync.pull(workspace)
    labels.restore(workspace)
    labels.seal(workspace)
    forgotten.before_run(workspace)


def restore(workspace: Workspace, names: Sequence[str]) -> dict[str, list[str]]:
    """Hand these data sets' labels to DVC, and fetch their missing outputs. Returns each one's stale stages."""
    for name in names:
        labels.track(workspace, name)
    return state.restore_outputs(workspace, names) if names else {}


def is_brief(runner: Runner, name: str, stale: Collection[str]) -> bool:
    """Whether the run will have few new pictures, and nothing to fan out: only heads to solve, after no new race."""
    params, paths = runner.params, runner.workspace.dataset(name)
    going = params.entrants(name)
    if paths.standings.exists() and f"{RACE.name}@{name}" not in stale:  # so early, it is stale only by its settings
        going = [key for key, standing in read_standings(paths.standings).items() if not standing.reason]
    elif len(going) > 1:
        return False
    before = row_count(paths.files) if paths.files.exists() else 0
    new = read_json(runner.workspace.inputs)["sources"][name]["pictures"] - before
    is_solved = all(params.candidates[key].is_solved for key in going)
    return is_solved and new < spark.LOCAL_FROM and not params.compute.batch


def trains_on_spark(params: Params, names: Iterable[str]) -> bool:
    """Whether training will pass pictures through frozen layers in a cluster."""
    candidates = (params.candidates[key] for name in names for key in params.entrants(name))
    return bool(params.compute.spark_master) and any(each.caches_activations for each in candidates)


def check(runner: Runner, name: str, stale: Collection[str]) -> None:
    """Find an unknown architecture before any stage runs. Only timm can tell, and importing it takes seconds."""
    params = runner.params
    if any(target.startswith(f"{TRAIN.name}@") for target in stale):  # so early, it is stale only by its settings
        known = {each.architecture for each in load_params(TEMPLATE).candidates.values() if each.starts_pretrained}
        networks = (
            each for key in params.entrants(name) for each in (params.candidates[key], *params.members(key).values())
        )
        if any(each.architecture not in known for each in networks):
            runner.run(CHECK, name)


def start_early(runner: Runner, name: str) -> None:
    """Let the idle worker export the grouping network. If that fails, it fails again when it is needed."""
    if runner.params.groups_with_network(name):
        runner.start(GRAPH, name)


def register(runner: Runner, name: str, accept_shrink: bool) -> None:
    """Put the selected model through the gate and register it, unless a version has it already."""
    if not promotion.registered(runner.workspace, name):
        verdict = promotion.gate(runner.workspace, runner.params, name, accept_shrink=accept_shrink)
        promotion.register(runner.workspace, name, verdict)


def register_candidate(workspace: Workspace, name: str, key: str) -> str:
    """Select one of the last run's finalists, and return its version. The choice lapses when that one is retrained."""
    from vendimia.stages.selection import choice_of

    paths = workspace.dataset(known_dataset(load_params(workspace.params).datasets, name))
    metrics = read_json(paths.metrics) if paths.metrics.exists() else {"candidates": {}}
    finalists = sorted(each for each, line in metrics["candidates"].items() if "reason" not in line)
    if key not in finalists:
        listed = ", ".join(finalists)
        raise UserError(f"'{key}' is neither a version nor a candidate that the last run trained in full ({listed}).")
    # The source may have changed since the run, and that waits for the next one.
    if (
        read_json(workspace.inputs)["code"] != pipeline.code_versions()
        or Git(workspace.root).changed(["params.yaml"])
        or any(not target.startswith(INGEST.name) for target in state.restore_outputs(workspace, [name])[name])
    ):
        raise UserError(
            f"The candidates of '{name}' are older than the settings or this release: `vendimia run` first."
        )
    setup.configure(workspace, Changes(name=name, values={"choice": choice_of(paths, key)}), look=False)
    with closing(Runner(workspace)) as runner:
        runner.update([SELECT], name)
    selected = promotion.registered(workspace, name) or promotion.register(
        workspace, name, Verdict(False, "a person chose it")
    )
    setup.commit(workspace, f"Choose {key} for {name}")
    return selected.version


def conclude(runner: Runner, name: str) -> None:
    """Commit, apply the gate's verdict and write the report. Idempotent, so it also completes a killed run."""
    setup.commit(runner.workspace, f"Update {name}")
    promotion.apply_verdict(runner.workspace, name)
    update_report(runner, name)


def publish(runner: Runner, names: Iterable[str]) -> None:
    """Push, then update the reports: the push changes the registry if another clone pushed first."""
    sync.push(runner.workspace)
    for name in names:
        try:
            update_report(runner, name)
        except (UserError, TransientError, OSError):
            # Another clone's data is not here yet. A report that names the wrong champion is worse than none.
            remove(runner.workspace.dataset(name).report)
            progress.say("The next `vendimia run` writes the report again.")


def update_report(runner: Runner, name: str) -> None:
    if not freshness.is_current(runner.workspace, name):
        runner.run(REPORT, name)
        status.show_in_report(runner.workspace, name)
