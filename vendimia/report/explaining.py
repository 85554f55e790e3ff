"""Where a model looked. Mostly Grad-CAM, on the last layer whose positions still bear on the answer."""

import math
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from timm.models import VisionTransformer
from torch import nn

from vendimia.images.preprocess import Pixels
from vendimia.models import networks
from vendimia.models.bundle import Bundle
from vendimia.models.engine import WEIGHTS
from vendimia.models.head import Head


class Explainer:
    def __init__(self, bundle: Bundle) -> None:
        spec = bundle.card.backbone
        self._backbone = networks.restore(spec, bundle.read(WEIGHTS), bundle.tuned).requires_grad_(False)
        self._normalise, self._head = networks.Normalise(spec), partial(Head.read(bundle.tensors, torch), xp=torch)
        self._outputs: list[tuple[nn.Module, torch.Tensor]] = []
        backbone = self._backbone
        self._is_transformer = isinstance(backbone, VisionTransformer) and backbone.global_pool == "token"
        for layer in (backbone.blocks[-1].norm1, backbone.norm) if self._is_transformer else backbone.modules():
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d | nn.LayerNorm):
                layer.register_forward_hook(self._keep)

    def _keep(self, layer: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
        self._outputs.append((layer, output))
        return output.clone()  # the next layer may work in place

    def heat(self, pixels: Pixels, target: int) -> NDArray:
        """Shape (rows, columns), from 0 to 1: how much each position raised that class's logit above the mean."""
        self._outputs, inputs = [], self._normalise(torch.from_numpy(pixels[None]))
        pools_by_attention = isinstance(self._backbone, VisionTransformer) and self._backbone.global_pool == "map"
        grid = self._patch_scores(inputs, target) if pools_by_attention else self._grad_cam(inputs, target)
        return np.clip(grid, 0, None) / max(np.max(grid), 1e-12)

    def _patch_scores(self, inputs: torch.Tensor, target: int) -> NDArray:
        """Each patch is classified alone. Gradients would only show the few tokens that gather the whole picture."""
        patches = self._backbone.forward_features(inputs)[0, self._backbone.num_prefix_tokens :]
        pooled = self._backbone.attn_pool(patches[:, None])
        earlier = self._backbone(inputs)[:, pooled.shape[1] :]  # of `pooling: layers`, which stay the whole picture's
        logits = self._head(torch.cat([pooled, earlier.expand(len(pooled), -1)], 1))[0]
        scores = (logits[:, target] - logits.mean(1)).numpy()
        return (scores - np.median(scores)).reshape(self._backbone.patch_embed.grid_size)

    def _grad_cam(self, inputs: torch.Tensor, target: int) -> NDArray:
        logits = self._head(self._backbone(inputs.requires_grad_()))[0][0]
        score = logits[target] - logits.mean()
        grids = (
            grid for layer, output in reversed(self._outputs) if (grid := _evidence(score, layer, output)) is not None
        )
        # The class token reads the patches in the last block; their mean, if it is pooled too, after it.
        blank: NDArray = np.zeros((1, 1), np.float32)
        return sum(grids, blank) if self._is_transformer else next(grids, blank)


def _evidence(score: torch.Tensor, layer: nn.Module, output: torch.Tensor) -> NDArray | None:
    """Gradient times activation at each place, or None if no place of this layer bears on the score."""
    if (values := _as_grid(layer, output.detach())) is None:
        return None
    [gradient] = torch.autograd.grad(score, output, retain_graph=True, allow_unused=True)
    if gradient is None or (gradients := _as_grid(layer, gradient)) is None or not gradients.any():
        return None
    return (values * gradients).sum(-1).numpy()


def _as_grid(layer: nn.Module, output: torch.Tensor) -> torch.Tensor | None:
    """As (rows, columns, channels), or None if the output has no places."""
    if output.ndim == 3:  # tokens: the patches come last
        side = math.isqrt(output.shape[1])
        grid = output[0, -side * side :].reshape(side, side, -1)
    elif output.ndim == 4:
        channels_last = isinstance(layer, nn.LayerNorm) and output.shape[1] == output.shape[2]
        grid = output[0] if channels_last else output[0].permute(1, 2, 0)
    else:
        return None
    return grid if grid.shape[0] == grid.shape[1] > 1 else None
