"""Models that embed images and text in one space: CLIP and SigLIP."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cbm_jax.data.grid import Frame
from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.precompute.backbones import load_open_clip
from cbm_jax.precompute.loading import (
    describe,
    from_transformers,
    loading,
    pick_device,
    quiet_transformers,
    ready,
)
from cbm_jax.precompute.specs import BackboneSpec

_TEXT_BATCH = 256
Pool = Callable[[torch.Tensor], torch.Tensor]


class Encoder(ABC):
    """An image–text model. Embeddings come as it gives them, and are not of unit length."""

    model: Any
    origin: Json
    device: torch.device
    frame: Frame
    preprocessing: Any

    @abstractmethod
    def prepare(self, image: Image.Image) -> torch.Tensor: ...

    @abstractmethod
    def _images(self, pixels: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def _tokens(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Pool]:
        """The images' embeddings, their patch tokens, and what embeds some of those tokens."""

    @abstractmethod
    def _texts(self, texts: list[str]) -> tuple[torch.Tensor, list[bool]]:
        """The embeddings, and which of the texts were too long."""

    @torch.inference_mode()
    def images(self, prepared: Sequence[torch.Tensor]) -> np.ndarray:
        return _host(self._images(torch.stack(list(prepared)).to(self.device)))

    @torch.inference_mode()
    def regions(self, prepared: Sequence[torch.Tensor], grid: int) -> tuple[np.ndarray, np.ndarray]:
        """From one pass: each image's embedding, and one of the tokens in each cell of a grid."""
        whole, tokens, pool = self._tokens(torch.stack(list(prepared)).to(self.device))
        side = round(tokens.shape[1] ** 0.5)
        if grid > side:
            raise CbmError(f"The encoder has {side} × {side} tokens, too few for a grid of {grid}.")
        edges = [round(i * side / grid) for i in range(grid + 1)]
        bands = [slice(low, high) for low, high in pairwise(edges)]
        tokens = tokens.unflatten(1, (side, side))
        cells = [
            pool(tokens[:, rows, columns].flatten(1, 2)) for rows in bands for columns in bands
        ]
        return _host(whole), _host(torch.stack(cells, dim=1))

    @torch.inference_mode()
    def texts(self, texts: Sequence[str]) -> np.ndarray:
        starts = range(0, len(texts), _TEXT_BATCH)
        parts = [self._texts(list(texts[start : start + _TEXT_BATCH])) for start in starts]
        too_long = [flag for _, flags in parts for flag in flags]
        if cut := [text for text, flag in zip(texts, too_long, strict=True) if flag]:
            warn(f"The encoder reads only the beginning of {some(cut)}.")
        return np.concatenate([_host(embedded) for embedded, _ in parts])


def load_encoder(spec: BackboneSpec, device: str | None = None) -> Encoder:
    library, name = spec.parse()
    if library not in ("open_clip", "transformers"):
        raise CbmError(f"{spec.name} embeds no text. Name a model of open_clip or transformers.")
    target = pick_device(device)
    with loading(f"the encoder {spec.name}", "give local weights with encode.checkpoint"):
        encoder = (_OpenClip if library == "open_clip" else _Transformers)(name, spec.checkpoint)
    encoder.origin = describe(f"{library}:{name}", encoder.model, encoder.preprocessing)
    encoder.origin |= {"checkpoint": spec.checkpoint_path, "frame": encoder.frame}
    encoder.device = target
    ready(encoder.model, target)
    return encoder


class _Transformers(Encoder):
    def __init__(self, name: str, checkpoint: Path | None) -> None:
        from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoTokenizer

        quiet_transformers()
        source = name if checkpoint is None else str(checkpoint)
        self._family = AutoConfig.from_pretrained(source).model_type
        if self._family not in ("clip", "siglip"):
            raise CbmError(f"{name} is a {self._family} model. The encoder must be CLIP or SigLIP.")
        self.model, _ = from_transformers(AutoModel, source)
        self._processor = AutoImageProcessor.from_pretrained(source)
        self._tokenizer = AutoTokenizer.from_pretrained(source)
        self.preprocessing = json.loads(self._processor.to_json_string())
        self.frame = "centre" if self.preprocessing.get("do_center_crop") else "whole"

    def prepare(self, image: Image.Image) -> torch.Tensor:
        return self._processor(images=image, return_tensors="pt")["pixel_values"][0]

    def _images(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model.get_image_features(pixel_values=pixels).pooler_output

    def _tokens(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Pool]:
        vision = self.model.vision_model
        output = self.model.get_image_features(pixel_values=pixels)
        if self._family == "siglip":  # its attention head pools any set of tokens
            return output.pooler_output, output.last_hidden_state, vision.head
        tokens = vision.post_layernorm(output.last_hidden_state[:, 1:])
        return output.pooler_output, tokens, lambda some: self.model.visual_projection(some.mean(1))

    def _texts(self, texts: list[str]) -> tuple[torch.Tensor, list[bool]]:
        limit = self.model.config.text_config.max_position_embeddings
        lengths = map(len, self._tokenizer(texts, verbose=False)["input_ids"])
        # SigLIP pools the last position, so any other padding would change its embeddings.
        ids = self._tokenizer(
            texts, padding="max_length", truncation=True, max_length=limit, return_tensors="pt"
        )["input_ids"]
        embedded = self.model.get_text_features(input_ids=ids.to(self.device)).pooler_output
        return embedded, [length > limit for length in lengths]


class _OpenClip(Encoder):
    def __init__(self, name: str, checkpoint: Path | None) -> None:
        import open_clip

        self.model, self._transform, architecture = load_open_clip(name, checkpoint)
        self._tokenizer = open_clip.get_tokenizer(architecture)
        self.preprocessing = json.loads(json.dumps(self.model.visual.preprocess_cfg))
        self.frame = "centre" if self.preprocessing["resize_mode"] == "shortest" else "whole"

    def prepare(self, image: Image.Image) -> torch.Tensor:
        return self._transform(image)

    def _images(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model.encode_image(pixels)

    def _tokens(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Pool]:
        visual = self.model.visual
        if not hasattr(visual, "output_tokens") or visual.attn_pool is not None:
            raise CbmError('This encoder has no tokens to pool by region. Use encode.mode="crops".')
        visual.output_tokens = True
        try:
            whole, tokens = visual(pixels)
        finally:
            visual.output_tokens = False
        if visual.final_ln_after_pool:
            return whole, tokens, lambda some: visual.ln_post(some.mean(1)) @ visual.proj
        return whole, tokens, lambda some: some.mean(1) @ visual.proj

    def _texts(self, texts: list[str]) -> tuple[torch.Tensor, list[bool]]:
        ids = self._tokenizer(texts)
        # A text was cut if there is no room for more of it.
        full = (ids == self._tokenizer([f"{text} a" for text in texts])).all(dim=1)
        return self.model.encode_text(ids.to(self.device)), full.tolist()


def _host(tensor: torch.Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()
