import socket
from dataclasses import replace

import pytest
import safetensors.torch
import timm
import torch
import torchvision

from tests.bench import TINY, command, run_here
from tests.jobs import SCRATCH, examples_of, make_job, train
from vendimia.config.schema import Candidate, Filter
from vendimia.data.records import SourceFile
from vendimia.errors import TransientError, UserError
from vendimia.evaluation.metrics import Outcome
from vendimia.layout import Workspace
from vendimia.models import networks
from vendimia.models.engine import Engine
from vendimia.report.gallery import suspects
from vendimia.tables import read_rows
from vendimia.training import pretrained, weights

FROZEN = {"architecture": "logo-cnn", "pretrained": False, "size": 32}
VIT = {"architecture": "test_vit", "pretrained": False, "size": 64}
TUNED = {"recipe": "finetune", "views": 1, "epochs": 2, "frozen_epochs": 1}
TUNED_VIT = {**VIT, **TUNED, "architecture": "vit_tiny_patch16_224", "size": 32}
RECIPES = {
    "kernel": FROZEN,
    "linear": {**FROZEN, "head": "linear", "views": 1, "size": 96},
    "hidden": {**FROZEN, "head": "hidden", "epochs": 3},
    "scratch": SCRATCH,
    "filtered": {**SCRATCH, "filters": [Filter(name="gaussian-noise"), Filter(name="sobel")]},
    "int8": {**VIT, "precision": "int8", "pooling": "both"},
    "layers": {**VIT, "pooling": "layers", "members": {"partner": FROZEN}},
    "tuned-transformer": {**TUNED_VIT, "unfreeze": 7},
    "stages": {**FROZEN, "architecture": "resnet10t", "pooling": "stages", "fit": "crop", "views": 1},
    "tuned-int8-kernel": {**TUNED_VIT, "precision": "int8", "head": "kernel", "unfreeze": 4},
    "tuned-cnn": {**FROZEN, **TUNED, "architecture": "resnet10t", "unfreeze": 4},
}


def outcomes(folder):
    return read_rows(folder / "out/outcomes.parquet", Outcome)


@pytest.mark.parametrize("recipe", RECIPES)
def test_predict_on_the_files_gives_what_training_reported(trained, leaves, tmp_path, recipe):
    model = train(trained, tmp_path, **RECIPES[recipe])
    files = {row.hash: leaves / row.file for row in read_rows(trained.dataset("leaves").manifest, SourceFile)}
    reported = [each for each in outcomes(tmp_path) if each.split != "train"]
    predicted = model.predict([files[each.hash] for each in reported])
    assert [(p.label, p.status == "unsure") for p in predicted] == [(o.predicted, o.unsure) for o in reported]
    assert [p.confidence for p in predicted] == pytest.approx([o.confidence for o in reported], abs=1e-5)


def test_no_picture_passes_a_frozen_backbone_twice_and_the_cache_changes_nothing(trained, tmp_path, monkeypatch):
    cold = train(trained, tmp_path / "cold", **FROZEN).bundle.identity
    examples, passed = examples_of(trained), []
    train(trained, tmp_path, **FROZEN, examples=examples[5:])
    run_trunk = Engine.run_trunk
    monkeypatch.setattr(Engine, "run_trunk", lambda self, pixels: passed.append(1) or run_trunk(self, pixels))
    monkeypatch.setattr("vendimia.training.job._seconds", lambda network: 1)  # it times a few pictures
    assert train(trained, tmp_path, **FROZEN).bundle.identity == cold
    assert len(passed) == 5


@pytest.mark.parametrize("recipe", ["kernel", "scratch"])
def test_the_test_split_has_no_say_in_the_model(trained, tmp_path, recipe):
    relabelled = [replace(e, label="rot") if e.split == "test" else e for e in examples_of(trained)]
    first = train(trained, tmp_path / "a", **RECIPES[recipe])
    second = train(trained, tmp_path / "b", **RECIPES[recipe], examples=relabelled)
    assert first.bundle.identity == second.bundle.identity


def test_a_class_missing_from_validation_keeps_its_index(trained, tmp_path):
    examples = [e for e in examples_of(trained) if (e.label, e.split) != ("mildew", "val")]
    model = train(trained, tmp_path, **FROZEN, examples=examples)
    assert model.classes == ["healthy", "mildew", "rot"]
    mildew = [each.is_right for each in outcomes(tmp_path) if (each.split, each.label) == ("train", "mildew")]
    assert sum(mildew) > 0.7 * len(mildew)


