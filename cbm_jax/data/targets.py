"""Several labels an example, as a matrix of examples × labels that holds 1, 0 or `MISSING`."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from cbm_jax.data.checks import as_list, as_numbers, column_names, require_shape
from cbm_jax.data.concept_labels import MISSING
from cbm_jax.errors import CbmError, some


def are_several(labels: Any) -> bool:
    """Whether `labels` gives each example several. A one-hot matrix could mean either."""
    if _are_sets_of_names(labels):
        return not all(len(names) == 1 and not isinstance(names, set) for names in labels)
    try:
        shape = np.shape(labels)
    except ValueError as error:
        raise CbmError(f"The rows of labels differ in length: {error}") from error
    if len(shape) != 2 or shape[1] == 1:
        return False
    if is_one_hot(as_numbers(labels, "labels")):
        raise CbmError(
            "labels is one-hot. For one class an example, pass labels.argmax(axis=1). If each "
            "column is a label of its own, pass multilabel=True."
        )
    return True


def is_one_hot(matrix: np.ndarray) -> bool:
    return bool(((matrix == 1).sum(axis=1) == 1).all() and np.isin(matrix, (0, 1)).all())


def encode_targets(
    labels: Any, classes: Iterable[Any] | None, name: str = "labels"
) -> tuple[list[Any], np.ndarray]:
    """The labels' names, and the matrix. NaN and −1 stand for a label that is not known."""
    names = None if classes is None else as_list(classes, "classes")
    if repeated := [each for each, count in Counter(names or ()).items() if count > 1]:
        raise CbmError(f"classes lists {some(repeated)} more than once.")
    if _are_sets_of_names(labels):
        return _from_sets(labels, names)
    columns = column_names(labels)
    if names and columns and set(names) == set(columns):
        labels = labels[names]
    matrix = np.array(as_numbers(labels, name), float)
    require_shape(matrix, name, {"examples": None, "labels": len(names) if names else None})
    if len(odd := np.argwhere(~(np.isin(matrix, (0, 1, MISSING)) | np.isnan(matrix)))):
        raise CbmError(
            f"{name}{odd[0].tolist()} is {matrix[tuple(odd[0])]:g}. With several labels, "
            "each is 1, 0, or NaN or −1 if it is not known."
        )
    if (matrix == MISSING).any() and not (matrix == 0).any():
        raise CbmError(
            f"{name} holds −1 and no 0. Here −1 means uncertain: if it means absent, pass "
            f"{name} > 0."
        )
    targets = np.where(np.isnan(matrix), MISSING, matrix).astype(np.int8)
    return names or columns or list(range(matrix.shape[1])), targets


def _are_sets_of_names(labels: Any) -> bool:
    """As in `[["rust", "mould"], [], ["rust"]]`."""
    if (
        isinstance(labels, str)
        or not isinstance(labels, Iterable)
        or getattr(labels, "ndim", 1) != 1
    ):
        return False
    return all(
        isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names)
        for names in labels
    )


def _from_sets(labels: Any, names: list[Any] | None) -> tuple[list[Any], np.ndarray]:
    found = sorted({name for present in labels for name in present})
    column = {name: at for at, name in enumerate(names or found)}
    if unknown := [name for name in found if name not in column]:
        raise CbmError(f"labels holds {some(unknown)}, and classes only {some(column)}.")
    if not column:
        raise CbmError("No example has a label. Check labels.")
    targets = np.zeros((len(labels), len(column)), np.int8)
    for row, present in zip(targets, labels, strict=True):
        row[[column[name] for name in present]] = 1
    return list(column), targets
