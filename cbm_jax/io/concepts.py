"""Concept sets: a flat list, or a list for each class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cbm_jax.data.names import (
    Spellings,
    class_key,
    concept_key,
    match_classes,
    readable_class_name,
    tidy,
)
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io.concept_files import FORMS, read_lists


class Vocabulary(NamedTuple):
    """Concepts by position, as a store's recipes hold them."""

    concepts: list[str]
    class_concepts: list[list[int]]  # for each of the store's classes; empty for a flat list


@dataclass(frozen=True)
class ConceptSet:
    """Distinct `concepts`, and those of each of `classes`, which is empty for a flat list.

    `parts` gives the part of the object that shows a concept, where the file names one.
    `as_written` has the lists from before spellings of one class were merged, if any were.
    """

    concepts: list[str]
    classes: dict[str, list[str]]
    parts: dict[str, str] = field(default_factory=dict)
    as_written: dict[str, list[str]] = field(default_factory=dict, compare=False, repr=False)

    def for_classes(self, names: Sequence[str]) -> "ConceptSet":
        """The lists of just these classes, under these names and in this order."""
        if not self.classes:
            return self
        available = self._lists_for(names)
        keys = match_classes(names, list(available))
        if unused := [key for key in available if key not in keys]:
            warn(f"Ignored the concepts of classes that have no images: {some(unused, 3)}.")
        lists = {name: available[key] for name, key in zip(names, keys, strict=True)}
        if bare := [name for name, concepts in lists.items() if not concepts]:
            raise CbmError(f"The concept file lists no concept for {some(bare)}. Add some.")
        concepts = list(dict.fromkeys(c for each in lists.values() for c in each))
        return ConceptSet(concepts, lists, {c: self.parts[c] for c in concepts if c in self.parts})

    def vocabulary(self, classes: Sequence[object]) -> Vocabulary:
        names = [str(name) for name in classes]
        matched = self.for_classes(names)
        index = {concept: i for i, concept in enumerate(matched.concepts)}
        lists = [matched.classes[name] for name in names] if matched.classes else []
        return Vocabulary(
            matched.concepts, [[index[concept] for concept in each] for each in lists]
        )

    def _lists_for(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Spellings stay apart where the images tell them apart: Cardigan the dog, and cardigan."""
        spellings = Counter(class_key(readable_class_name(name)) for name in set(names))

        def is_apart(name: str) -> bool:
            return bool(self.as_written) and spellings[class_key(readable_class_name(name))] > 1

        merged = {name: listed for name, listed in self.classes.items() if not is_apart(name)}
        return merged | {name: listed for name, listed in self.as_written.items() if is_apart(name)}


def read_concepts(path: Path) -> ConceptSet:
    """Read JSON, YAML, a table or text. Spellings of one concept become the first."""
    lists = read_lists(path)
    concepts = Spellings(concept_key)
    class_names = Spellings(class_key if lists.from_table else str)
    classes: dict[str, list[str]] = {}
    as_written: dict[str, list[str]] = {}
    for name, written in lists.pairs:
        kept = [concepts.first(concept) for concept in filter(None, map(tidy, written))]
        if name is not None:
            classes.setdefault(class_names.first(name), []).extend(kept)
            as_written.setdefault(name, []).extend(kept)
    if not concepts.kept:
        raise CbmError(f"{path} holds no concepts. {FORMS}")
    parts: dict[str, str] = {}
    for concept, part in ((tidy(concept), tidy(part).casefold()) for concept, part in lists.parts):
        if concept and part and (first := parts.setdefault(concepts.first(concept), part)) != part:
            raise CbmError(f"{path} gives {concept!r} the parts {first!r} and {part!r}. Keep one.")
    concepts.report("concept", path)
    class_names.report("class", path)
    unmerged = _distinct(as_written) if class_names.merged else {}
    return ConceptSet(list(concepts.kept.values()), _distinct(classes), parts, unmerged)


def read_names(path: Path) -> list[str]:
    """A flat list that names columns or classes by position, so nothing in it is merged."""
    pairs = read_lists(path, positional=True).pairs
    if len(pairs) != 1 or pairs[0][0] is not None:
        raise CbmError(f"{path} must be a flat list: one name a line, or a JSON array.")
    return list(filter(None, map(tidy, pairs[0][1])))


def _distinct(lists: dict[str, list[str]]) -> dict[str, list[str]]:
    return {name: list(dict.fromkeys(listed)) for name, listed in lists.items()}
