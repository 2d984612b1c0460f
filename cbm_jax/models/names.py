"""A model's concepts and classes by name, and what it remembers of its training."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cbm_jax.data.groups import ConceptGroup
from cbm_jax.data.names import concept_key, readable_class_name
from cbm_jax.errors import CbmError, some
from cbm_jax.tasks import ONE_CLASS, Task


class Names(NamedTuple):
    """What a model's concepts and outputs are called, and what it is to decide.

    Attributes:
        concepts: those of all its classifiers.
        classes: in the order of the logits.
        groups: of concepts of which one holds at a time.
        task: whether an image has one class or several labels.
    """

    concepts: list[str]
    classes: list[Any]
    groups: Sequence[ConceptGroup] = ()
    task: Task = ONE_CLASS

    def group_named(self, name: str) -> ConceptGroup | None:
        """The group of this name, but for case or punctuation, unless a concept has the name."""
        if name in self.concepts:
            return None
        key = concept_key(str(name))
        return next((group for group in self.groups if concept_key(group.name) == key), None)

    def without(self, banned: Iterable[str]) -> np.ndarray:
        """The positions of the concepts that are left once these concepts or groups are banned."""
        removed: set[int] = set()
        for name in banned:
            group = self.group_named(name)
            removed |= {
                *(group.positions(self.concepts) if group else positions(name, self.concepts))
            }
        for group in self.groups:
            named = sorted(self.concepts[at] for at in removed & {*group.positions(self.concepts)})
            if 0 < len(named) < len(group.concepts):
                raise CbmError(
                    f"{some(named)} can be told from the other values of {group.name!r}, so a ban "
                    f"would not remove it. Ban the whole group, {group.name!r}."
                )
        if not 0 < len(removed) < len(self.concepts):
            raise CbmError(f"Name at least one concept to ban, and not all {len(self.concepts)}.")
        return np.delete(np.arange(len(self.concepts)), sorted(removed))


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


def _find(name: str, names: list[str], key: Callable[[str], str], what: str) -> list[int]:
    found = [i for i, held in enumerate(names) if held == name] or [
        i for i, held in enumerate(names) if key(held) == key(name)
    ]
    if not found:
        close = difflib.get_close_matches(name, names, n=3)
        hint = f"Did you mean {some(close)}?" if close else f"It has {some(names, 3)}."
        raise CbmError(f"The model has no {what} {name!r}. {hint}")
    return found
