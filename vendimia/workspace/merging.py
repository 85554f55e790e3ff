"""Merge another clone's commits with this one's, without touching the user's index or files.

Git merges what it can. Where both clones ran the pipeline, its generated files are merged by their structure.
"""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from vendimia.config.params import dump, load_params
from vendimia.data import ledger
from vendimia.layout import Workspace
from vendimia.workspace import pipeline
from vendimia.workspace.git import TRAILER, Git, GitError


class Conflict(Exception):
    """Both sides changed the same thing, and only a person can choose. The message names the file."""


def merge(workspace: Workspace, base: str, ours: str, theirs: str) -> str:
    """Make a commit that has both parents, and return it. No ref moves."""
    with tempfile.TemporaryDirectory() as scratch:
        git = Git(workspace.root, Path(scratch, "index"))
        git.run("read-tree", "-i", "-m", "--aggressive", base, ours, theirs)
        unmerged: dict[bytes, dict[bytes, tuple[str, str]]] = defaultdict(dict)
        for entry in git.raw("ls-files", "--unmerged", "-z").split(b"\0")[:-1]:
            description, _, path = entry.partition(b"\t")
            mode, blob, stage = description.split()
            unmerged[path][stage] = mode.decode(), blob.decode()
        for path, stages in unmerged.items():
            name = path.decode(errors="replace")
            if not {b"2", b"3"} <= stages.keys():  # changed on one side and deleted on the other
                raise Conflict(name)
            sides = [git.raw("cat-file", "blob", stages[n][1]) if n in stages else b"" for n in (b"1", b"2", b"3")]
            try:
                content = _merged_file(workspace, Path(scratch), name, *sides)
            except (Conflict, GitError):
                raise Conflict(name) from None
            blob = git.raw("hash-object", "-w", "--stdin", stdin=content).strip()
            git.raw("update-index", "-z", "--index-info", stdin=b"%s %s\t%s\0" % (stages[b"2"][0].encode(), blob, path))
        git.identity()
        message = ("-m", "Merge what another clone published", "-m", TRAILER)
        return git.run("commit-tree", git.run("write-tree"), "-p", ours, "-p", theirs, *message)


def _merged_file(workspace: Workspace, scratch: Path, name: str, base: bytes, ours: bytes, theirs: bytes) -> bytes:
    """For results of a run this clone's side wins, as its outputs are the ones on this disk."""
    datasets = [workspace.dataset(key) for key in load_params(workspace.params).datasets]
    if any(workspace.root / name in (paths.metrics, paths.curves, paths.confusion) for paths in datasets):
        return ours
    if any(workspace.root / name == paths.ledger for paths in datasets):
        return ledger.merge(base.decode(), ours.decode(), theirs.decode()).encode()
    if name == "inputs.json":
        inputs = _merged_keys(json.loads(base or "{}"), json.loads(ours), json.loads(theirs), _ours, depth=3)
        return (json.dumps(inputs, indent=2, ensure_ascii=False) + "\n").encode()
    if name in ("dvc.lock", "dvc.yaml"):
        choose = _ours if name == "dvc.lock" else _ours_if_generated
        return dump(_merged_keys(YAML().load(base), YAML().load(ours), YAML().load(theirs), choose)).encode()
    paths = [scratch / side for side in ("ours", "base", "theirs")]
    for path, content in zip(paths, (ours, base, theirs), strict=True):
        path.write_bytes(content)
    return Git(workspace.root).raw("merge-file", "--stdout", *map(str, paths))


def _merged_keys(base: Any, ours: Any, theirs: Any, choose: Callable[[Any, Any], Any], depth: int = 2) -> Any:
    """A three-way merge of nested maps, in which None stands for a missing key. `choose` settles a conflict."""
    if theirs in (base, ours):
        return ours
    if ours == base:
        return theirs
    if depth and isinstance(ours, dict) and isinstance(theirs, dict):
        for key in dict.fromkeys([*ours, *theirs]):
            ours[key] = _merged_keys((base or {}).get(key), ours.get(key), theirs.get(key), choose, depth - 1)
            if ours[key] is None:
                del ours[key]
        return ours
    if isinstance(ours, list) and isinstance(theirs, list):
        return [*ours, *(item for item in theirs if item not in ours and item not in (base or []))]
    return choose(ours, theirs)


def _ours(ours: Any, theirs: Any) -> Any:
    return ours


def _ours_if_generated(ours: Any, theirs: Any) -> Any:
    """The next run writes Vendimia's stages again, from the merged params.yaml."""
    if not all(isinstance(stage, dict) and pipeline.is_ours(stage) for stage in (ours, theirs) if stage is not None):
        raise Conflict
    return ours
