import contextlib
import itertools
import re
import shutil
import sys

import pytest

from tests.bench import command, run_here
from vendimia.data.synthetic import draw_leaf
from vendimia.errors import UserError
from vendimia.labelling import answers
from vendimia.workspace import dvc


@contextlib.contextmanager
def interrupted_while_planning():
    """As by a kill, after DVC has listed two outputs to transfer."""
    import dvc_data.index.collect  # noqa: F401 (the package has a function of that name)

    module, calls = sys.modules["dvc_data.index.collect"], itertools.count()
    real = module._collect_from_index

    def collect(*args, **options):
        if next(calls) == 2:
            raise KeyboardInterrupt
        real(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_collect_from_index", collect)
        with pytest.raises(KeyboardInterrupt):
            yield


def test_a_push_or_a_fetch_that_follows_an_interrupted_one_is_whole(workspace, tmp_path):
    command("dvc", "remote", "add", "-d", "store", tmp_path / "store", cwd=workspace.root)
    with interrupted_while_planning():
        dvc.push(workspace)
    dvc.push(workspace)

    for folder in (".dvc/cache", "data", "runs", "models"):
        shutil.rmtree(workspace.root / folder)
    stages = list(dvc.stale(workspace))
    with interrupted_while_planning():
        dvc.restore(workspace, stages)
    dvc.restore(workspace, stages)
    assert dvc.stale(workspace) == {}


def test_an_ignore_rule_that_hides_a_file_from_dvc_is_named_and_the_advice_works(workspace, tmp_path):
    draw_leaf("rot", 999).save(tmp_path / "given.png")
    (table := tmp_path / "labels.csv").write_text("file,label\ngiven.png,rot\n")
    answers.take(workspace, "leaves", str(table), checked=False, dry_run=False)
    for rule in ("*.lock", "*.dvc", "*.yaml", "feedback"):
        (workspace.root / ".git/info/exclude").write_text(f"data\n{rule}\n")
        with pytest.raises(UserError, match=re.escape(f"the rule '{rule}' in .git/info/exclude, line 2")):
            dvc.stale(workspace)
        with (workspace.root / ".gitignore").open("a") as rules:
            rules.write(f"!{rule}\n")
        dvc.stale(workspace)
    assert "select@leaves" in run_here(workspace)
