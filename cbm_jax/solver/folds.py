"""Which rows a fold or a resample leaves out. Every class keeps some rows to be fitted on."""

import numbers
from typing import Any

import numpy as np

from cbm_jax.data.labels import encode_labels
from cbm_jax.data.splits import stratified_fold, stratified_holdout
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.solver.training_set import TrainingSet

NEVER_HELD_OUT = -1


def group_of_rows(groups: Any, rows: int) -> np.ndarray | None:
    return None if groups is None else encode_labels(groups, rows, "groups")[1]


def assign_folds(data: TrainingSet, folds: Any, groups: np.ndarray | None, seed: int) -> np.ndarray:
    """Each row's fold, counted from 0. `folds` is their number, or a name for each row's."""
    rows = len(data.table)
    if np.ndim(folds):
        if groups is not None:
            raise CbmError("folds already names each row's fold. Leave out groups.")
        fold = encode_labels(folds, rows, "folds")[1].astype(np.int64)
        count = int(fold.max()) + 1
    elif isinstance(folds, numbers.Integral) and (count := int(folds)) >= 2:
        fold = np.full(rows, NEVER_HELD_OUT)
        for index in range(count):
            fold[stratified_fold(data.strata(), index, count, seed, groups)] = index
    else:
        raise CbmError(f"folds must be 2 or more, or name a fold for each row, but is {folds!r}.")

    for index in range(count):
        fold[_indispensable(data, fold == index, groups)] = NEVER_HELD_OUT
    filled = np.unique(fold[(fold != NEVER_HELD_OUT) & (data.row_weights() > 0)])
    if len(filled) < 2:
        raise CbmError(
            "Fewer than two folds have rows that can be held out. Each class needs rows in "
            "several folds, and with groups, in several groups."
        )
    if len(filled) < count:
        warn(f"Only {len(filled)} of the {count} folds have rows that can be held out.")
    tested_in = sum(data.reweighted(fold == index).frequencies() > 0 for index in filled)
    if not np.ndim(folds) and len(rare := data.classes[tested_in < len(filled)]):
        warn(
            f"The class {some(rare.tolist())} is too rare to be held out in each of {len(filled)} "
            "folds, so the curve says little about it. Use fewer folds, or more examples."
        )
    elif len(untested := data.classes[tested_in == 0]):
        warn(f"The class {some(untested.tolist())} lies in one fold, so it is never held out.")
    return np.where(np.isin(fold, filled), np.searchsorted(filled, fold), NEVER_HELD_OUT)


def half_of_rows(data: TrainingSet, groups: np.ndarray | None, seed: int) -> np.ndarray:
    """Marks a random half of each class's rows, or of its groups."""
    left_out = stratified_holdout(data.strata(), 0.5, seed, groups)
    return ~left_out | _indispensable(data, left_out, groups)


def _indispensable(
    data: TrainingSet, left_out: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """Those of the rows `left_out` without which a class, or a label's yes or no, would vanish."""
    kept = data.reweighted(~left_out)
    if data.multilabel:
        needed = np.zeros(len(left_out), bool)
        for answer in (data.targets, 1 - data.targets):
            vanished = (answer * kept.weights).sum(axis=1) == 0
            needed |= (answer * data.weights)[vanished].any(axis=0)
    else:
        needed = (kept.frequencies() == 0)[data.targets]
    return needed if groups is None else np.isin(groups, groups[needed])
