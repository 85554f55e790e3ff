"""Ways to pool a backbone's feature maps into one vector. Each changes the network in place, and none adds weights."""

from collections.abc import Callable

import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from vendimia.errors import UserError


def _own(network: nn.Module, name: str) -> None:
    """Where only the class token is read, the last block's dense layers need not see the patches."""
    if not isinstance(network, VisionTransformer) or network.global_pool != "token":
        return
    if type(block := network.blocks[-1]) is Block:

        def forward(tokens: torch.Tensor) -> torch.Tensor:
            token = (tokens + block.drop_path1(block.ls1(block.attn(block.norm1(tokens)))))[:, :1]
            return token + block.drop_path2(block.ls2(block.mlp(block.norm2(token))))

        block.forward = forward


def _both(network: nn.Module, name: str) -> None:
    """The class token and the mean of the patch tokens, which keeps more texture."""
    if not isinstance(network, VisionTransformer) or network.global_pool != "token":
        raise UserError(f"'pooling: both' needs a vision transformer with a class token, not {name}.")
    patches = slice(network.num_prefix_tokens, None)
    network.pool = lambda tokens: torch.cat([tokens[:, 0], tokens[:, patches].mean(1)], 1)


def _stages(network: nn.Module, name: str) -> None:
    """The pooled output, with each earlier stage's mean, deviation and maximum, which keep colour and texture."""
    if isinstance(network, VisionTransformer) or not hasattr(network, "forward_intermediates"):
        raise UserError(f"'pooling: stages' needs a timm network that is built in stages, not {name}.")

    def forward(pictures: torch.Tensor) -> torch.Tensor:
        last, maps = network.forward_intermediates(pictures)
        parts = [network.forward_head(last, pre_logits=True)]
        for values in maps[:-1]:
            mean = values.mean((2, 3), keepdim=True)
            spread = ((values - mean).square().mean((2, 3)) + 1e-6).sqrt()
            parts += [mean.flatten(1), spread, values.amax((2, 3))]
        return torch.cat(parts, 1)

    network.forward = forward


def _layers(network: nn.Module, name: str) -> None:
    """The pooled output, then the mean patch after a third of the blocks and after two thirds, which keep texture."""
    if not isinstance(network, VisionTransformer) or len(network.blocks) < 3:
        raise UserError(f"'pooling: layers' needs a vision transformer of at least three blocks, not {name}.")
    blocks = [len(network.blocks) * thirds // 3 - 1 for thirds in (1, 2)]

    def forward(pictures: torch.Tensor) -> torch.Tensor:
        last, earlier = network.forward_intermediates(pictures, indices=blocks, output_fmt="NLC")
        means = (nn.functional.layer_norm(patches, [network.embed_dim]).mean(1) for patches in earlier)
        return torch.cat([network.forward_head(last, pre_logits=True), *means], 1)

    network.forward = forward


POOLINGS: dict[str, Callable[[nn.Module, str], None]] = {
    "own": _own,
    "both": _both,
    "stages": _stages,
    "layers": _layers,
}
