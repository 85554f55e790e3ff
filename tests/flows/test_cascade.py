"""A candidate with a screen and a partner, from the run to every way of using its model."""

import re
import shutil
from collections import Counter
from dataclasses import replace

import pytest
from PIL import Image

import vendimia
from tests import bench, opencv
from vendimia.config.params import load_params
from vendimia.data.records import Example
from vendimia.data.shards import Pictures
from vendimia.data.synthetic import draw_leaf, draw_set
from vendimia.errors import UserError
from vendimia.evaluation import screening
from vendimia.evaluation.metrics import Outcome
from vendimia.features.cache import ArrayCache
from vendimia.files import read_json
from vendimia.layout import Workspace
from vendimia.models import export
from vendimia.models.classifier import Classifier
from vendimia.models.engine import Engine
from vendimia.report import gallery
from vendimia.report.explaining import Explainer
from vendimia.report.heat import HeatMaps
from vendimia.sorting import deciding
from vendimia.sorting.kept import KeptFeatures
from vendimia.stage_table import TRAIN
from vendimia.stages import remote, run_stage
from vendimia.storage import walk
from vendimia.tables import read_rows
from vendimia.training.refit import refit

CANDIDATES = (
    "candidates.small={architecture: logo-cnn, pretrained: false, size: 16, presets: c}",
    "candidates.other={architecture: resnet10t, pretrained: false, pooling: stages}",
    "candidates.broad={architecture: test_vit, pretrained: false, size: 48, fit: squash, precision: int8, "
    "screen: small, partner: other, presets: c}",
)


@pytest.fixture(scope="module", autouse=True)
def small_sample():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screening, "SAMPLE", {"train": (30, 1), "val": (15, 1)})
        patch.setattr(screening, "MIN_PICTURES", 200)
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    draw_set(folder := tmp_path_factory.mktemp("source") / "leaves", {"healthy": 60, "mildew": 90, "rot": 90})
    return folder


@pytest.fixture(scope="module")
def cascade(tmp_path_factory, source, small_sample):
    workspace = Workspace.at(tmp_path_factory.mktemp("cascade"))
    bench.run_here(workspace, *CANDIDATES, source=str(source), name="leaves", preset="c")
    return workspace


@pytest.fixture
def copy(cascade, tmp_path):
    return Workspace.at(shutil.copytree(cascade.root, tmp_path / "ws"))


@pytest.fixture(scope="module")
def model(cascade):
    return vendimia.load("leaves", cascade.root)


def outcomes_of(workspace, key="broad"):
    return read_rows(workspace.dataset("leaves").candidate(key) / "outcomes.parquet", Outcome)


def test_predict_gives_the_reported_answers_and_runs_the_broad_networks_only_where_needed(cascade, model, monkeypatch):
    held_out = [each for each in outcomes_of(cascade) if each.split != "train"]
    passed = sum(not each.screened for each in held_out)
    assert 0 < passed < len(held_out)
    run, ran, pictures = Engine.run, [], Pictures.at(cascade.dataset("leaves").shards)
    monkeypatch.setattr(Engine, "run", lambda self, pixels: ran.append(self.spec.architecture) or run(self, pixels))
    answers = model.predict([pictures[each.hash] for each in held_out])
    assert [(a.label, a.status == "unsure") for a in answers] == [(o.predicted, o.unsure) for o in held_out]
    assert [a.confidence for a in answers] == pytest.approx([o.confidence for o in held_out])
    assert [ran.count(name) for name in ("logo-cnn", "test_vit", "resnet10t")] == [len(held_out), passed, passed]


def test_the_broad_network_learns_from_a_part_but_the_bundle_knows_all_that_trained(cascade, model):
    training = [each.hash for each in outcomes_of(cascade) if each.split == "train"]
    assert len(model.bundle.tensors["kernel.centres"]) < len(training)
    assert model.bundle.trained_on(training).all()
    assert read_json(cascade.dataset("leaves").metrics)["skipped"] == {"small": "it is the screen of broad"}


def test_a_foreign_picture_is_unsure(model):
    assert model.predict(Image.effect_noise((64, 64), 90))[0].status == "unsure"


def test_the_export_and_spark_give_the_same_answers(model, source, tmp_path, monkeypatch):
    export.export(model, tmp_path / "grape.onnx")
    monkeypatch.chdir(tmp_path)
    snippet, files = {}, sorted(walk(str(source)), key=lambda each: each.name)[::3]
    exec(
        re.search(r"```python\n(import json.*?)```", (bench.ROOT / "docs/predicting.md").read_text(), re.S)[1], snippet
    )
    decisions = deciding.decide(deciding._loaded(tuple(model.bundle.files.items()), False), str(source), files)
    for file, decided in zip(files, decisions.decisions, strict=True):
        expected = decided.label, pytest.approx(decided.confidence, abs=2e-3), decided.status == "unsure"
        assert snippet["classify"](source / file.name) == expected
    opencv.assert_answers_as_onnx_runtime(tmp_path / "grape.onnx", [Image.open(source / file.name) for file in files])


