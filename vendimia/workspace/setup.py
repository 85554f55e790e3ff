"""Make a folder a workspace, and keep its generated files in step with params.yaml and the sources."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vendimia import progress, storage
from vendimia.config import params as settings
from vendimia.config.params import Changes
from vendimia.config.schema import Params
from vendimia.data.overview import Overview
from vendimia.data.scan import check_not_shrunk, inspect, scan
from vendimia.data.sources import default_name, is_remote
from vendimia.errors import UserError
from vendimia.files import digest, file_hash, read_json, remove, write_json, write_text
from vendimia.layout import STAGE_COMMAND, Workspace
from vendimia.machine import cpu_speed, gpu_speed
from vendimia.stage_table import DATA, MODELS
from vendimia.workspace import dvc, pipeline
from vendimia.workspace.git import Git
from vendimia.workspace.guard import writing
from vendimia.workspace.registry import Registry

INPUTS_FORMAT = 1
# DVC reads `/feedback/*/*/` as ignoring each data set's whole folder, and then neither pushes nor keeps its batches.
IGNORED_BATCHES = "/feedback/*/[0-9]*/"
SCAFFOLD = {
    ".gitignore": f"/.vendimia/\n/data/\n{IGNORED_BATCHES}\n/models/\n/reports/\n/runs/\n/dvc_plots/\n.*.partial\n",
    ".dvcignore": "/.vendimia/\n/reports/\n.*.partial\n",
    ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
    ".dvc/config": "[core]\n    analytics = false\n    check_update = false\n",
}
Guard = Callable[[str], AbstractContextManager[object]]  # for a data set, by its name
_saved: dict[Workspace, str] = {}  # the hash of the params.yaml that `configure` last wrote


def with_source(workspace: Workspace, changes: Changes) -> Changes:
    """Name a new source, and make its path independent of the current directory."""
    if not changes.source:
        return changes
    source = (
        changes.source if is_remote(changes.source) or "://" in changes.source else storage.absolute(changes.source)
    )
    if Path(source).is_relative_to(workspace.root):
        source = workspace.relative(Path(source))
    if changes.name:
        return replace(changes, source=source)
    known = settings.load_params(workspace.params).datasets if workspace.params.exists() else {}
    name = next((name for name, dataset in known.items() if dataset.source == source), default_name(changes.source))
    if name in known and known[name].source != source:
        raise UserError(f"The data set '{name}' has another source: give --name {name} to replace it, or a new --name.")
    return replace(changes, source=source, name=name)


def would_change(workspace: Workspace, changes: Changes) -> bool:
    """Whether these options differ from the saved settings, or are a mistake. A nightly command may repeat them."""
    try:
        return changes != Changes(name=changes.name) and _with_changes(workspace, with_source(workspace, changes))[-1]
    except UserError:
        return True


def configure(
    workspace: Workspace,
    changes: Changes,
    *,
    accept_shrink: bool = False,
    look: bool = True,
    guard: Guard | None = None,
) -> list[str]:
    """Check the settings and, with `look`, the sources; only then save. Returns the data sets to run.

    The look at each data set happens inside its `guard`, which may keep an error from stopping the others.
    """
    document, params, names, is_changed = _with_changes(workspace, changes)
    for name in names:
        if params.budget(name) and not params.datasets[name].speed:
            document["datasets"][name].update(speed=cpu_speed(), gpu_speed=gpu_speed())
            is_changed = True
    inputs = _inputs(workspace, params, names if look else [], accept_shrink, guard or nullcontext)
    described = pipeline.render(workspace, params, inputs)

    if is_changed:
        write_text(workspace.params, settings.dump(document))
        _saved[workspace] = file_hash(workspace.params)
    write_json(workspace.inputs, inputs)
    write_text(workspace.root / "dvc.yaml", described)
    _initialise(workspace)
    for name in params.datasets:
        _drop_retired(workspace, params, name)
    _drop_retired_entries(workspace, params, inputs)
    return names


@contextmanager
def trying_options(workspace: Workspace, on_refusal: Callable[[], None]) -> Iterator[None]:
    """Put the settings back if the block changes them and is then refused, or they would fail every later night.

    They stay once they are committed, as a model was trained with them, and so does an edit made in the meantime.
    """
    files = [workspace.params, workspace.inputs, workspace.root / "dvc.yaml"]
    before = {file: file.read_bytes() for file in files if file.exists()}
    _saved.pop(workspace, None)
    try:
        yield
    except UserError:
        is_ours = workspace.params in before and _saved.get(workspace) == file_hash(workspace.params)
        if is_ours and Git(workspace.root).changed(["params.yaml"]):
            for file, content in before.items():
                storage.write(str(file), content)
            progress.say("The options of this command were not saved, as the run failed with them.")
            on_refusal()
        raise


def dry_run(workspace: Workspace, changes: Changes) -> dict[str, Overview]:
    """How a run with these changes would read each source. Nothing is saved."""
    _, params, names, _ = _with_changes(workspace, with_source(workspace, changes))
    overviews = {}
    for name in names:
        with tempfile.TemporaryDirectory(prefix="vendimia-") as scratch:
            source = inspect(workspace, name, params.datasets[name], Path(scratch, "unpacked"))
        overviews[name] = Overview.of(source, params.datasets[name])
    return overviews


def _with_changes(workspace: Workspace, changes: Changes) -> tuple[Any, Params, list[str], bool]:
    """The changed params.yaml, its settings, the data sets to run, and whether it differs from the file."""
    is_new = not workspace.params.exists() and bool(changes.source)
    if is_new and any(workspace.root.glob("[!.]*")):
        raise UserError(f"{workspace.root} is neither a workspace nor empty: name a new folder with -C.")
    document = settings.read_document(settings.TEMPLATE if is_new else workspace.params)
    unchanged = settings.dump(document)
    settings.apply(document, changes)
    params = settings.validate(document)
    names = [changes.name] if changes.name else list(params.datasets)
    if not names:
        raise UserError("This workspace has no data set: add one with `vendimia run SOURCE`.")
    return document, params, names, is_new or settings.dump(document) != unchanged


def commit(workspace: Workspace, subject: str) -> None:
    """Commit the files that the pipeline owns."""
    owned = [
        "params.yaml",
        "inputs.json",
        "dvc.yaml",
        "dvc.lock",
        ":(glob)feedback/*/*.dvc",
        workspace.relative(workspace.forgotten),
    ]
    for name in settings.load_params(workspace.params).datasets:
        paths = workspace.dataset(name)
        owned += map(workspace.relative, (paths.ledger, paths.metrics, paths.curves, paths.confusion))
    if dvc.config_has_secret(workspace):
        progress.say(".dvc/config holds a credential, so it is not committed: use `dvc remote modify --local`.")
    else:
        owned.append(".dvc/config")
    git = Git(workspace.root)
    # Once committed, the ignore files are the user's.
    owned += [
        name for name in SCAFFOLD if name.endswith("ignore") and git.ask("cat-file", "-e", f"HEAD:{name}") is None
    ]
    with writing(workspace):
        git.commit(owned, subject)


def _inputs(
    workspace: Workspace, params: Params, scanned: Sequence[str], accept_shrink: bool, guard: Guard
) -> dict[str, Any]:
    before: Any = read_json(workspace.inputs) if workspace.inputs.exists() else {"format": INPUTS_FORMAT, "sources": {}}
    if before["format"] != INPUTS_FORMAT:
        raise UserError(f"inputs.json has format {before['format']}: upgrade Vendimia to use this workspace.")
    sources = {name: before["sources"].get(name, {"pictures": 0}) for name in params.datasets}
    entrants = {name: params.entrants(name) for name in params.datasets}
    weights = {key: before.get("weights", {}).get(key, "") for keys in entrants.values() for key in keys}
    for name in scanned:
        with guard(name):
            summary = scan(workspace, name, params.datasets[name], announce=True).summary
            if not accept_shrink:
                check_not_shrunk(name, _expected(workspace, name, sources[name]["pictures"]), int(summary["pictures"]))
            sources[name] = summary
    for name, keys in entrants.items():
        # A data set that does not run is no reason to fail.
        with guard(name) if name in scanned else suppress(UserError):
            weights |= {key: _weights_hash(workspace, params, key) for key in keys}
    return {
        "format": INPUTS_FORMAT,
        "code": pipeline.code_versions(),
        "sources": sources,
        "entrants": {
            name: digest(
                [(key, params.candidates[key].model_dump(), weights[key]) for key in keys],
                params.racers(name),
                params.budget(name),
            )
            for name, keys in entrants.items()
        },
        "weights": weights,
        "group_network": {name: params.grouping_fit(name) for name in params.datasets},
    }


def _expected(workspace: Workspace, name: str, last: int) -> int:
    """How many pictures a source should have. Junk that swelled it since the champion's run may go again."""
    champion = Registry(workspace, name).champion if last else None
    if champion is None:
        return last
    if (then := champion.gate.get("settled")) is None:  # it met no gate, or that of an earlier release
        inputs = json.loads(Git(workspace.root).ask("show", f"{champion.commit}:./inputs.json") or "{}")
        then = inputs.get("sources", {}).get(name, {}).get("pictures", last)
    return int(min(last, then))


