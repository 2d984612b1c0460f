"""Finding a model's concepts by the names that a user types."""

import difflib

from cbm_jax.data.concepts import concept_key
from cbm_jax.errors import CbmError, some


def positions(name: str, concepts: list[str]) -> list[int]:
    """Where `name` is among `concepts`: as written, else but for case, article or punctuation."""
    found = [i for i, concept in enumerate(concepts) if concept == name] or [
        i for i, concept in enumerate(concepts) if concept_key(concept) == concept_key(str(name))
    ]
    if not found:
        close = difflib.get_close_matches(str(name), concepts, n=3)
        hint = f"Did you mean {some(close)}?" if close else f"It has {some(concepts, 3)}."
        raise CbmError(f"The model has no concept {name!r}. {hint}")
    return found
