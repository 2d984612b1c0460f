"""Checking what a user gives as labels and arrays, and putting it in the forms that are used."""

import numbers
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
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


def column_names(table: Any) -> list[str] | None:
    """The names of a DataFrame's columns. Arrays have none, nor do columns that are numbered."""
    names = list(getattr(table, "column_names", getattr(table, "columns", ())))
    return names if names and all(isinstance(name, str) for name in names) else None


def as_numbers(array: Any, name: str) -> np.ndarray:
    """`array` as a NumPy array of real numbers, without a copy if it is one or a memory map."""
    try:
        if hasattr(array, "isna"):  # pandas' own missing value is not a number to NumPy
            array = array.to_numpy(float, na_value=np.nan) if array.isna().any(axis=None) else array
        result = np.asanyarray(array.toarray() if hasattr(array, "toarray") else array)
        if result.dtype == object:
            result = result.astype(float)
    except (ValueError, TypeError, RuntimeError) as error:
        raise CbmError(f"{name} must hold numbers only: {error}") from error
    if result.dtype.kind not in "biuf" and result.dtype != ml_dtypes.bfloat16:
        raise CbmError(f"{name} must hold real numbers, but its dtype is {result.dtype}.")
    if np.ma.is_masked(result):
        return np.ma.filled(result.astype(float), np.nan)
    return result if isinstance(result, np.memmap) else np.asarray(result)


def require_shape(array: Any, name: str, axes: Mapping[str, int | None]) -> None:
    """Refuse an array of another shape.

    `axes` names each axis, with the size that it must have or `None` for any.
    """
    sizes = list(axes.values())
    fits = array.ndim == len(axes) and all(
        size > 0 and wanted in (None, size) for size, wanted in zip(array.shape, sizes, strict=True)
    )
    if not fits:
        wanted = " × ".join(
            axis if size is None else f"{size} {axis}" for axis, size in axes.items()
        )
        raise CbmError(f"{name} must be {wanted}, but its shape is {array.shape}.")


def require_finite(array: np.ndarray, name: str) -> None:
    """Refuse an array with a NaN or an infinity, saying where.

    A memory map is not read here. Its rows are checked as they are used.
    """
    if isinstance(array, np.memmap) or array.dtype.kind in "biu":
        return
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        where = np.argwhere(~np.isfinite(array))[0].tolist()
        raise CbmError(f"{name}{where} is {array[tuple(where)]}. Mend or drop that row.")


def as_list(values: Iterable[Any], name: str) -> list[Any]:
    """Names as a list of Python values, which JSON can hold."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise CbmError(f"{name} must be a list of names, but is {values!r}.")
    return [value.item() if hasattr(value, "item") else value for value in values]


def encode_classes(labels: Any, classes: Iterable[Any] | None) -> tuple[list[Any], np.ndarray]:
    """The classes, and each row's index into them.

    Whole numbers beside class names that are text are taken as indices already.
    """
    if np.ndim(labels) == 0 or not len(labels):
        raise CbmError(f"labels must hold one label for each example, but is {labels!r}.")
    given = as_labels(labels, len(labels), "labels")
    found, indices = np.unique(given, return_inverse=True)
    if classes is None:
        return found.tolist(), indices.astype(np.int32)
    names = as_list(classes, "classes")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise CbmError(f"classes lists {some(repeated)} more than once.")
    if given.dtype.kind in "iub" and all(isinstance(name, str) for name in names):
        if found[0] < 0 or found[-1] >= len(names):
            raise CbmError(
                f"{len(names)} class names stand for the labels 0 to {len(names) - 1}, but the "
                f"labels run from {found[0]} to {found[-1]}."
            )
        return names, given.astype(np.int32)
    position = {name: at for at, name in enumerate(names)}
    if unknown := [label for label in found.tolist() if label not in position]:
        raise CbmError(f"labels holds {some(unknown)}, and classes only {some(names)}.")
    return names, np.array([position[label] for label in found.tolist()], np.int32)[indices]


def name_concepts(given: Iterable[str] | None, columns: list[str] | None, count: int) -> list[str]:
    """The names that were given, or else a DataFrame's, or else `concept 0`, `concept 1`, …"""
    if given is None:
        return columns or [f"concept {i}" for i in range(count)]
    names = [str(name) for name in as_list(given, "concepts")]
    if columns and columns != names and set(columns) == set(names):
        raise CbmError(
            "concepts names the DataFrame's columns in another order. Leave out concepts, or "
            "reorder the columns."
        )
    return names


def concepts_by_class(matrix: Any, classes: list[Any], concepts: list[str]) -> list[list[int]]:
    """From a 0/1 matrix of classes × concepts, the positions of each class's concepts."""
    if hasattr(matrix, "loc") and set(matrix.index) == set(classes):
        matrix = matrix.loc[classes]
    if set(column_names(matrix) or ()) == set(concepts):
        matrix = matrix[concepts]
    values = as_numbers(matrix, "class_attributes")
    require_shape(values, "class_attributes", {"classes": len(classes), "concepts": len(concepts)})
    if len(odd := np.argwhere((values != 0) & (values != 1))):
        raise CbmError(
            f"class_attributes{odd[0].tolist()} is {values[tuple(odd[0])]}. Give 0 or 1."
        )
    if bare := [name for name, row in zip(classes, values, strict=True) if not row.any()]:
        raise CbmError(f"class_attributes gives no concept to {some(bare)}. Mark some with 1.")
    return [np.flatnonzero(row).tolist() for row in values]


def with_columns(table: Any, wanted: list[str] | None) -> Any:
    """A DataFrame's `wanted` columns, in that order, as an array. Other input stays as it is."""
    if wanted is None or (columns := column_names(table)) is None:
        return table
    if absent := [name for name in wanted if name not in columns]:
        raise CbmError(f"features lacks the columns {some(absent)}, which the model was fitted on.")
    return as_numbers(table if columns == wanted else table[wanted], "features")
