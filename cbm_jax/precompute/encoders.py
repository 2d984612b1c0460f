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
from torchvision.transforms import CenterCrop, Compose, Resize

from cbm_jax import progress
from cbm_jax.data.origin import Json
from cbm_jax.data.places import Frame, patch_corners
from cbm_jax.errors import CbmError, some
from cbm_jax.precompute.backbones import load_open_clip
from cbm_jax.precompute.crops import cut
from cbm_jax.precompute.inference import fastest_precision, infer
from cbm_jax.precompute.loading import (
    describe,
    from_transformers,
    loading,
    pick_device,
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
    _middle: Callable[[Image.Image], Image.Image] | None = None

    @staticmethod
    def load(spec: BackboneSpec, device: str | None = None) -> "Encoder":
        library, name = spec.parse()
        if (kind := {"open_clip": _OpenClip, "transformers": _Transformers}.get(library)) is None:
            raise CbmError(
                f"{spec.name} embeds no text. Name a model of open_clip or transformers."
            )
        target = pick_device(device)
        with loading("encoder", spec.name, "give local weights with encode.checkpoint"):
            encoder = kind(name, spec.checkpoint)
        if spec.resize:
            encoder.see_only_the_middle(spec.resize)
        encoder.origin = describe(f"{library}:{name}", encoder.model, encoder.preprocessing)
        encoder.origin |= {"checkpoint": spec.checkpoint_path, "frame": encoder.frame}
        encoder.origin |= spec.options
        encoder.device = target
        ready(encoder.model, target)
        return encoder

    @abstractmethod
    def _pixels(self, image: Image.Image) -> torch.Tensor: ...

    @abstractmethod
    def forward(self, pixels: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def _tokens(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Pool]:
        """The images' embeddings, their patch tokens, and what embeds some of those tokens."""

    @abstractmethod
    def _texts(self, texts: list[str]) -> torch.Tensor: ...

    @abstractmethod
    def _too_long(self, texts: list[str]) -> list[str]: ...

    def see_only_the_middle(self, resize: int) -> None:
        """Bring each picture's shorter side to `resize`, and keep a square of the input's size."""
        side = self._pixels(Image.new("RGB", (64, 64))).shape[-1]
        if resize < side:
            raise CbmError(f"encode.resize is {resize}, but the model takes {side} pixels a side.")
        self._middle, self.frame = Compose([Resize(resize), CenterCrop(side)]), side / resize

    def prepare(self, image: Image.Image) -> torch.Tensor:
        return self._pixels(self._middle(image) if self._middle else image)

    def prepare_grid(self, image: Image.Image, grid: int) -> list[torch.Tensor]:
        """Each patch of a grid, cut from what the model sees of the whole picture."""
        seen = self._middle(image) if self._middle else image
        cells = patch_corners(seen.size, grid, "whole" if self._middle else self.frame)
        return [self._pixels(cut(seen, corners)) for corners in cells]

    def images(self, prepared: Sequence[torch.Tensor]) -> np.ndarray:
        def embed(pixels: torch.Tensor) -> list[torch.Tensor]:
            with fastest_precision(self.model):
                return [self.forward(pixels).float()]

        return infer(embed, prepared, self.device)[0]

    @torch.inference_mode()
    def regions(self, prepared: Sequence[torch.Tensor], grid: int) -> tuple[np.ndarray, np.ndarray]:
        """From one pass: each image's embedding, and one of the tokens in each cell of a grid."""
        with fastest_precision(self.model):  # in one thread, as `_tokens` may set a model's flag
            read = self._tokens(torch.stack(list(prepared)).to(self.device))
        whole, cells = self._by_region(*read, grid)
        return _host(whole), _host(cells)

    def forward_regions(self, pixels: torch.Tensor, grid: int) -> tuple[torch.Tensor, torch.Tensor]:
        """`regions` of a tensor, in float32."""
        return self._by_region(*self._tokens(pixels), grid)

    @staticmethod
    def _by_region(
        whole: torch.Tensor, tokens: torch.Tensor, pool: Pool, grid: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        side = round(tokens.shape[1] ** 0.5)
        if grid > side:
            raise CbmError(f"The encoder has {side} × {side} tokens, too few for a grid of {grid}.")
        edges = [round(i * side / grid) for i in range(grid + 1)]
        bands = [slice(low, high) for low, high in pairwise(edges)]
        tokens = tokens.float().unflatten(1, (side, side))
        cells = [
            pool(tokens[:, rows, columns].flatten(1, 2)) for rows in bands for columns in bands
        ]
        return whole, torch.stack(cells, dim=1)

    @torch.inference_mode()
    def texts(self, texts: Sequence[str]) -> np.ndarray:
        """An embedding of each text. One that is longer than the model reads is refused."""
        if too_long := self._too_long(list(texts)):
            raise CbmError(
                f"The image–text model would read only the beginning of {some(too_long, 3)}. "
                "Shorten them."
            )
        order = np.argsort([len(text) for text in texts], kind="stable")  # for even batches
        parts = []
        with progress.track("Encoding texts", len(texts)) as advance:
            for batch in np.split(order, range(_TEXT_BATCH, len(order), _TEXT_BATCH)):
                parts.append(_host(self._texts([texts[at] for at in batch])))
                advance(len(batch))
        return np.concatenate(parts)[np.argsort(order)]


class _Transformers(Encoder):
    def __init__(self, name: str, checkpoint: Path | None) -> None:
        from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoTokenizer

        source = name if checkpoint is None else str(checkpoint)
        self._family = AutoConfig.from_pretrained(source).model_type
        if self._family not in ("clip", "siglip"):
            raise CbmError(f"{name} is a {self._family} model. The encoder must be CLIP or SigLIP.")
        self.model, _ = from_transformers(AutoModel, source)
        self._processor = AutoImageProcessor.from_pretrained(source)
        self._tokenizer = AutoTokenizer.from_pretrained(source)
        self._most_tokens = self.model.config.text_config.max_position_embeddings
        self.preprocessing = json.loads(self._processor.to_json_string())
        self.frame = "centre" if self.preprocessing.get("do_center_crop") else "whole"

    def _pixels(self, image: Image.Image) -> torch.Tensor:
        return self._processor(images=image, return_tensors="pt")["pixel_values"][0]

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model.get_image_features(pixel_values=pixels).pooler_output

    def _tokens(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Pool]:
        vision = self.model.vision_model
        output = self.model.get_image_features(pixel_values=pixels)
        if self._family == "siglip":  # its attention head pools any set of tokens
            return output.pooler_output, output.last_hidden_state, vision.head
        tokens = vision.post_layernorm(output.last_hidden_state[:, 1:])
        return output.pooler_output, tokens, lambda some: self.model.visual_projection(some.mean(1))

    def _texts(self, texts: list[str]) -> torch.Tensor:
        # SigLIP pools the last position, so any other padding would change its embeddings.
        ids = self._tokenizer(
            texts, padding="max_length", max_length=self._most_tokens, return_tensors="pt"
        )["input_ids"]
        return self.model.get_text_features(input_ids=ids.to(self.device)).pooler_output

    def _too_long(self, texts: list[str]) -> list[str]:
        ids = self._tokenizer(texts, verbose=False)["input_ids"]
        return [text for text, own in zip(texts, ids, strict=True) if len(own) > self._most_tokens]


class _OpenClip(Encoder):
    def __init__(self, name: str, checkpoint: Path | None) -> None:
        import open_clip

        self.model, self._transform, architecture = load_open_clip(name, checkpoint)
        self._tokenizer = open_clip.get_tokenizer(architecture)
        self.preprocessing = json.loads(json.dumps(self.model.visual.preprocess_cfg))
        self.frame = "centre" if self.preprocessing["resize_mode"] == "shortest" else "whole"

    def _pixels(self, image: Image.Image) -> torch.Tensor:
        return self._transform(image)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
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

    def _texts(self, texts: list[str]) -> torch.Tensor:
        model, ids = self.model, self._tokenizer(texts).to(self.device)
        if getattr(model, "attn_mask", None) is None or model.text_pool_type != "argmax":
            return model.encode_text(ids)
        # No token attends to a later one, so the padding after the longest text can be left out.
        # That is most of the 77 positions.
        length = int(ids.argmax(dim=1).max()) + 1
        whole = model.positional_embedding, model.attn_mask
        model.positional_embedding = torch.nn.Parameter(whole[0][:length], requires_grad=False)
        model.attn_mask = whole[1][:length, :length]
        try:
            return model.encode_text(ids[:, :length])
        finally:
            model.positional_embedding, model.attn_mask = whole

    def _too_long(self, texts: list[str]) -> list[str]:
        """The tokenizer cuts silently. A text was cut if there is no room for more of it."""
        full = (self._tokenizer(texts) == self._tokenizer([f"{text} a" for text in texts])).all(1)
        return [text for text, is_full in zip(texts, full.tolist(), strict=True) if is_full]


def _host(tensor: torch.Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()