def _weights_hash(workspace: Workspace, params: Params, key: str) -> str:
    """With the settings and weights of its members, which params.yaml holds under other keys."""

    def own(name: str) -> str:
        weights = params.candidates[name].weights
        path = workspace.root / Path(weights or "").expanduser()
        if weights and not path.is_file():
            raise UserError(f"params.yaml: candidates.{name}.weights: there is no file {path}.")
        return file_hash(path) if weights else ""

    candidate = params.candidates[key]
    members = [(each.recipe_settings, own(getattr(candidate, role))) for role, each in params.members(key).items()]
    return digest(own(key), members) if members else own(key)


def _initialise(workspace: Workspace) -> None:
    root, git = workspace.root, Git(workspace.root)
    for name, text in SCAFFOLD.items():
        if not (root / name).exists():
            write_text(root / name, text)
    if git.ask("rev-parse", "--git-dir") is None:
        with writing(workspace):
            git.run("init", "--initial-branch=main")
    # For a repository that came with a .gitignore of its own.
    exclude = git.exclude_file()
    lines = exclude.read_text(encoding="utf-8") if exclude.exists() else ""
    if git.ask("check-ignore", "data/x") is None:
        write_text(exclude, lines + SCAFFOLD[".gitignore"])


def _drop_retired(workspace: Workspace, params: Params, name: str) -> None:
    """`select` depends on the whole folder. What earlier candidates made stays in DVC's cache."""
    for path in workspace.dataset(name).candidates.glob("*"):
        if path.name not in params.entrants(name):
            remove(path)


def _drop_retired_entries(workspace: Workspace, params: Params, inputs: dict[str, Any]) -> None:
    """DVC keeps a stage's entry in dvc.lock for ever. It would pass for the current record of the same output."""
    wanted = {
        t
        for name in params.datasets
        for stage in (*DATA, *MODELS)
        for t in pipeline.targets(stage, params, inputs, name)
    }
    lock = workspace.root / "dvc.lock"
    text = lock.read_text(encoding="utf-8") if lock.exists() else ""

    def kept(entry: re.Match[str]) -> str:
        return entry[0] if entry["stage"] in wanted or entry["name"] not in params.datasets else ""

    pattern = rf"(?m)^  (?P<stage>\S+):\n    cmd: {STAGE_COMMAND}\w+ (?P<name>[\w-]+).*\n(    .*\n)*"
    if (pruned := re.sub(pattern, kept, text)) != text:
        write_text(lock, pruned) if "cmd:" in pruned else remove(lock)