def test_a_flipped_label_is_the_first_suspect(trained, tmp_path):
    examples = examples_of(trained)
    index = next(n for n, e in enumerate(examples) if (e.label, e.split) == ("mildew", "train"))
    examples[index] = replace(examples[index], label="rot")
    train(trained, tmp_path, **FROZEN, examples=examples)
    first = suspects(outcomes(tmp_path))[0]
    assert (first.hash, first.audit_label) == (examples[index].hash, "mildew")


def test_new_pictures_add_a_file_of_centres_and_leave_the_model_as_a_fresh_workspace_makes_it(
    trained, leaves, tmp_path
):
    manifest = read_rows(trained.dataset("leaves").manifest, SourceFile)
    lines = [f"{leaves / row.file},{row.label},{row.split}\n" for row in sorted(manifest, key=lambda row: row.split)]
    late = [line for line in lines if line.endswith("train\n")][::10]

    def run(name, kept):
        (tmp_path / "labels.csv").write_text("file,label,split\n" + "".join(kept))
        run_here(workspace := Workspace.at(tmp_path / name), *TINY, source=str(tmp_path / "labels.csv"), only="tiny")
        return {path.name: path.read_bytes() for path in workspace.dataset("labels").model.iterdir()}

    before = run("grown", [line for line in lines if line not in late])
    after, fresh = run("grown", lines), run("fresh", lines)
    assert {name for name in before if before[name] != after[name]} == {"bundle.json", "head.safetensors"}
    [added] = after.keys() - before.keys()
    assert len(safetensors.torch.load(after[added])["values"]) == len(late)
    assert after["bundle.json"] == fresh["bundle.json"]


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_weights_come_from_a_local_file(trained, tmp_path, suffix):
    state = timm.create_model("resnet10t", num_classes=7).state_dict()
    (safetensors.torch.save_file if suffix == ".safetensors" else torch.save)(state, tmp_path / f"own{suffix}")
    job = make_job(trained, tmp_path, architecture="resnet10t", weights=f"own{suffix}", size=32)
    assert torch.equal(
        networks.restore(job.spec, job.start.path()).layer4[0].conv1.weight, state["layer4.0.conv1.weight"]
    )


def test_weights_that_cannot_be_loaded_are_an_error_and_never_a_random_start(trained, tmp_path):
    safetensors.torch.save_file({"other": torch.ones(1)}, tmp_path / "wrong.safetensors")
    torch.save({"conv1.0.weight": Filter(name="mean")}, tmp_path / "pickled.pth")
    for name in ("wrong.safetensors", "pickled.pth"):
        with pytest.raises(UserError, match="does not hold weights for resnet10t"):
            make_job(trained, tmp_path, architecture="resnet10t", weights=name)
    with pytest.raises(TransientError, match="could not be downloaded"):  # the tests are offline
        make_job(trained, tmp_path, architecture="test_resnet.r160_in1k")
    with pytest.raises(UserError, match="did you mean 'resnet50'"):
        make_job(trained, tmp_path, architecture="resnet5O")


def test_a_stalled_download_of_weights_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(pretrained, "TIMEOUT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/resnet18.pth"
        monkeypatch.setattr(torchvision.models.ResNet18_Weights.DEFAULT.value, "url", url)
        with pytest.raises(TransientError, match=r"could not be downloaded .*timed out"):
            weights.starting_weights(Candidate(architecture="torchvision:resnet18", size=32), 0, tmp_path, tmp_path)
    assert socket.getdefaulttimeout() is None


def test_googlenet_loads_torchvisions_weights_with_their_input_transform(trained, tmp_path, monkeypatch):
    published = torchvision.models.googlenet(aux_logits=True, transform_input=True, init_weights=False).eval()
    name = torchvision.models.GoogLeNet_Weights.DEFAULT.url.rpartition("/")[2]
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(published.state_dict(), tmp_path / "hub/checkpoints" / name)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    job = make_job(trained, tmp_path, architecture="torchvision:googlenet")
    ours, batch = networks.restore(job.spec, job.start.path()), torch.randn(2, 3, 224, 224)
    assert torch.equal(published.fc(ours(batch)), published(batch))
    assert ours.transform_input
    assert ours.train()(batch).shape == (2, 1024)


def test_training_and_prediction_import_no_orchestration():
    modules = "vendimia.stages.training, vendimia.stages.remote, vendimia.models.export"
    loaded = command("python", "-c", f"import sys, {modules}; print(*sys.modules)").stdout.split()
    assert not {"prefect", "pyspark", "dvc"} & set(loaded)
