"""A backbone's view of each part of a photo: a grid of tokens, from a transformer or a CNN."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from cbm_jax.errors import CbmError, argument
from cbm_jax.precompute.backbones import Backbone
from cbm_jax.precompute.specs import TokenShape

_LARGEST_DEFAULT_GRID = 16
_EARLY_SHARE = 0.2  # of a token's features


class TokenBackbone:
    """Gives each photo a grid of tokens that covers all of it.

    A token joins two layers. The last one knows which part of an object it is looking at, but has
    largely forgotten colour and texture. Those come from the layer at a quarter of the depth.
    """

    def __init__(self, backbone: Backbone, shape: TokenShape) -> None:
        self._backbone, self._shape, self.model = backbone, shape, backbone.model
        self.origin = backbone.origin | {"frame": "whole"}
        # Each library crops the photo's centre in its own way, so its transform cannot be used.
        # What it does to black and to white gives its input size and its normalisation.
        black, white = (backbone.prepare(Image.new("RGB", (64, 64), c)) for c in ("black", "white"))
        self._black, self._span = black, white - black

    def prepare(self, image: Image.Image) -> torch.Tensor:
        """The whole photo, stretched to the backbone's input size and normalised."""
        height, width = self._black.shape[1:]
        pixels = np.array(image.resize((width, height), Image.Resampling.BICUBIC))
        return self._black + self._span * torch.from_numpy(pixels).permute(2, 0, 1) / 255

    @torch.inference_mode()
    def embed(self, prepared: Sequence[torch.Tensor]) -> np.ndarray:
        """Images × grid rows × grid columns × features, in float16."""
        return self.forward(torch.stack(list(prepared)).to(self._backbone.device)).cpu().numpy()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        layers = self._layers(pixels)
        early, last = layers[(len(layers) - 1) // 4], layers[-1]
        grid, widths = self._grid(last), self._widths(early, last)
        parts = [
            _pooled(layer, grid, width) for layer, width in zip((early, last), widths, strict=True)
        ]
        return torch.cat(parts, dim=-1).half()

    def _layers(self, pixels: torch.Tensor) -> list[torch.Tensor]:
        """Each layer's output, as images × channels × rows × columns."""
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


def _timm_layers(model: Any, pixels: torch.Tensor) -> list[torch.Tensor]:
    return model.forward_intermediates(pixels, output_fmt="NCHW", intermediates_only=True)


def _open_clip_layers(model: Any, pixels: torch.Tensor) -> list[torch.Tensor]:
    return _timm_layers(model, pixels)["image_intermediates"]  # type: ignore[call-overload]


def _pytorchcv_layers(model: Any, pixels: torch.Tensor) -> list[torch.Tensor]:
    layers = [pixels]
    for stage in model.features:
        layers.append(stage(layers[-1]))
    return [layer for layer in layers[1:] if layer.ndim == 4 and layer.shape[-1] > 1]


def _transformers_layers(model: Any, pixels: torch.Tensor) -> list[torch.Tensor]:
    layers = model(pixel_values=pixels, output_hidden_states=True).hidden_states
    return [layer if layer.ndim == 4 else _as_grid(layer, *pixels.shape[2:]) for layer in layers]


def _as_grid(sequence: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """A transformer's patch tokens, which follow its few class and register tokens."""
    rows = math.isqrt(sequence.shape[1] * height // width)
    columns = rows * width // height
    return sequence[:, -rows * columns :].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


_LAYERS: dict[str, Callable[[Any, torch.Tensor], list[torch.Tensor]]] = {
    "open_clip": _open_clip_layers,
    "pytorchcv": _pytorchcv_layers,
    "timm": _timm_layers,
    "transformers": _transformers_layers,
}
