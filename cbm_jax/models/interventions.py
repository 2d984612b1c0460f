"""Setting concepts by hand: from the `values` that a user gives to arrays that a model reads."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from cbm_jax.data.groups import ConceptGroup
from cbm_jax.data.names import label_key
from cbm_jax.errors import CbmError, some
from cbm_jax.models.names import Names, positions

Values = Mapping[str, Any] | None
"""An intervention: concepts by name, each with the value that replaces the model's own.

A group of concepts may be given by its name, with one of its values.
"""

OFF, ON = -1, 1
SOMEWHERE = 2
"""On, as by a label of the whole image: some place shows the concept, and perhaps only one."""


class Interventions(NamedTuple):
    """The concepts that were set, as arrays with a last axis over all of a model's concepts.

    They have an axis over the images before that, if the images are set differently.

    Attributes:
        states: positive where a concept is switched on, negative where off, and else 0.
        scores: the score that a concept was given, and else NaN.
    """

    states: Any
    scores: Any

    @classmethod
    def of_states(cls, states: Any) -> "Interventions":
        return cls(states, np.full(states.shape[-1], np.nan, np.float32))

    @classmethod
    def of(cls, values: Values, names: Names, takes_scores: bool = False) -> "Interventions":
        """One value of a group switches its rivals off, and the last value left is on."""
        states, scores = cls.of_states(np.zeros(len(names.concepts), np.int8))
        for name, value in by_concept(values, names).items():
            at = positions(name, names.concepts)
            if isinstance(value, bool | np.bool_):
                states[at] = ON if value else OFF
            else:
                scores[at] = _checked_score(name, value, takes_scores)
        for group in names.groups:
            members = np.array(group.positions(names.concepts))
            on, left = members[states[members] == ON], members[states[members] != OFF]
            if len(on) > 1:
                both = some(names.concepts[at] for at in on)
                raise CbmError(f"{both} cannot both hold: {group.name!r} has one value at a time.")
            if not len(left):
                raise CbmError(
                    f"Every value of {group.name!r} is off, and one must hold. Set it on."
                )
            if len(on) or len(left) == 1:
                states[members] = np.where(members == (on if len(on) else left)[0], ON, OFF)
        return cls(states, scores)

    def applied(self, own: Any, on: Any, off: Any) -> Any:
        """A model's `own` scores, once they are set. On never lowers one, nor does Off raise it."""
        raised = jnp.where(self.states > 0, jnp.maximum(own, on), own)
        switched = jnp.where(self.states < 0, jnp.minimum(own, off), raised)
        return jnp.where(jnp.isnan(self.scores), switched, self.scores)


def by_concept(values: Values, names: Names) -> dict[str, Any]:
    """`values` under the model's own names, with `{"colour": "pink"}` as `"colour: pink": True`."""
    spelled: dict[str, Any] = {}
    for name, value in (values or {}).items():
        if group := names.group_named(name):
            spelled[_concept_of(group, value)] = True
        else:
            spelled[names.concepts[positions(name, names.concepts)[0]]] = value
    return spelled


def _concept_of(group: ConceptGroup, value: Any) -> str:
    for spellings in (group.values, group.concepts):
        for concept, spelling in zip(group.concepts, spellings, strict=True):
            if label_key(spelling) == label_key(str(value)):
                return concept
    raise CbmError(
        f"{group.name!r} is a group of concepts. Set it to one of {some(group.values, 20)}, as in "
        f"{group.concepts[0]!r}."
    )


def _checked_score(name: str, value: Any, takes_scores: bool) -> float:
    if not takes_scores:
        raise CbmError(f"{name!r} is set to {value!r}. This model takes True or False.")
    if not (isinstance(value, numbers.Real) and np.isfinite(float(value))):
        raise CbmError(f"{name!r} is set to {value!r}. Give True, False or a finite score.")
    if isinstance(value, numbers.Integral) and value in (0, 1):
        raise CbmError(
            f"{name!r} is set to {value}. Give {bool(value)} to switch it "
            f"{'on' if value else 'off'}, or {float(value)} for that score."
        )
    return float(value)
