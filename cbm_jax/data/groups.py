"""Categorical concepts: the values of one attribute, such as the colours of a cell's granules."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cbm_jax.data.checks import as_list
from cbm_jax.data.names import tidy
from cbm_jax.errors import CbmError, some

GroupPositions = tuple[tuple[int, ...], ...]
"""For each group, where its concepts are among all the concepts."""


class ConceptGroup(NamedTuple):
    """The `values` of one attribute, each of which is one of `concepts`."""

    name: str
    concepts: list[str]
    values: list[str]
    exclusive: bool  # an image has exactly one of them

    def positions(self, concepts: Sequence[str]) -> list[int]:
        return [concepts.index(name) for name in self.concepts]


def group_positions(groups: Iterable[ConceptGroup], concepts: Sequence[str]) -> GroupPositions:
    return tuple(tuple(group.positions(concepts)) for group in groups)


def exclusive_groups(groups: Iterable[ConceptGroup]) -> list[ConceptGroup]:
    return [group for group in groups if group.exclusive]


def groups_among(groups: Iterable[ConceptGroup], concepts: Iterable[str]) -> list[ConceptGroup]:
    """The groups, cut down to these concepts. One with a single value left is a group no more."""
    known, kept = set(concepts), []
    for group in groups:
        pairs = [
            pair for pair in zip(group.concepts, group.values, strict=True) if pair[0] in known
        ]
        if len(pairs) > 1:
            names, values = map(list, zip(*pairs, strict=True))
            kept.append(group._replace(concepts=names, values=values))
    return kept


def groups_by_name(written: Sequence[str], concepts: Sequence[str]) -> list[ConceptGroup]:
    """The groups among names such as CUB's `has_wing_color::blue`, of which several may hold."""
    groups: dict[str, ConceptGroup] = {}
    for text, concept in zip(written, concepts, strict=True):
        attribute, _, value = map(tidy, text.removeprefix("has_").replace("_", " ").partition("::"))
        if value:
            group = groups.setdefault(attribute, ConceptGroup(attribute, [], [], False))
            group.concepts.append(concept)
            group.values.append(value)
    return list(groups.values())


def given_groups(
    given: Mapping[str, Sequence[str]] | None, concepts: list[str]
) -> list[ConceptGroup]:
    """A user's `concept_groups`, and then those that the other concepts' names show."""
    if given is not None and not isinstance(given, Mapping):
        raise CbmError(
            f"concept_groups is {given!r}. Give each group's name and its concepts, as in "
            '{"colour": ["red", "blue"]}.'
        )
    groups = [_given_group(str(name), each, concepts) for name, each in (given or {}).items()]
    members = Counter(name for group in groups for name in group.concepts)
    if shared := [name for name, count in members.items() if count > 1]:
        raise CbmError(f"concept_groups lists {some(shared)} twice. A concept is in one group.")
    if repeated := [name for name in members if concepts.count(name) > 1]:
        raise CbmError(f"Several concepts are named {some(repeated)}. In a group, name each once.")
    others = [name for name in concepts if name not in members]
    return groups + groups_by_name(others, others)


def _given_group(name: str, members: Sequence[str], concepts: list[str]) -> ConceptGroup:
    """A member is a concept's whole name, or its part after the group's."""
    group, prefixes = ConceptGroup(name, [], [], True), (f"{name}: ", f"{name}::", "")
    for member in as_list(members, f"concept_groups[{name!r}]"):
        spellings = (f"{prefix}{member}" for prefix in prefixes)
        if (concept := next((each for each in spellings if each in concepts), None)) is None:
            raise CbmError(
                f"concept_groups[{name!r}] lists {member!r}, which is not among the concepts: "
                f"{some(concepts)}."
            )
        group.concepts.append(concept)
        group.values.append(min((concept.removeprefix(each) for each in prefixes), key=len))
    if len(group.concepts) < 2:
        raise CbmError(
            f"concept_groups[{name!r}] needs two or more values. A concept that is only present "
            "or absent needs no group."
        )
    return group
