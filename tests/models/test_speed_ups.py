"""What makes a backbone faster must leave its features as they were."""

import numpy as np
import pytest
import timm
import torch
from torch import nn

from vendimia.config.schema import Candidate
from vendimia.errors import UserError
from vendimia.models import graphs, networks, quantising
from vendimia.models.engine import open_session
from vendimia.training.weights import spec_of


def test_the_last_block_on_the_class_token_alone_gives_the_whole_networks_features():
    ours = networks.build(spec_of(Candidate(architecture="test_vit", size=64)))
    whole = timm.create_model("test_vit", img_size=64, num_classes=0).eval()
    whole.load_state_dict(ours.state_dict())
    pictures = torch.randn(2, 3, 64, 64)
    assert torch.allclose(ours(pictures), whole(pictures), atol=1e-5)
    assert ours.forward_features(pictures).shape[1] == 1


def test_in_8_bits_one_huge_token_does_not_drown_the_others():
    torch.manual_seed(0)
    network, tokens = nn.Sequential(nn.Linear(64, 16)), torch.randn(1, 10, 64)
    tokens[0, 0] *= 1000
    expected = network(tokens).detach().numpy()
    quantising.quantise(network, network)
    graph = graphs.to_onnx(network, {"x": tokens}, ["y"])
    assert b"MatMulInteger" in graph
    found = open_session(graph).run(None, {"x": tokens.numpy()})[0]
    assert np.abs(found - expected)[0, 1:].max() < 0.05 * expected[0, 1:].std()


@pytest.mark.parametrize(
    ("architecture", "pooling"), [("test_vit", "stages"), ("logo-cnn", "stages"), ("resnet10t", "both")]
)
def test_a_pooling_that_the_network_cannot_do_is_refused(architecture, pooling):
    with pytest.raises(UserError, match=f"'pooling: {pooling}' needs"):
        networks.build(spec_of(Candidate(architecture=architecture, pooling=pooling, pretrained=False)))
