"""A sentence-transformers model, through plain transformers."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from cbm_jax.precompute.loading import from_transformers, loading, pick_device

_BATCH = 256


class SentenceEncoder:
    def __init__(self, name: str, device: str | None) -> None:
        self._device = pick_device(device)
        way_out = "give a folder or none as --text-encoder"
        with loading(f"the text encoder {name}", way_out, in_presets=False):
            self._model, _ = from_transformers(AutoModel, name, unused=("pooler.",))
            self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._model.eval().to(self._device)

    def texts(self, texts: Sequence[str]) -> np.ndarray:
        """The mean of each text's tokens."""
        starts = range(0, len(texts), _BATCH)
        return np.concatenate([self._batch(texts[start : start + _BATCH]) for start in starts])

    @torch.inference_mode()
    def _batch(self, texts: Sequence[str]) -> np.ndarray:
        inputs = self._tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        tokens = self._model(**inputs.to(self._device)).last_hidden_state
        real = inputs["attention_mask"].unsqueeze(-1)
        return ((tokens * real).sum(1) / real.sum(1)).cpu().numpy()
