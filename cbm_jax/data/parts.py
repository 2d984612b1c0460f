"""Which part of an object a concept describes: "red wings" and "black wings" are both of wings."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cbm_jax.data.names import concept_key
from cbm_jax.errors import CbmError, some

# What follows one of these words qualifies the part, as in "barbels around the mouth".
_QUALIFIER = re.compile(
    r" (?:above|along|and|around|at|below|between|for|from|in|near|of|on|over|that|to|under|"
    r"which|with) "
)
_ASPECTS = {"color", "colour", "length", "pattern", "shape", "size", "texture", "type"}


class ConceptParts(NamedTuple):
    names: list[str]
    of_concept: np.ndarray  # for each concept, its part's position in `names`


def guess_part(concept: str) -> str:
    """The head noun of an English phrase, in the singular, or the attribute before a colon.

    >>> [guess_part(c) for c in ("Red wings", "barbels around the mouth", "has_wing_color::red")]
    ['wing', 'barbel', 'wing']
    """
    phrase = _QUALIFIER.split(concept_key(concept.split(":")[0] or concept))[0]
    words = [word for word in phrase.split() if word not in _ASPECTS] or phrase.split()
    return singular(words[-1])


def singular(word: str) -> str:
    if word.endswith("ies") and len(word) > 4:
        return f"{word[:-3]}y"
    return word[:-1] if re.search(r"..[^isu]s$", word) else word


def concept_parts(concepts: Sequence[str], given: Mapping[str, str] = {}) -> ConceptParts:
    """The part of each concept: as `given`, or else guessed from its name."""
    keys = [concept_key(concept) for concept in concepts]
    stated = {concept_key(concept): singular(concept_key(part)) for concept, part in given.items()}
    if given and not stated.keys() & set(keys):
        raise CbmError(
            f"Parts are given for {some(given, 3)}, but the concepts are {some(concepts, 3)}. "
            "Map each concept's name to its part."
        )
    parts = [stated.get(key) or guess_part(name) for key, name in zip(keys, concepts, strict=True)]
    position = {part: at for at, part in enumerate(dict.fromkeys(parts))}
    return ConceptParts(list(position), np.array([position[part] for part in parts], np.int32))
