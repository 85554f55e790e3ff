import contextlib
import itertools
import shutil
import sys

import pytest

from tests.bench import command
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
