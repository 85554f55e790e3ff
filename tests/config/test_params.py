import re

import pytest

from tests.bench import ROOT
from vendimia.config import params, schema
from vendimia.config.params import TEMPLATE, Changes
from vendimia.errors import UserError


def changed(*assignments, **changes):
    document = params.read_document(TEMPLATE)
    params.apply(document, Changes(name="g", source="/pictures", assignments=assignments, **changes))
    return document


def test_presets_hold_the_candidates_that_the_design_names():
    def entrants(preset):
        return params.validate(changed(preset=preset)).entrants("g")

    assert len(entrants("quick")) == 1
    assert entrants("Default") == ["mobilenet", "siglip2"]
    assert entrants("grape-study") == ["googlenet", "resnet50", "grape-cnn"]
    assert entrants("logo-study") == ["logo-cnn", "inception-v3", "nasnet-large", "resnet50v2", "resnet101"]


def test_a_workspace_takes_new_presets_only_when_asked_and_keeps_its_own_changes():
    document = changed("clip-b16.presets=[default, mine]", "clip-b16-crop.presets=best", "clip-b16-crop.size=112")
    for key in ("siglip2", "siglip2-dinov2", "siglip2-tuned", "dinov2-b"):
        del document["candidates"][key]
    params.apply(document, Changes())
    assert "siglip2" not in params.validate(document).candidates
    params.apply(document, Changes(update_presets=True))
    updated = params.validate(document)
    assert set(updated.entrants("g")) == set(params.validate(changed()).entrants("g")) > {"siglip2"}
    assert [updated.candidates[key].presets for key in ("clip-b16", "clip-b16-crop")] == [["mine"], ["best"]]
    once = params.dump(document)
    params.apply(document, Changes(update_presets=True))
    assert params.dump(document) == once


def test_new_presets_bring_the_new_settings_of_a_candidate_that_the_user_left_alone():
    document = changed("siglip2.pooling=own", "siglip2.presets=[default, mine]", "heap.pooling=own")
    params.apply(document, Changes(update_presets=True))
    siglip2, heap = (params.validate(document).candidates[key] for key in ("siglip2", "heap"))
    assert (siglip2.pooling, siglip2.presets) == ("layers", ["default", "best", "mine"])
    assert heap.pooling == "own"  # no release defined it so


def test_a_screen_is_the_frozen_backbone_of_a_candidate_whatever_its_recipe():
    screen = params.validate(changed("mobilenet.recipe=finetune", "mobilenet.pooling=own")).members("siglip2")["screen"]
    assert (screen.is_solved, screen.head_kind, screen.pooling) == (True, "kernel", "own")


def test_best_plans_for_under_an_hour_unless_told_otherwise():
    options = ({}, {"budget": "5h"}, {"only": "clip"})
    assert [params.validate(changed(preset="best", **each)).budget("g") for each in options] == ["55m", "5h", None]
    assert params.validate(changed(preset="default")).budget("g") is None


