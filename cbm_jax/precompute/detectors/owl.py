"""OWL-ViT (Minderer et al. 2022) and OWLv2 (Minderer et al. 2023).

Their image pass does not depend on the text, so each concept is encoded once, and asking about
all concepts costs little more than asking about a few. They have no use for the class name.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch

from cbm_jax.errors import CbmError, some
from cbm_jax.precompute.detectors.base import Detector, Request

_TEXT_BATCH = 256


class OwlVit(Detector):
    threshold = 0.02
    floor = 0.005

    @cached_property
    def _queries(self) -> torch.Tensor:
        tokenizer, concepts = self.processor.tokenizer, list(self.concepts)
        limit = self.model.config.text_config.max_position_embeddings
        lengths = map(len, tokenizer(concepts, verbose=False)["input_ids"])
        if cut := [c for c, length in zip(concepts, lengths, strict=True) if length > limit]:
            raise CbmError(
                f"The detector would read only the first {limit - 2} tokens of {some(cut)}. "
                "Shorten them."
            )
        tokens = tokenizer(
            concepts, padding="max_length", max_length=limit, return_tensors="pt"
        ).to(self.model.device)
        batches = zip(
            *(tokens[k].split(_TEXT_BATCH) for k in ("input_ids", "attention_mask")), strict=True
        )
        encode = getattr(self.model, self.model.config.model_type).get_text_features
        return torch.cat([encode(ids, mask).pooler_output for ids, mask in batches])

    def score(
        self, requests: Sequence[Request]
    ) -> Iterator[tuple[Request, torch.Tensor, torch.Tensor]]:
        pixels = torch.stack([request.pixels for request in requests]).to(self.model.device)
        grid, _ = self.model.image_embedder(pixels)
        patches = grid.flatten(1, 2)
        boxes = self.model.box_predictor(patches, grid)
        for i, request in enumerate(requests):
            queries = self._queries[list(request.prompt.concepts)]
            logits, _ = self.model.class_predictor(patches[i : i + 1], queries[None])
            yield request, logits[0].sigmoid(), boxes[i]


class OwlV2(OwlVit):
    threshold = 0.1
    floor = 0.025

    def score(
        self, requests: Sequence[Request]
    ) -> Iterator[tuple[Request, torch.Tensor, torch.Tensor]]:
        for request, scores, boxes in super().score(requests):
            # The image was padded to a square, below and on the right.
            yield request, scores, boxes * max(request.size) / boxes.new_tensor(request.size * 2)
