"""SigLIP's text tower, read from OpenCLIP's file. It puts a phrase in the space of the picture tower's features."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import nn

from vendimia import progress
from vendimia.models.spec import VOCABULARY

# The weights do not show how many heads a layer has. Each is 64 wide in SigLIP's towers, but for SO400M's.
_HEAD_WIDTH, _HEADS_BY_WIDTH = 64, {1152: 16}
_LAYER_NAMES = {"self_attn": "attn", "linear1": "mlp.c_fc", "linear2": "mlp.c_proj", "norm1": "ln_1", "norm2": "ln_2"}


def embed(phrases: Sequence[str], weights: Path, tokenizer: Path) -> NDArray:
    """Unit vectors, (N, D). Each phrase runs alone, so that the others cannot change its rounding."""
    encoder = Tokenizer.from_file(str(tokenizer)).compile()
    with safe_open(weights, "pt") as stored, torch.no_grad():
        keys = [key for key in stored.keys() if key.startswith("text.") and key != VOCABULARY]  # noqa: SIM118
        tensors = {key.removeprefix("text."): stored.get_tensor(key).float() for key in keys}
        vocabulary, positions = stored.get_slice(VOCABULARY), tensors["positional_embedding"]
        layers = nn.Sequential(*(_layer(tensors, n) for n in range(sum(key.endswith("ln_1.bias") for key in keys))))
        vectors = []
        for phrase in progress.track(phrases, "Reading the names", len(phrases)):
            *words, end = encoder.encode(phrase.lower()).ids
            ids = [*words[: len(positions) - 1], end, *[0] * len(positions)][: len(positions)]
            last = layers((torch.cat([vocabulary[n : n + 1] for n in ids]) + positions)[None])[0, -1]
            last = nn.functional.layer_norm(
                last, last.shape, tensors["ln_final.weight"], tensors["ln_final.bias"], 1e-6
            )
            vectors.append(
                nn.functional.linear(last, tensors["text_projection.weight"], tensors["text_projection.bias"])
            )
    return np.array(nn.functional.normalize(torch.stack(vectors)).numpy())


def _layer(tensors: dict[str, torch.Tensor], number: int) -> nn.Module:
    prefix = f"transformer.resblocks.{number}."
    hidden, width = tensors[f"{prefix}mlp.c_fc.weight"].shape
    heads = _HEADS_BY_WIDTH.get(width, width // _HEAD_WIDTH)
    layer = nn.TransformerEncoderLayer(
        width, heads, hidden, 0, _gelu, 1e-6, batch_first=True, norm_first=True, device="meta"
    )
    parts = {key: key.partition(".") for key in layer.state_dict()}
    state = {key: tensors[f"{prefix}{_LAYER_NAMES[name]}.{rest}"] for key, (name, _, rest) in parts.items()}
    layer.load_state_dict(state, assign=True)
    return layer.eval()


def _gelu(values: torch.Tensor) -> torch.Tensor:
    """Not nn.GELU, which the layer's fast path would replace with the exact function."""
    return nn.functional.gelu(values, approximate="tanh")
