"""The chat model and the sentence encoder, run through transformers."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, TopPLogitsWarper

from cbm_jax.errors import CbmError
from cbm_jax.precompute.loading import from_transformers, loading, pick_device
from cbm_jax.precompute.proposals.asking import TEMPERATURE, Request
from cbm_jax.precompute.proposals.replies import Reply

_TOP_P = 0.9
_TEXTS_AT_ONCE = 256


class Sampler:
    """Makes greedy decoding sample (the Gumbel-max trick), with a generator for each row.

    A reply's random draws then depend on its request, and not on which others share its batch.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self._nucleus = TopPLogitsWarper(_TOP_P)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        uniform = torch.stack([torch.rand(scores.shape[1], generator=g) for g in self._generators])
        gumbel = -(-uniform.clamp(min=1e-20).log()).log()
        return self._nucleus(ids, scores / TEMPERATURE) + gumbel.to(scores.device)


class ChatModel:
    def __init__(self, name: str, device: str | None) -> None:
        self._name, self._device = name, pick_device(device)
        way_out = "give a folder as --model, or use --endpoint"
        with loading("language model", name, way_out):
            self._tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
            if not self._tokenizer.chat_template:
                raise CbmError(f"{name} has no chat template. Name an instruction-tuned model.")
            dtype = torch.float32 if self._device.type == "cpu" else "auto"
            self._model, _ = from_transformers(AutoModelForCausalLM, name, dtype=dtype)
            self._model.eval().to(self._device)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        ends = self._model.generation_config.eos_token_id
        self._ends = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._ends.discard(None)

    @torch.inference_mode()
    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        """The replies to one batch of requests, which all have the same `max_tokens`."""
        inputs = self._tokenizer.apply_chat_template(
            [request.messages for request in requests],
            add_generation_prompt=True,
            enable_thinking=False,
            padding=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self._device)
        start, most = inputs["input_ids"].shape[1], requests[0].max_tokens
        room = getattr(self._model.config, "max_position_embeddings", None)
        if room and start + most > room:
            raise CbmError(
                f"{self._name} reads {room:,} tokens, too few for a question of {start:,} and a "
                f"reply of {most:,}. Lower --max-tokens, or name another --model."
            )
        try:
            output = self._model.generate(
                input_ids=inputs["input_ids"],
                attention_mask=inputs["attention_mask"],
                max_new_tokens=most,
                do_sample=False,
                num_beams=1,
                logits_processor=[Sampler([int(r.digest()[:15], 16) for r in requests])],
                eos_token_id=sorted(self._ends),
                pad_token_id=self._tokenizer.pad_token_id,
            )
        except torch.OutOfMemoryError as error:
            raise CbmError(f"{self._name} ran out of memory. Lower --parallel.") from error
        return [self._reply(tokens) for tokens in output[:, start:].tolist()]

    def _reply(self, tokens: list[int]) -> Reply:
        end = next((i for i, token in enumerate(tokens) if token in self._ends), None)
        return Reply(self._tokenizer.decode(tokens[:end], skip_special_tokens=True), end is None)


class SentenceEncoder:
    """A sentence-transformers model."""

    def __init__(self, name: str, device: str | None) -> None:
        self._device = pick_device(device)
        way_out = "give a folder or none as --text-encoder"
        with loading("text encoder", name, way_out):
            self._model, _ = from_transformers(AutoModel, name, unused=("pooler.",))
            self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._model.eval().to(self._device)

    def texts(self, texts: Sequence[str]) -> np.ndarray:
        """The mean of each text's tokens."""
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        return np.concatenate([self._batch(texts[at : at + _TEXTS_AT_ONCE]) for at in starts])

    @torch.inference_mode()
    def _batch(self, texts: Sequence[str]) -> np.ndarray:
        inputs = self._tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        tokens = self._model(**inputs.to(self._device)).last_hidden_state
        real = inputs["attention_mask"].unsqueeze(-1)
        return ((tokens * real).sum(1) / real.sum(1)).cpu().numpy()
