"""Holding out the same share of every class."""

import numpy as np

SPLITS = ("train", "val", "test")
TEST_SHARE = 0.2  # where the data has no test split


def stratified_holdout(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Mark about `share` of each class: at least one of its rows, but never its last."""
    counts = np.bincount(labels)
    quota = np.minimum(np.maximum(np.round(share * counts), 1), counts - 1)
    return place_in_class(labels, seed) < quota[labels]


def stratified_fold(labels: np.ndarray, fold: int, folds: int, seed: int) -> np.ndarray:
    """Mark one of `folds` disjoint parts of each class. A class's only row is in none."""
    several = np.bincount(labels)[labels] > 1
    return several & ((place_in_class(labels, seed) + labels) % folds == fold)


def place_in_class(labels: np.ndarray, seed: int) -> np.ndarray:
    """Each row's position in a shuffle of its class."""
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    place = np.empty(len(labels), np.int64)
    place[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return place
