"""Class labels: strings or whole numbers, in any order and with any gaps."""

import numbers
from typing import Any

import numpy as np

from cbm_jax.data.names import name_codes
from cbm_jax.errors import CbmError, some, warn

_MATRIX_HINT = (
    " If it is one-hot, pass {}.argmax(axis=1). For several labels a row, multilabel=True."
)


def as_labels(y: Any, rows: int, name: str = "y") -> np.ndarray:
    """`y` as a vector of `rows` labels."""
    labels = np.asarray(y)
    if labels.dtype.kind == "U" and not isinstance(y, np.ndarray):  # a NaN would become "nan"
        labels = np.asarray(y, object)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        hint = _MATRIX_HINT.format(name) if labels.ndim == 2 else ""
        raise CbmError(f"{name} must hold one label a row, but has shape {labels.shape}.{hint}")
    if len(labels) != rows:
        raise CbmError(f"{name} has {len(labels):,} labels, and its matrix has {rows:,} rows.")
    if labels.dtype.kind in "OT":
        kind = str if any(isinstance(label, str) for label in labels) else numbers.Real
        if odd := [i for i, label in enumerate(labels) if not isinstance(label, kind)]:
            raise CbmError(f"{name}[{odd[0]}] is {labels[odd[0]]!r}. Give that row a label.")
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "S":
        try:
            labels = np.strings.decode(labels, "utf-8")
        except UnicodeDecodeError as error:
            raise CbmError(f"{name} holds bytes that are not UTF-8. Decode them first.") from error
    if labels.dtype.kind not in "biufU":
        raise CbmError(f"{name} must hold strings or whole numbers, not {labels.dtype}.")
    if labels.dtype.kind == "f":
        if len(bad := np.flatnonzero(~np.isfinite(labels) | (labels != labels.round()))):
            raise CbmError(
                f"{name}[{bad[0]}] is {labels[bad[0]]}. Labels are strings or whole numbers."
            )
        labels = labels.astype(np.int64)
    return labels


def encode_labels(y: Any, rows: int, name: str = "y") -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's index into them."""
    return np.unique(as_labels(y, rows, name), return_inverse=True)


def name_classes(classes: np.ndarray, names: list[str] | None) -> list[Any]:
    """The sorted `classes` as they are, or by `names`: label i has the i-th name."""
    if names is None:
        return classes.tolist()
    if classes.dtype.kind not in "iu" or classes[0] < 0 or classes[-1] >= len(names):
        raise CbmError(
            f"{len(names)} class names stand for the labels 0 to {len(names) - 1}, but the labels "
            f"run from {classes[0]} to {classes[-1]}."
        )
    if len(classes) == len(names) - 1 == classes[-1] + 1:
        raise CbmError(
            f"{len(names)} class names are given for the labels 0 to {classes[-1]}. If "
            f"{names[0]!r} is a heading, remove it; otherwise remove {names[-1]!r}."
        )
    if unused := np.delete(np.array(names, object), classes).tolist():
        warn(f"No row has the class {some(unused)}. Check that label 0 is {names[0]!r}.")
    return name_codes([str(label) for label in classes], [names[label] for label in classes])
