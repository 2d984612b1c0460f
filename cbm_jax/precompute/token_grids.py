"""A backbone's view of each part of a photo: a grid of tokens, from a transformer or a CNN."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from cbm_jax.errors import CbmError, argument
from cbm_jax.precompute.backbones import Backbone, pooled_output, stretching
from cbm_jax.precompute.inference import infer
from cbm_jax.precompute.specs import TokenShape

_LARGEST_DEFAULT_GRID = 16
_EARLY_SHARE = 0.2  # of a token's features

# Each layer's output, as images × channels × rows × columns, and the pooled features.
_Layers = tuple[list[torch.Tensor], torch.Tensor]


class TokenBackbone:
    """Gives each photo a grid of tokens that covers all of it.

    A token joins two layers. The last one knows which part of an object it is looking at, but has
    largely forgotten colour and texture. Those come from the layer at a quarter of the depth.
    """

    def __init__(self, backbone: Backbone, shape: TokenShape) -> None:
        self._backbone, self._shape, self.model = backbone, shape, backbone.model
        self.origin = backbone.origin | {"frame": "whole"}
        self.origin_of_features = backbone.origin
        self.prepare = stretching(backbone.prepare)

    def embed(self, prepared: Sequence[torch.Tensor]) -> np.ndarray:
        """Images × grid rows × grid columns × features, in float16."""
        return self.embed_and_pool(prepared)[0]

    def embed_and_pool(self, prepared: Sequence[torch.Tensor]) -> list[np.ndarray]:
        """From one pass: the tokens, and the backbone's own features of the same pictures."""

        def both(pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            layers, pooled = self._layers(pixels)
            return self._tokens(layers), pooled.flatten(1).float()

        return infer(both, prepared, self._backbone.device)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._tokens(self._layers(pixels)[0])

    def _tokens(self, layers: list[torch.Tensor]) -> torch.Tensor:
        early, last = layers[(len(layers) - 1) // 4], layers[-1]
        grid, widths = self._grid(last), self._widths(early, last)
        parts = [
            _pooled(layer, grid, width) for layer, width in zip((early, last), widths, strict=True)
        ]
        return torch.cat(parts, dim=-1).half()

    def _layers(self, pixels: torch.Tensor) -> _Layers:
        try:
            return _LAYERS[self._backbone.library](self._backbone.model, pixels)
        except (AttributeError, TypeError, NotImplementedError) as error:
            raise CbmError(
                f"{self.origin['model']} does not give its layers' feature maps ({error}). "
                "Choose a vision transformer or a convolutional network as the backbone."
            ) from error

    def _grid(self, last: torch.Tensor) -> tuple[int, int]:
        rows, columns = last.shape[2:]
        if self._shape.grid is None:
            return min(rows, _LARGEST_DEFAULT_GRID), min(columns, _LARGEST_DEFAULT_GRID)
        if self._shape.grid > min(rows, columns):
            raise CbmError(
                f"{self.origin['model']} has {rows} × {columns} tokens, too few for a grid of "
                f"{self._shape.grid}. Lower {argument('embed.token_grid')}, or leave it out."
            )
        return self._shape.grid, self._shape.grid

    def _widths(self, early: torch.Tensor, last: torch.Tensor) -> tuple[int, int]:
        """How many of a token's features come from each of the two layers."""
        full = min(early.shape[1], math.ceil(last.shape[1] / 4)), last.shape[1]
        if (width := self._shape.width) is None:
            return full
        if width > sum(full):
            raise CbmError(
                f"The tokens of {self.origin['model']} have {sum(full)} features, fewer than "
                f"{width}. Lower {argument('embed.token_width')}, or leave it out."
            )
        from_early = min(full[0], math.ceil(_EARLY_SHARE * width))
        return from_early, width - from_early


def _pooled(layer: torch.Tensor, grid: tuple[int, int], width: int) -> torch.Tensor:
    """Normalise each token, then average neighbouring tokens and neighbouring channels."""
    tokens = functional.layer_norm(layer.float().permute(0, 2, 3, 1), layer.shape[1:2])
    return functional.adaptive_avg_pool3d(tokens[:, None], (*grid, width))[:, 0]


def _timm_layers(model: Any, pixels: torch.Tensor) -> _Layers:
    last, layers = model.forward_intermediates(pixels, output_fmt="NCHW")
    return layers, model.forward_head(last)


def _open_clip_layers(model: Any, pixels: torch.Tensor) -> _Layers:
    output = model.forward_intermediates(pixels, output_fmt="NCHW")
    return output["image_intermediates"], output["image_features"]


def _pytorchcv_layers(model: Any, pixels: torch.Tensor) -> _Layers:
    layers = [pixels]
    for stage in model.features:
        layers.append(stage(layers[-1]))
    return [layer for layer in layers[1:] if layer.ndim == 4 and layer.shape[-1] > 1], layers[-1]


def _transformers_layers(model: Any, pixels: torch.Tensor) -> _Layers:
    output, size = model(pixel_values=pixels, output_hidden_states=True), pixels.shape[2:]
    layers = [each if each.ndim == 4 else _as_grid(each, *size) for each in output.hidden_states]
    return layers, pooled_output(output)


def _as_grid(sequence: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """A transformer's patch tokens, which follow its few class and register tokens."""
    rows = math.isqrt(sequence.shape[1] * height // width)
    columns = rows * width // height
    return sequence[:, -rows * columns :].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


_LAYERS: dict[str, Callable[[Any, torch.Tensor], _Layers]] = {
    "open_clip": _open_clip_layers,
    "pytorchcv": _pytorchcv_layers,
    "timm": _timm_layers,
    "transformers": _transformers_layers,
}
