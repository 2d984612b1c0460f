"""How alike two texts are, and how alike is too alike, which depends on the encoder."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cbm_jax.errors import CbmError
from cbm_jax.precompute.batching import needs_precompute_extra
from cbm_jax.precompute.embeddings import open_encoder
from cbm_jax.precompute.specs import LIBRARIES, PRESETS, BackboneSpec

Embed = Callable[[Sequence[str]], np.ndarray]

MPNET = "sentence-transformers/all-mpnet-base-v2"
# The share that each encoder's cosine has in a similarity.
BLENDS = {"paper": {MPNET: 0.25, PRESETS["paper"].vision_language: 0.75}}
# To a class and to another concept. docs/proposals.md says where they come from.
CUTOFFS = {
    "paper": (0.85, 0.9),
    MPNET: (0.8, 0.9),
    "sentence-transformers/all-MiniLM-L6-v2": (0.8, 0.9),
}


class Likeness(NamedTuple):
    """Texts are as similar as the product of their rows of `embed`."""

    embed: Embed
    class_cutoff: float
    concept_cutoff: float


def open_likeness(
    name: str, class_cutoff: float | None, concept_cutoff: float | None, device: str | None
) -> Likeness | None:
    """`name` is a sentence model, an image–text model as `LIBRARY:MODEL`, `paper` or `none`."""
    if name == "none":
        if class_cutoff is not None or concept_cutoff is not None:
            raise CbmError("--text-encoder none compares nothing. Leave out the cut-offs.")
        return None
    usual = CUTOFFS.get(name, (None, None))
    class_cutoff = usual[0] if class_cutoff is None else class_cutoff
    concept_cutoff = usual[1] if concept_cutoff is None else concept_cutoff
    if class_cutoff is None or concept_cutoff is None:
        raise CbmError(
            f"Cut-offs depend on the text encoder, and {name} has none of its own. Give "
            f"--class-cutoff and --concept-cutoff, or name one of {', '.join(CUTOFFS)}."
        )
    parts = [(_open(part, device), share) for part, share in BLENDS.get(name, {name: 1}).items()]

    def embed(texts: Sequence[str]) -> np.ndarray:
        return np.hstack([share**0.5 * _unit(encode(texts)) for encode, share in parts])

    return Likeness(embed, class_cutoff, concept_cutoff)


def _open(name: str, device: str | None) -> Embed:
    if name.partition(":")[0] in LIBRARIES:
        return open_encoder(BackboneSpec(name), device).texts
    with needs_precompute_extra():
        from cbm_jax.precompute.proposals.sentences import SentenceEncoder
    return SentenceEncoder(name, device).texts


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