@pytest.mark.parametrize("key", ["googlenet", "resnet50", "grape-cnn"])
def test_the_grape_study_is_as_the_thesis_has_it(key):
    settings = params.validate(changed(preset="grape-study"))
    c = settings.candidates[key]
    assert (c.optimizer, c.momentum, c.learning_rate, c.weight_decay) == ("momentum", 0.9, 3e-4, 1e-4)
    assert (c.batch_size, c.epochs, c.schedule, c.augment, c.oversample) == (32, 2, "constant", False, False)
    assert (c.unfreeze, c.frozen_epochs, c.head_rate_factor) == (None, 0, 10)
    assert settings.racers("g") == []


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("candidates.resnet50.epoch=3", "candidates.resnet50: 'epoch' is not a setting; did you mean 'epochs'?"),
        (
            "siglip2.screen=mobilnet",
            "'mobilnet' cannot be the screen of siglip2 (null means none); did you mean 'mobilenet'?",
        ),
        ("siglip2.head=linear", "'screen' and 'partner' need a kernel head"),
        ("mobilenet.max_passed=5", "'max_passed' has no effect without a 'screen'"),
        ("resnet50.epochs=many", "candidates.resnet50.epochs: should be a valid integer"),
        ("mobilenet.learning_rate=0.1", "'learning_rate' has no effect on recipe 'head'"),
        ("split.val=0.5", "must add up to 1, not 1.3"),
        ("preset=quik", "did you mean 'quick'"),
        ("only=resnet5", "'resnet5' is not a candidate"),
        ("clip-b16.refines=clop", "clip-b16 cannot refine 'clop'; did you mean 'clip'?"),
        ("budgets.bset=1h", "did you mean 'best'"),
        ("budget=soon", "not a duration"),
        ("filters=[blur]", "'blur' is not a filter"),
        ("group_pattern=(", "not a regular expression"),
        ("datasets.uvá.source=x", "'uvá' cannot be a name"),
        ("compute.spark_master=locl[1]", "is not a Spark master"),
        ("compute.feature_cache=/mnt/features", "s3://bucket/prefix"),
        ("compute.spark_conf.spark.hadoop.fs.s3a.secret.key=x", "is a credential"),
        ("version=2", "version 2 is not format 1"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_a_mistake_is_one_sentence_that_names_it(assignment, message):
    with pytest.raises(UserError, match=re.escape(message)) as caught:
        params.validate(changed(assignment))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"seed: 1\nseed: 2\n", "line 2: found duplicate key"),
        (b"datasets:\n\tg: 1\n", "indent with spaces"),
        ("seed: 1".encode("utf-16"), "not UTF-8"),
        (b"", "holds no settings"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(tmp_path, text, message):
    (tmp_path / "params.yaml").write_bytes(text)
    with pytest.raises(UserError, match=message):
        params.load_params(tmp_path / "params.yaml")


def test_changes_are_saved_with_the_comments_kept(tmp_path):
    document = changed(
        "rename.St. John=007", "seed=4", "filters=[{name: mean, size: 5}]", only="clip, dinov2", budget="5m"
    )
    (tmp_path / "params.yaml").write_bytes(b"\xef\xbb\xbf" + params.dump(document).replace("\n", "\r\n").encode())
    saved = params.load_params(tmp_path / "params.yaml")
    dataset = saved.datasets["g"]
    assert (saved.seed, saved.entrants("g"), dataset.budget) == (4, ["clip", "dinov2"], "5m")
    assert (dataset.rename, dataset.filters[0].size) == ({"St. John": "007"}, 5)
    assert "# The grape study" in params.dump(document)


def test_a_preset_replaces_an_earlier_only():
    document = changed(only="clip")
    params.apply(document, Changes(preset="quick"))
    assert params.validate(document).entrants("g") == ["mobilenet"]


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("5m", 300), ("5 Min", 300), ("1h30m", 5400), ("0.5h", 1800)]
)
def test_durations(text, seconds):
    assert schema.seconds(text) == seconds


def test_the_manual_names_every_setting():
    manual = (ROOT / "docs/settings.md").read_text()
    sections = (schema.Params, schema.Dataset, schema.Candidate, schema.Filter, schema.Split, schema.Balance)
    for section in (*sections, schema.Unsure, schema.Gate, schema.Compute, schema.Batch):
        assert [key for key in section.model_fields if not re.search(rf"[`.]{key}[`.]", manual)] == []


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (["rename.a=b"], ["rename.b=c"], {"a": "c", "b": "c"}),
        ([], ["rename.a=b", "rename.b=c"], {"a": "b", "b": "c"}),
        (["rename={a: b, b: c}"], ["rename.d=e"], {"a": "b", "b": "c", "d": "e"}),
        (["rename.a=b"], ["rename={a: b, b: c}"], {"a": "b", "b": "c"}),
    ],
)
def test_renaming_a_renamed_class_reaches_its_folder(first, second, expected):
    params.apply(document := changed(*first), Changes(assignments=second))
    assert params.validate(document).datasets["g"].rename == expected


LONG = {f"Grape leaf blight number {n} (Isariopsis leaf spot)": f"leaf blight {n}" for n in range(6)}


@pytest.mark.parametrize(
    "changes",
    [
        Changes(assignments=[f"rename={{{', '.join(f'{old}: {new}' for old, new in LONG.items())}}}"]),
        Changes(assignments=[f"rename.{old}={new}" for old, new in LONG.items()]),
        Changes(values={"rename": LONG, "classes": LONG}),
    ],
)
def test_names_with_spaces_survive_dvcs_rewriting_of_the_file(tmp_path, changes):
    from dvc.utils.serialize import modify_yaml

    params.apply(document := changed(), changes)
    (path := tmp_path / "params.yaml").write_text(params.dump(document))
    with modify_yaml(path) as settings:  # as `dvc exp run -S seed=1` does
        settings["seed"] = 1
    assert params.load_params(path).datasets["g"].rename == LONG


def test_a_space_that_is_none_is_named(tmp_path):
    (path := tmp_path / "params.yaml").write_text("seed: 0\nversion:\N{NO-BREAK SPACE}1\ndatasets: {}\n")
    with pytest.raises(UserError, match=r"line 2 has the character U\+00A0"):
        params.load_params(path)
