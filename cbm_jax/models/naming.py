"""Finding a model's concepts and classes by the names that a user types."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from cbm_jax.data.names import concept_key, readable_class_name
from cbm_jax.errors import CbmError, some


def positions(name: str, concepts: list[str]) -> list[int]:
    """Where `name` is among `concepts`: as written, else but for case, article or punctuation."""
    return _find(str(name), concepts, concept_key, "concept")


def class_position(label: Any, classes: list[Any]) -> int:
    """The position of the class that a user named. A prefix such as `001.` may be left out."""
    names = [str(name) for name in classes]
    found = _find(str(label), names, lambda name: concept_key(readable_class_name(name)), "class")
    if len(found) > 1:
        raise CbmError(f"{label!r} could be {some(names[i] for i in found)}. Spell one exactly.")
    return found[0]


def distinct(names: list[str]) -> tuple[list[str], np.ndarray]:
    """The different names, and where each of `names` is among those."""
    index = {name: i for i, name in enumerate(dict.fromkeys(names))}
    return list(index), np.array([index[name] for name in names])


def _find(name: str, names: list[str], key: Callable[[str], str], what: str) -> list[int]:
    found = [i for i, held in enumerate(names) if held == name] or [
        i for i, held in enumerate(names) if key(held) == key(name)
    ]
    if not found:
        close = difflib.get_close_matches(name, names, n=3)
        hint = f"Did you mean {some(close)}?" if close else f"It has {some(names, 3)}."
        raise CbmError(f"The model has no {what} {name!r}. {hint}")
    return found


def remaining(concepts: list[str], banned: Iterable[str]) -> np.ndarray:
    """The positions of the concepts that are left once the `banned` ones are removed."""
    removed = sorted({at for name in banned for at in positions(name, concepts)})
    if not 0 < len(removed) < len(concepts):
        raise CbmError(f"Name at least one concept to ban, and not all {len(concepts)}.")
    return np.delete(np.arange(len(concepts)), removed)
