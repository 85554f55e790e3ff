"""Workspaces that share VENDIMIA_CACHE."""

import shutil

import numpy as np
import pytest

from vendimia.data.records import SourceFile
from vendimia.data.shards import Pictures
from vendimia.errors import TransientError
from vendimia.features.extraction import Features, cache_of
from vendimia.layout import Workspace
from vendimia.tables import read_rows, write_rows
from vendimia.workspace import guard, pruning, store


def test_a_picture_leaves_a_shared_cache_when_the_last_workspace_has_lost_it(workspace, tmp_path, monkeypatch):
    other = Workspace(shutil.copytree(workspace.root, tmp_path / "other"))
    monkeypatch.setenv("VENDIMIA_CACHE", str(tmp_path / "cache"))
    removed, *rest = read_rows(workspace.dataset("leaves").files, SourceFile)
    (cache := cache_of("0" * 20, workspace.cache)).add([(removed.hash, np.ones(1))])
    with guard.exclusive(other):
        pass
    for each, expected in ((workspace, {removed.hash}), (other, set())):
        (files := each.dataset("leaves").files).unlink()
        write_rows(files, rest)
        pruning.prune(each)
        assert cache.stored() == expected


def test_features_that_are_dropped_while_they_are_read_are_computed_again(workspace):
    paths = workspace.dataset("leaves")
    features = Features(
        store.open_model(workspace, "leaves").first.engine, Pictures.at(paths.shards), workspace.cache, ""
    )
    views = [(row.hash, 0) for row in read_rows(paths.files, SourceFile)[:4]]
    expected, reading = list(features.of(views)), features.of(views)
    features.cached.cache.drop({views[2][0]})
    with pytest.raises(TransientError, match="removed entries"):
        list(features.cached.read(views))
    np.testing.assert_allclose(list(reading), expected, atol=1e-5)
