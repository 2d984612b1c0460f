"""Holding out the same share of every class."""

import hashlib
from collections.abc import Sequence

import numpy as np

SPLITS = ("train", "val", "test")
SPLIT_OF_NAME = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
TEST_SHARE = 0.2  # where the data has no test split


def stratified_holdout(
    labels: np.ndarray, share: float, seed: int, groups: np.ndarray | None = None
) -> np.ndarray:
    """Mark about `share` of each class: at least one of its rows, but never its last.

    With `groups`, such as each row's patient, whole groups are marked in place of rows.
    """
    strata, unit = _units(labels, groups)
    return (place_in_class(strata, seed) < _quota(strata, share))[unit]


def holdout_by_name(
    labels: np.ndarray, names: Sequence[str], share: float, groups: np.ndarray | None = None
) -> np.ndarray:
    """Like `stratified_holdout`, but stable as the data changes.

    It goes by a hash of each row's name, so adding or removing a row moves at most one other.

    The rows of a group share their name.
    """
    strata, unit = _units(labels, groups)
    hashes = b"".join(hashlib.sha256(name.encode()).digest()[:8] for name in names)
    keys = np.empty(len(strata), "<u8")
    keys[unit] = np.frombuffer(hashes, "<u8")
    return (_place_by(keys, strata) < _quota(strata, share))[unit]


def stratified_fold(
    labels: np.ndarray, fold: int, folds: int, seed: int, groups: np.ndarray | None = None
) -> np.ndarray:
    """Mark one of `folds` disjoint parts of each class. A class's only row or group is in none."""
    strata, unit = _units(labels, groups)
    several = np.bincount(strata)[strata] > 1
    return (several & ((place_in_class(strata, seed) + strata) % folds == fold))[unit]


def rarest_label(present: np.ndarray) -> np.ndarray:
    """A stratum for each row of rows × labels: its rarest label, or with none, the commonest."""
    counts = present.sum(axis=0)
    by_rarity = np.argsort(counts, kind="stable")
    return np.where(present.any(axis=1), by_rarity[present[:, by_rarity].argmax(1)], by_rarity[-1])


def place_in_class(labels: np.ndarray, seed: int) -> np.ndarray:
    """Each row's position in a shuffle of its class."""
    return _place_by(np.random.default_rng(seed).random(len(labels)), labels)


def _units(labels: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """What is split, rows or groups: each one's class, and each row's index among them.

    A group with rows of several classes counts as the rarest of them.
    """
    if groups is None:
        return labels, np.arange(len(labels))
    unit = np.unique(groups, return_inverse=True)[1]
    order = np.lexsort((labels, np.bincount(labels)[labels], unit))
    return labels[order[np.unique(unit[order], return_index=True)[1]]], unit


def _quota(labels: np.ndarray, share: float) -> np.ndarray:
    counts = np.bincount(labels)
    return np.minimum(np.maximum(np.round(share * counts), 1), counts - 1)[labels]


def _place_by(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    order = np.lexsort((keys, labels))
    place = np.empty(len(labels), np.int64)
    place[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return place
