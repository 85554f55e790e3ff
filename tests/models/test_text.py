import pytest
import torch

from vendimia.models import text


@pytest.mark.parametrize(("width", "heads"), [(768, 12), (1024, 16), (1152, 16)], ids=["B", "L", "SO400M"])
def test_each_of_siglips_text_towers_gets_its_number_of_heads(width, heads):
    tensors = {}
    for key, value in torch.nn.TransformerEncoderLayer(width, heads, 8, device="meta").state_dict().items():
        name, _, rest = key.partition(".")
        tensors[f"transformer.resblocks.0.{text._LAYER_NAMES[name]}.{rest}"] = value
    assert text._layer(tensors, 0).self_attn.num_heads == heads
