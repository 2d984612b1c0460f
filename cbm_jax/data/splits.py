"""Splitting examples, and the `Splits` that hold the parts."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cbm_jax.data.data import ConceptData
from cbm_jax.errors import CbmError, some
from cbm_jax.strata import shuffled_place, sorted_place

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
    return (shuffled_place(strata, seed) < _quota(strata, share))[unit]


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
    return (sorted_place(strata, keys) < _quota(strata, share))[unit]


def stratified_fold(
    labels: np.ndarray, fold: int, folds: int, seed: int, groups: np.ndarray | None = None
) -> np.ndarray:
    """Mark one of `folds` disjoint parts of each class. A class's only row or group is in none."""
    strata, unit = _units(labels, groups)
    several = np.bincount(strata)[strata] > 1
    return (several & ((shuffled_place(strata, seed) + strata) % folds == fold))[unit]


def kept_together(groups: np.ndarray | None, digests: np.ndarray | None) -> np.ndarray | None:
    """The `groups` of some rows, joined wherever two rows have the same picture by its digest."""
    if digests is None or len(set(digests)) == len(digests):
        return groups
    rows, links = np.arange(len(digests)), []
    for keys in [digests] if groups is None else [digests, groups]:
        _, first, key_of = np.unique(keys, return_index=True, return_inverse=True)
        links.append(coo_array((np.ones(len(rows)), (rows, first[key_of])), (len(rows),) * 2))
    return connected_components(sum(links), directed=False)[1]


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


@dataclass(frozen=True, kw_only=True)
class Splits:
    """The data of an experiment, for analyses that both train and test.

    Attributes:
        train: what models are fitted on.
        val: what the best epoch and the best settings are chosen on. If this is `None`, each fit
            holds out a share of `train`, chosen by its seed.
        test: what models are judged on.
    """

    train: ConceptData
    val: ConceptData | None = None
    test: ConceptData | None = None

    def __post_init__(self) -> None:
        for name in ("train", "val", "test"):
            data = getattr(self, name)
            if data is None and name != "train":
                continue
            if not isinstance(data, ConceptData):
                raise CbmError(
                    f"{name} must be a ConceptData, but is a {type(data).__name__}. Wrap the "
                    "arrays: ConceptData(labels=…, features=…)."
                )
            data.task.require(self.train.task, "train")
            _require_same_columns(data, self.train, name)
            object.__setattr__(self, name, data.with_classes(self.train.classes, "train"))

    def for_training(
        self, seed: int = 0, share: float = 0.1, fold: tuple[int, int] | None = None
    ) -> tuple[ConceptData, ConceptData]:
        """The examples to fit on, and those to validate on.

        Validation is on `fold` (which one, of how many) of `train` if that is given, else on
        `val`, else on a `share` of each class of `train`.
        """
        _require_every_class(self.train)
        has_val = self.val is not None and not fold
        train, val = (self.train, self.val) if has_val else self._held_out(seed, share, fold)
        assert val is not None
        _require_every_class(train)
        train.task.require_learnable(train.encoded_labels, val.encoded_labels, train.classes)
        return train, val

    def _held_out(
        self, seed: int, share: float, fold: tuple[int, int] | None
    ) -> tuple[ConceptData, ConceptData]:
        y, units = self.train.strata, self.train.source_units
        groups = None if units is None else units[self.train.rows]
        if fold:
            held = stratified_fold(y, *fold, seed=seed, groups=groups)
        else:
            held = stratified_holdout(y, share, seed, groups)
        if not held.any():
            raise CbmError("No image is left for validation. Each class needs at least two.")
        return self.train[~held], self.train[held]

    def require_test(self) -> ConceptData:
        if self.test is None:
            raise CbmError("The data has no test split. Give Splits(train=…, test=…).")
        return self.test

    def with_classes(self, classes: list[Any]) -> "Splits":
        """The same splits, with labels indexed by a model's classes."""
        return replace(self, train=self.train.with_classes(classes, "the model"))


def _require_every_class(train: ConceptData) -> None:
    classes = train.classes
    if absent := np.flatnonzero(train.class_members().sum(axis=0) == 0).tolist():
        raise CbmError(f"There is no training example of {some(classes[i] for i in absent)}.")


def _require_same_columns(data: ConceptData, train: ConceptData, split: str) -> None:
    for name in data.sources.keys() & train.sources.keys():
        shape, wanted = data.sources[name].shape[1:], train.sources[name].shape[1:]
        if shape != wanted:
            raise CbmError(f"A row of {name} has shape {wanted} in train, and {shape} in {split}.")
        data.require_columns(train.origins[name])
