"""Frozen image backbones from timm, transformers, open_clip and pytorchcv."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from cbm_jax.errors import CbmError, argument
from cbm_jax.extras import needs_extra
from cbm_jax.precompute.inference import has_batch_norm, infer
from cbm_jax.precompute.loading import (
    describe,
    from_transformers,
    loading,
    pick_device,
    ready,
)
from cbm_jax.precompute.specs import BackboneSpec

Prepare = Callable[[Image.Image], torch.Tensor]


class _Parts(NamedTuple):
    model: torch.nn.Module
    forward: Callable[[torch.Tensor], torch.Tensor]
    prepare: Prepare
    preprocessing: Any
    projection: Callable[[torch.Tensor], torch.Tensor] | None = None  # CLIP's last layer


class Backbone:
    """Pooled features from just before a model's last linear layer."""

    def __init__(self, spec: BackboneSpec, device: str | None = None) -> None:
        library, model = spec.parse()
        self.device = pick_device(device)
        way_out = f"give local weights with {argument('checkpoint')}"
        with loading("backbone", spec.name, way_out):
            parts = _LOADERS[library](model, spec.checkpoint)
        self.origin = describe(f"{library}:{model}", parts.model, parts.preprocessing)
        self.origin |= {"checkpoint": spec.checkpoint_path, **spec.options}
        self.prepare = stretching(parts.prepare) if spec.stretched else parts.prepare
        self.library, self.model = library, parts.model
        self._forward, self._projection = parts.forward, parts.projection
        self._is_projected = spec.projected
        self.has_batch_norm_on_cpu = self.device.type == "cpu" and has_batch_norm(parts.model)
        ready(parts.model, self.device)

    def embed(self, prepared: Sequence[torch.Tensor]) -> np.ndarray:
        """One row of features for each image that `prepare` has been through."""
        return infer(lambda pixels: [self.forward(pixels)], prepared, self.device)[0]

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features = self._forward(pixels).flatten(1).float()
        if not self._is_projected:
            return features
        assert self._projection is not None
        return self._projection(features.cpu())  # which was taken out of the model, and so is there

    @torch.inference_mode()
    def project(self, features: np.ndarray) -> np.ndarray:
        """CLIP's embeddings, from the features before its last projection."""
        assert self._projection is not None
        return self._projection(torch.tensor(features)).numpy()


def stretching(prepare: Prepare) -> Prepare:
    """As `prepare`, but of the whole photo, stretched to the input's size.

    Each library crops the photo's centre in its own way, so its transform cannot be used. What it
    does to black and to white gives its input size and its normalisation.
    """
    black, white = (prepare(Image.new("RGB", (64, 64), colour)) for colour in ("black", "white"))
    height, width = black.shape[1:]

    def stretched(image: Image.Image) -> torch.Tensor:
        pixels = np.array(image.resize((width, height), Image.Resampling.BICUBIC))
        return black + (white - black) * torch.from_numpy(pixels).permute(2, 0, 1) / 255

    return stretched


def pooled_output(output: Any) -> torch.Tensor:
    """Of a model of transformers: its pooler's output, or else its class token."""
    pooled = getattr(output, "pooler_output", None)
    return output.last_hidden_state[:, 0] if pooled is None else pooled


def _timm(name: str, checkpoint: Path | None) -> _Parts:
    import timm

    model = timm.create_model(name, pretrained=checkpoint is None, num_classes=0)
    if checkpoint is not None:
        _load_weights(model, checkpoint)
    config = timm.data.resolve_model_data_config(model)
    transform = timm.data.create_transform(**config)
    return _Parts(model, model, transform, json.loads(json.dumps(config)))


def _transformers(name: str, checkpoint: Path | None) -> _Parts:
    from transformers import AutoImageProcessor, AutoModel

    source = name if checkpoint is None else str(checkpoint)
    model, has_pooler = from_transformers(AutoModel, source, unused=("pooler.",))
    model = getattr(model, "vision_model", model)
    if not has_pooler:  # a classifier's checkpoint, whose head reads the class token
        model.pooler = None
    processor = AutoImageProcessor.from_pretrained(source)

    def forward(pixels: torch.Tensor) -> torch.Tensor:
        return pooled_output(model(pixel_values=pixels))

    def prepare(image: Image.Image) -> torch.Tensor:
        return processor(images=image, return_tensors="pt")["pixel_values"][0]

    return _Parts(model, forward, prepare, json.loads(processor.to_json_string()))


def load_open_clip(name: str, checkpoint: Path | None) -> tuple[Any, Any, str]:
    """The model, its transform of images, and the name of its architecture."""
    import open_clip

    architecture, _, tag = (name, "", "") if ":" in name else name.partition("/")
    if not (tag or checkpoint or ":" in name):
        raise CbmError(
            f"open_clip:{name} names no weights. Add their tag, as in "
            f"open_clip:RN50-quickgelu/openai, or give {argument('checkpoint')}."
        )
    if ":" in name and checkpoint is not None:
        raise CbmError(
            f"open_clip:{name} brings its own weights. Leave out {argument('checkpoint')}."
        )
    published = open_clip.get_pretrained_cfg(architecture, tag) if tag else {}
    # Unlike `create_model`, this raises when it finds no weights. The tag's activation and
    # preprocessing are passed on, as open_clip would drop them for a local file.
    clip, transform = open_clip.create_model_from_pretrained(
        architecture,
        pretrained=str(checkpoint) if checkpoint else tag or None,
        force_quick_gelu=published.get("quick_gelu", False),
        **{f"image_{key}": published.get(key) for key in ("mean", "std", "interpolation")},
        image_resize_mode=published.get("resize_mode"),
    )
    return clip, transform, architecture


def _open_clip(name: str, checkpoint: Path | None) -> _Parts:
    clip, transform, _ = load_open_clip(name, checkpoint)
    visual = clip.visual
    if hasattr(visual, "attnpool"):
        projection, visual.attnpool.c_proj = visual.attnpool.c_proj, torch.nn.Identity()
    elif hasattr(visual, "trunk"):
        projection, visual.head = visual.head.eval(), torch.nn.Identity()
    else:
        projection, visual.proj = partial(torch.matmul, other=visual.proj), None
    preprocessing = json.loads(json.dumps(visual.preprocess_cfg))
    return _Parts(visual, visual, transform, preprocessing, projection)


def _pytorchcv(name: str, checkpoint: Path | None) -> _Parts:
    with needs_extra("cub", f"pytorchcv:{name}"):
        from pytorchcv.model_provider import get_model
    from timm.data import create_transform

    model = get_model(name, pretrained=checkpoint is None)
    model.output = torch.nn.Identity()
    if checkpoint is not None:
        _load_weights(model, checkpoint)
    config = {"input_size": model.in_size[0], "crop_pct": 0.875, "interpolation": "bilinear"}
    return _Parts(model, model, create_transform(**config), config)


def _load_weights(model: torch.nn.Module, checkpoint: Path) -> None:
    """Fill every tensor of `model`. The file may also hold a classifier, of any size."""
    from timm.models import load_state_dict

    weights = load_state_dict(str(checkpoint), weights_only=True)
    missing, extra = model.load_state_dict(weights, strict=False)
    extra = [key for key in extra if not re.match(r"(head|fc|classif|output|last_linear)", key)]
    if missing or extra:
        raise ValueError(f"{checkpoint} is of another architecture, at {(missing + extra)[0]}")


_LOADERS = {
    "open_clip": _open_clip,
    "pytorchcv": _pytorchcv,
    "timm": _timm,
    "transformers": _transformers,
}