def test_sort_gives_the_same_answers_from_any_part_of_the_cached_features(model, source, tmp_path):
    files = sorted(walk(str(source)), key=lambda each: each.name)[::3]
    kept = KeptFeatures(Workspace.at(tmp_path), "sorted")
    cold = deciding.decide(model, str(source), files, kept=kept)
    assert len(cold.features) == 3
    for key, features in cold.features.items():
        kept.add({key: features})
        warm = deciding.decide(model, str(source), files, kept=kept)
        assert (warm.decisions, warm.features[key]) == (cold.decisions, {})
    for path in kept.workspace.cache.glob("features/*"):
        path.write_bytes(b"damaged" * 100)
    kept.add(cold.features)
    assert deciding.decide(model, str(source), files, kept=kept).decisions == cold.decisions


def test_a_heat_map_is_of_the_network_that_answered_and_is_kept_for_a_while(cascade, model, monkeypatch, tmp_path):
    heat, explained = Explainer.heat, []
    monkeypatch.setattr(
        Explainer, "heat", lambda self, *a: explained.append(type(self._backbone).__name__) or heat(self, *a)
    )
    paths, wrong = cascade.dataset("leaves"), {}
    for each in outcomes_of(cascade):
        if each.split == "val":
            wrong[each.screened] = replace(each, label="other", confidence=each.screened)
    manifest = read_rows(paths.manifest, gallery.SourceFile)

    def mistakes(period):
        maps = HeatMaps(model.bundle, tmp_path, period)
        return gallery.Gallery(Pictures.at(paths.shards), manifest, list(wrong.values()), model.bundle, maps).mistakes()

    assert mistakes("now") == mistakes("now")
    assert explained == ["Sequential", "VisionTransformer"]
    mistakes("later")
    assert len(explained) == 4


def test_a_damaged_or_missing_member_is_refused(cascade, tmp_path):
    folder = shutil.copytree(cascade.dataset("leaves").model, tmp_path / "bundle", copy_function=shutil.copyfile)
    (folder / "screen.head.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        Classifier(folder)
    (folder / "screen.bundle.json").unlink()
    with pytest.raises(UserError, match=r"has no screen\.bundle\.json"):
        Classifier(folder)


def test_the_gates_refit_and_a_remote_job_rebuild_it(copy, model, tmp_path):
    paths = copy.dataset("leaves")
    again = refit(copy, "leaves", model.bundle, read_rows(paths.examples, Example), Pictures.at(paths.shards))
    assert [each.confidence for each in again] == pytest.approx([each.confidence for each in outcomes_of(copy)])
    weights = run_stage(copy, "weights", "leaves", "broad")
    folder = remote.send(copy, load_params(copy.params), TRAIN, "leaves", "broad", weights, str(tmp_path / "staging"))
    assert remote.main(folder) == 0
    assert read_json(tmp_path / folder / "output/bundle/bundle.json")["sha256"] == model.bundle.card.sha256


def test_a_change_to_a_member_retrains_and_the_gate_compares_the_two(copy):
    bench.run_here(copy, "candidates.other.pooling=own")
    latest = bench.versions(copy)[-1]
    assert (latest["version"], "pooling" in latest["lineage"]["settings"]["members"]["partner"]) == ("v2.0.0", False)
    assert "against" in latest["gate"]["reason"]


def test_the_screen_trains_alone_if_the_budget_allows_no_more(copy):
    bench.run_here(copy, "speed=100", budget="10s")
    metrics = read_json(copy.dataset("leaves").metrics)
    assert (metrics["winner"], metrics["skipped"]) == (
        "small",
        {"broad": "it does not fit in the budget; alone it needs about 2m"},
    )


def test_with_few_pictures_there_is_no_screen(copy, leaves):
    bench.run_here(copy, source=str(leaves), name="few", preset="c")
    assert vendimia.load("few", copy.root).bundle.member("screen") is None
    assert read_json(copy.dataset("few").metrics)["skipped"] == {"small": "too few pictures for it to screen broad"}
    run_stage(copy, "report", "few")
    page = (copy.root / "reports/few/index.html").read_text()
    assert ("Its screen" in page, "Its partner, other," in page) == (False, True)


def test_new_pictures_pass_each_network_once_and_no_old_one_does(copy, source, tmp_path, monkeypatch):
    grown = shutil.copytree(source, tmp_path / "grown")
    for seed in range(900, 904):
        draw_leaf("rot", seed).save(grown / f"rot/new-{seed}.jpg")
    before = {path: ArrayCache(path).stored() for path in copy.cache.glob("features/*")}
    run_trunk, passes = Engine.run_trunk, []
    monkeypatch.setattr(Engine, "run_trunk", lambda self, pixels: passes.append(self.key) or run_trunk(self, pixels))
    bench.run_here(copy, source=str(grown), name="leaves")
    added = {path.stem: len(ArrayCache(path).stored() - keys) for path, keys in before.items()}
    assert Counter(passes) == +Counter(added)
    assert 4 <= len(passes) < 40
