import pytest

from tests.jobs import examples_of, train
from vendimia.config.params import TEMPLATE, load_params
from vendimia.models.architectures import find

CANDIDATES = load_params(TEMPLATE).candidates
IMAGENET, HALF = (0.485, 0.456, 0.406), (0.5, 0.5, 0.5)
# Each network's own size and mean, and a smaller size that keeps this test short.
NETWORKS = {
    "googlenet": (224, IMAGENET, 64),
    "resnet50": (224, IMAGENET, 32),
    "grape-cnn": (256, IMAGENET, 256),
    "logo-cnn": (96, IMAGENET, 96),
    "inception-v3": (299, HALF, 80),
    "nasnet-large": (331, HALF, 43),
    "resnet50v2": (224, HALF, 32),
    "resnet101": (224, IMAGENET, 32),
}


@pytest.mark.parametrize("key", NETWORKS)
def test_each_network_of_the_studies_trains_saves_loads_and_predicts(trained, leaves, tmp_path, key):
    size, mean, small = NETWORKS[key]
    settings = CANDIDATES[key].model_dump(exclude_unset=True) | {"size": small, "batch_size": 3, "epochs": 2}
    architecture = find(settings["architecture"])
    assert (CANDIDATES[key].size or architecture.size, tuple(architecture.mean)) == (size, mean)
    if settings["recipe"] == "finetune":
        settings |= {"pretrained": False, "frozen_epochs": min(1, CANDIDATES[key].frozen_epochs)}
    few = list({(e.label, e.split): e for e in examples_of(trained)}.values())
    model = train(trained, tmp_path, examples=few, **{**settings, "oversample": False})
    [prediction] = model.predict(leaves / "rot/leaf-0000.jpg")
    assert list(prediction.probabilities) == ["healthy", "mildew", "rot"]
    assert sum(prediction.probabilities.values()) == pytest.approx(1)
    assert model.bundle.tuned or not model.bundle.is_frozen


def test_every_candidate_of_the_template_names_a_real_architecture():
    for candidate in CANDIDATES.values():
        assert bool(find(candidate.architecture).download) == candidate.starts_pretrained
