"""What an explanation says of the concepts that were set."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from scipy.special import expit

from cbm_jax.data.table import Moments
from cbm_jax.models.explanation import Correction, Explanation, Names
from cbm_jax.models.naming import positions

E = TypeVar("E", bound=Explanation)


def with_corrections(
    explanation: E,
    values: Mapping[str, Any] | None,
    names: Names,
    weight: np.ndarray,
    shifts: Mapping[str, np.ndarray] | None = None,
) -> E:
    """The explanation with its `corrections` listed.

    `weight` is classes × concepts. `shifts` has, for values that were taken as evidence, what each
    added to the classes' logits.
    """
    if not values:
        return explanation
    predicted, corrections = names.classes.index(explanation.label), []
    for name, value in values.items():
        at = positions(name, names.concepts)
        groups = (group.positions(names.concepts) for group in names.groups)
        rivals = [k for members in groups if at[0] in members for k in members if k != at[0]]
        of_rivals = weight[predicted, rivals].mean() if rivals else 0
        corrections.append(
            Correction(
                concept=names.concepts[at[0]],
                value=bool(value) if isinstance(value, bool | np.bool_) else float(value),
                weight=float(weight[predicted, at].sum() - of_rivals),
                has_weight=bool(weight[:, at + rivals].any()),
                shift=None if shifts is None else float(shifts[name][predicted]),
            )
        )
    return replace(explanation, corrections=tuple(corrections))


def set_probabilities(
    values: Mapping[str, Any] | None, concepts: list[str], moments: Moments
) -> np.ndarray:
    """For each concept the probability that `values` gives it, or NaN if it keeps its own."""
    probabilities = np.full(len(concepts), np.nan)
    for name, value in (values or {}).items():
        at = positions(name, concepts)
        is_switch = isinstance(value, bool | np.bool_)
        probabilities[at] = (
            value if is_switch else expit(moments.mean[at] + value * moments.std[at])
        )
    return probabilities
