"""Setting categorical concepts: one value of a group unsets its rivals."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from cbm_jax.data.groups import ConceptGroup, GroupPositions, group_positions
from cbm_jax.data.names import concept_key, label_key
from cbm_jax.errors import CbmError, some
from cbm_jax.models.explanation import Names
from cbm_jax.models.naming import positions
from cbm_jax.nn import group_log_odds

_IMPOSSIBLE = -1e4  # a log-probability that is finite, so that gradients are


def group_named(name: str, names: Names) -> ConceptGroup | None:
    """The group of this name, but for case or punctuation, unless a concept has the name."""
    if name in names.concepts:
        return None
    return next((g for g in names.groups if concept_key(g.name) == concept_key(str(name))), None)


def by_concept(values: Mapping[str, Any] | None, names: Names) -> dict[str, Any]:
    """`values` under the model's own names, with `{"colour": "pink"}` as `"colour: pink": True`."""
    if not names.groups:
        return dict(values or {})
    spelled: dict[str, Any] = {}
    for name, value in (values or {}).items():
        if group := group_named(name, names):
            spelled[_concept_of(group, value)] = True
        else:
            spelled[names.concepts[positions(name, names.concepts)[0]]] = value
    return spelled


def with_rivals(values: Mapping[str, Any] | None, names: Names) -> dict[str, Any]:
    """`values`, and what follows: the rivals of a value are off, and the last value left is on."""
    settled = by_concept(values, names)
    for group in names.groups:
        on, left = _switched(settled, group, True), _not_ruled_out(settled, group)
        if len(on) > 1:
            raise CbmError(f"{some(on)} cannot both hold: {group.name!r} has one value at a time.")
        if not left:
            raise CbmError(f"Every value of {group.name!r} is off, and one must hold. Set that on.")
        if on or len(left) == 1:
            settled = {name: name == (on or left)[0] for name in group.concepts} | settled
    return settled


def ruling_out(values: Mapping[str, Any] | None, names: Names) -> Partial | None:
    """A step on the concept logits, which shares a switched-off value's probability out.

    It is `None` unless some group has a value off and several left.
    """
    settled = with_rivals(values, names)
    undecided = [g for g in names.groups if 1 < len(_not_ruled_out(settled, g)) < len(g.concepts)]
    if not undecided:
        return None
    off = [name for group in undecided for name in _switched(settled, group, False)]
    step = _conditioner(group_positions(undecided, names.concepts))
    return Partial(step, np.isin(names.concepts, off))


def with_whole_groups(banned: Sequence[str], names: Names) -> list[str]:
    """The concepts that a ban of these concepts or groups removes."""
    concepts: list[str] = []
    for name in banned:
        if group := group_named(name, names):
            concepts += group.concepts
        else:
            concepts += (names.concepts[at] for at in positions(name, names.concepts))
    for group in names.groups:
        if 0 < len(named := set(concepts) & set(group.concepts)) < len(group.concepts):
            raise CbmError(
                f"{some(sorted(named))} can be told from the other values of {group.name!r}, so a "
                f"ban would not remove it. Ban the whole group, {group.name!r}."
            )
    return concepts


def _concept_of(group: ConceptGroup, value: Any) -> str:
    for spellings in (group.values, group.concepts):
        for concept, spelling in zip(group.concepts, spellings, strict=True):
            if label_key(spelling) == label_key(str(value)):
                return concept
    raise CbmError(
        f"{group.name!r} is a group of concepts. Set it to one of {some(group.values, 20)}, as in "
        f"{group.concepts[0]!r}."
    )


def _switched(values: Mapping[str, Any], group: ConceptGroup, state: bool) -> list[str]:
    switches = {name: v for name, v in values.items() if isinstance(v, bool | np.bool_)}
    return [name for name in group.concepts if switches.get(name) == state]


def _not_ruled_out(values: Mapping[str, Any], group: ConceptGroup) -> list[str]:
    off = _switched(values, group, False)
    return [name for name in group.concepts if name not in off]


@cache
def _conditioner(groups: GroupPositions) -> Callable[[Any, jax.Array], jax.Array]:
    """One function for all interventions on these groups, so that they share compilations."""
    members = np.concatenate(groups)

    def condition(is_off: Any, log_odds: jax.Array) -> jax.Array:
        log_p = jnp.where(is_off, _IMPOSSIBLE, jax.nn.log_sigmoid(log_odds))
        return group_log_odds(log_odds.at[..., members].set(log_p[..., members]), groups)

    return condition
