"""LF-CBM's filters on text (Oikarinen et al. 2023), for lists by class."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from cbm_jax.data.names import concept_key, readable_class_name
from cbm_jax.errors import CbmError
from cbm_jax.extras import needs_extra
from cbm_jax.precompute.pretrained import load_encoder
from cbm_jax.precompute.specs import LIBRARIES, PRESETS, BackboneSpec

_ROWS_AT_ONCE = 1024


Embed = Callable[[Sequence[str]], np.ndarray]

MPNET = "sentence-transformers/all-mpnet-base-v2"
# The share that each encoder's cosine has in a similarity.
BLENDS = {"paper": {MPNET: 0.25, PRESETS["paper"].vision_language: 0.75}}
# To a class and to another concept. docs/inputs.md says where they come from.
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


class Reason(Enum):
    PROSE = "not a list item"
    CUT_OFF = "cut off"
    LONG = "too long"
    LIKE_CLASS = "too like a class"
    LIKE_CONCEPT = "too like another concept"


class Drop(NamedTuple):
    text: str
    reason: Reason
    like: str | None = None
    similarity: float | None = None


class Proposal(NamedTuple):
    lists: dict[str, list[str]]  # by class
    dropped: list[Drop]


def apply_filters(proposal: Proposal, max_length: int, likeness: Likeness | None) -> Proposal:
    """Filter each class's proposed concepts.

    A class that loses a concept for being like another gets that other one.

    Spellings of one concept become the first, as `read_concepts` would make them.
    """
    written = list(
        dict.fromkeys(concept for listed in proposal.lists.values() for concept in listed)
    )
    dropped = [Drop(concept, Reason.LONG) for concept in written if len(concept) > max_length]
    spelling: dict[str, str] = {}
    becomes = {c: spelling.setdefault(concept_key(c), c) for c in written if len(c) <= max_length}

    names = list(dict.fromkeys(map(readable_class_name, proposal.lists)))
    for name in names:
        if concept := spelling.pop(concept_key(name), None):
            dropped.append(Drop(concept, Reason.LIKE_CLASS, name, 1.0))
    if likeness and spelling:
        dropped += _too_alike(list(spelling.values()), names, likeness)

    replacement = {d.text: d.like if d.reason is Reason.LIKE_CONCEPT else None for d in dropped}

    def filtered(listed: Sequence[str]) -> list[str]:
        spelt = (becomes[concept] for concept in listed if concept in becomes)
        return list(dict.fromkeys(filter(None, (replacement.get(c, c) for c in spelt))))

    lists = {name: filtered(listed) for name, listed in proposal.lists.items()}
    return Proposal(lists, proposal.dropped + dropped)


def _too_alike(concepts: list[str], names: list[str], likeness: Likeness) -> list[Drop]:
    vectors = likeness.embed(concepts)
    to_class = vectors @ likeness.embed(names).T
    near = to_class.max(axis=1) >= likeness.class_cutoff
    dropped = [
        Drop(concepts[i], Reason.LIKE_CLASS, names[to_class[i].argmax()], float(to_class[i].max()))
        for i in np.flatnonzero(near)
    ]
    rest = [concepts[i] for i in np.flatnonzero(~near)]
    return dropped + _like_each_other(rest, vectors[~near], likeness.concept_cutoff)


def _like_each_other(concepts: list[str], vectors: np.ndarray, cutoff: float) -> list[Drop]:
    """Of two that are alike, the more general stays: that with more similarity to all concepts.

    Going from the most general down, only a concept that stays can displace another.
    """
    order = np.argsort(-(vectors @ vectors.sum(axis=0)), kind="stable")
    concepts, vectors = [concepts[i] for i in order], vectors[order]
    kept, dropped = np.zeros(len(concepts), bool), []
    for start in range(0, len(concepts), _ROWS_AT_ONCE):
        for i, row in enumerate(vectors[start : start + _ROWS_AT_ONCE] @ vectors.T, start):
            rivals = np.where(kept, row, -np.inf)
            if rivals[best := rivals.argmax()] < cutoff:
                kept[i] = True
            else:
                twin, similarity = concepts[best], float(row[best])
                dropped.append(Drop(concepts[i], Reason.LIKE_CONCEPT, twin, similarity))
    return dropped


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
        return load_encoder(BackboneSpec(name), device).texts
    with needs_extra("precompute", f"The text encoder {name}"):
        from cbm_jax.precompute.proposals.torch_models import SentenceEncoder
    return SentenceEncoder(name, device).texts


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
