import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.bench import LEARNER, TINY, run_here
from tests.jobs import examples_of, train
from vendimia.data.shards import Pictures
from vendimia.data.synthetic import draw_leaf
from vendimia.evaluation import shortcut
from vendimia.evaluation.shortcut import border_check
from vendimia.layout import Workspace
from vendimia.report import freshness, page
from vendimia.report.explaining import Explainer
from vendimia.stages import run_stage


def test_the_page_is_whole_self_contained_and_shows_names_as_text(leaves, tmp_path):
    files = sorted(leaves.glob("*/*"))
    shutil.copy(files[0], tmp_path / "<img src=x>.jpg")
    splits = ["test", "val", *["train"] * 3]
    labels = [file.parent.name.replace("rot", "<b>x</b>") for file in files]
    labels[-4] = "mildew"  # a wrong label, in test
    lines = [f"{file},{label},{splits[n % 5]}" for n, (file, label) in enumerate(zip(files, labels, strict=True))]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,split", *lines, "<img src=x>.jpg,healthy,train"]))
    workspace = Workspace(tmp_path / "ws")
    run_here(workspace, *TINY, *LEARNER, source=str(tmp_path / "labels.csv"), name="odd", only="tiny,learner")
    assert not freshness.is_current(workspace, "odd")
    run_stage(workspace, "report", "odd")
    assert freshness.is_current(workspace, "odd")

    page = workspace.dataset("odd").report.read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    assert "<b>" not in page
    assert "<img src=x>" not in page
    assert {address[:5] for address in re.findall(r'src="([^"]*)"', page)} == {"data:"}
    assert page.index("knows 3 classes: &lt;b&gt;") < page.index("Leaderboard")
    for part in ("Training curve", "Leaking pairs", "1 × leak: copy of a test picture", "Test accuracy by version"):
        assert part in page
    assert re.search(r"Labelled <strong>mildew</strong>, taken for\s*<strong class=\"wrong\">&lt;b&gt;", page)
    assert re.search(r"Labelled <strong>mildew</strong>, looks like\s*<strong>&lt;b&gt;", page)


def test_the_shortcut_check_warns_only_when_borders_tell_the_class(trained):
    examples, prints = examples_of(trained), Pictures.at(trained.dataset("leaves").shards)
    assert not border_check(examples, prints).is_strong
    tints = {e.hash: bytes([40 * len(e.label) % 256]) * 1728 for e in examples}
    tinted = SimpleNamespace(thumbnails=lambda hashes: [tints[key] for key in hashes])
    assert border_check(examples, tinted).is_strong
    for names in (["0", "1", "2"], ["007", "7", "7.0"], ["-1", "1_000", "nan"]):
        renamed = dict(zip(["healthy", "mildew", "rot"], names, strict=True))
        numbered = [replace(example, label=renamed[example.label]) for example in examples]
        assert border_check(numbered, prints) == border_check(examples, prints)


def test_a_transformer_that_reads_only_its_class_token_has_a_heat_map(trained, tmp_path):
    model = train(trained, tmp_path, architecture="test_vit", pretrained=False, size=96)
    grid = Explainer(model.bundle).heat(np.array(draw_leaf("rot", 0)), model.classes.index("rot"))
    assert (grid.shape, grid.min(), grid.max()) == ((6, 6), 0, 1)


@pytest.mark.parametrize(
    "network",
    [{"architecture": "logo-cnn"}, {"architecture": "test_vit", "pooling": "both"}, {"architecture": "test_vit3"}],
    ids=["convolutions", "token-and-mean", "attention"],
)
def test_the_heat_is_where_the_subject_is(trained, tmp_path, network):
    model = train(trained, tmp_path, **network, pretrained=False, size=96, head="linear")
    target = model.classes.index("mildew")
    heats = []
    for seed in range(6):
        pixels = np.array(draw_leaf("healthy", seed))
        pixels[32:48, 32:48] = (235, 235, 225)
        grid = Explainer(model.bundle).heat(pixels, target)
        cell = len(grid) // 6
        heats.append((grid[2 * cell : 3 * cell, 2 * cell : 3 * cell].mean(), grid.mean()))
    on_the_spot, elsewhere = np.mean(heats, axis=0)
    assert on_the_spot > 2 * elsewhere


def test_with_many_classes_the_page_shows_the_weakest_and_no_matrix(workspace, monkeypatch):
    monkeypatch.setattr(page, "MAX_CLASSES", 2)
    monkeypatch.setattr(shortcut, "MAX_CLASSES", 2)
    run_stage(workspace, "report", "leaves")
    text = workspace.dataset("leaves").report.read_text()
    for part in ("The 2 weakest of 3 classes", "The 2 smallest of 3", "mix-ups", "2 largest). Chance is 50.0%"):
        assert part in text
    assert "Confusion matrix" not in text
