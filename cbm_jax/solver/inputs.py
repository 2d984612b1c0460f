"""Checks on what users hand to the solver."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from cbm_jax.data.checks import as_numbers, column_names
from cbm_jax.errors import CbmError, some

ClassWeight = Literal["balanced"] | Mapping[Any, float] | None


def require_positive(name: str, value: Any, most: float = np.inf) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) <= most or value == np.inf:
        limit = "" if most == np.inf else f" and at most {most:g}"
        raise CbmError(f"{name} must be a number above 0{limit}, but is {value!r}.")


def nec_targets(nec: int | Iterable[int]) -> list[int]:
    """Distinct targets, in rising order."""
    targets = list(nec) if isinstance(nec, Iterable) else [nec]
    if not targets or not all(
        isinstance(t, numbers.Real) and t >= 1 and t % 1 == 0 for t in targets
    ):
        raise CbmError(f"nec must be one or more whole numbers from 1 up, but is {nec!r}.")
    return sorted({int(target) for target in targets})


def checked_lambdas(lambdas: Any) -> list[float]:
    try:
        values = np.array(list(lambdas) if np.iterable(lambdas) else [lambdas], float)
    except (TypeError, ValueError) as error:
        raise CbmError(f"lambdas must be numbers: {error}") from error
    if values.ndim != 1 or not len(values):
        raise CbmError(f"lambdas must be a list of numbers, but has shape {values.shape}.")
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values <= 0))):
        raise CbmError(f"lambdas[{bad[0]}] is {values[bad[0]]}. Each must be finite and above 0.")
    return values.tolist()


def label_matrix(y: Any, rows: int, name: str = "y") -> np.ndarray:
    """Rows × labels, from 0 to 1, with NaN where a label is blank or −1 (uncertain)."""
    labels = np.array(as_numbers(y, name), np.float64)
    if labels.ndim != 2 or len(labels) != rows or not labels.size:
        raise CbmError(
            f"With multilabel=True, {name} must be {rows:,} rows × labels, but has shape "
            f"{labels.shape}."
        )
    if (labels == -1).any() and not (labels == 0).any():
        raise CbmError(
            f"{name} holds −1 and no 0. −1 means uncertain here. For absent, pass {name} > 0."
        )
    labels[labels == -1] = np.nan
    if len(bad := np.argwhere((labels < 0) | (labels > 1))):
        row, column = bad[0]
        raise CbmError(
            f"{name}[{row}, {column}] is {labels[row, column]:g}. A label is from 0 to 1, or NaN "
            "or −1 if it is unknown."
        )
    return labels


def class_factors(weight: ClassWeight, classes: np.ndarray, balanced: np.ndarray) -> np.ndarray:
    """The factor that the option `class_weight` gives each class. The loss says what balances."""
    if weight == "balanced":
        return balanced
    if weight is not None and not isinstance(weight, Mapping):
        raise CbmError(f'class_weight must be "balanced" or a mapping, but is {weight!r}.')
    given, names = weight or {}, classes.tolist()
    if unknown := [label for label in given if label not in names]:
        raise CbmError(f"class_weight names {some(unknown)}, and y holds {some(names)}.")
    return _checked_weights("class_weight", np.array([given.get(n, 1) for n in names], float))


def row_weights(sample_weight: Any, rows: int) -> np.ndarray:
    weights = np.ones(rows) if sample_weight is None else np.asarray(sample_weight, float)
    if weights.shape != (rows,):
        raise CbmError(f"sample_weight has shape {weights.shape}, and X has {rows} rows.")
    return _checked_weights("sample_weight", weights)


def _checked_weights(name: str, weights: np.ndarray) -> np.ndarray:
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise CbmError(f"{name}[{bad[0]}] is {weights[bad[0]]}. Weights are finite and at least 0.")
    return weights


def in_order(table: Any, names: Sequence[str], what: str) -> Any:
    """`table` with its columns in the order of `names`. One without names is left as it is."""
    given = column_names(table)
    if given is None or given == list(names):
        return table
    if missing := [name for name in names if name not in set(given)]:
        raise CbmError(
            f"{what} has no column {some(missing)}, which the training data had. "
            "To go by position instead, pass an array."
        )
    if len(set(given)) < len(given) or len(set(names)) < len(names):
        raise CbmError(f"{what} has its columns in another order, and two of them share a name.")
    if extra := [name for name in given if name not in set(names)]:
        raise CbmError(f"{what} has the column {some(extra)}, which the training data had not.")
    return table.select(list(names)) if hasattr(table, "column_names") else table[list(names)]
