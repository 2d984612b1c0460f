"""Training, validation and test data together."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cbm_jax.data.data import ConceptData
from cbm_jax.data.splits import stratified_fold, stratified_holdout
from cbm_jax.data.targets import has_both_values
from cbm_jax.errors import CbmError, some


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
            data.require_same_task(self.train.multilabel, "train")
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
        if val.targets is not None:
            _require_every_class(train)
            if not has_both_values(val.targets).any():
                raise CbmError(
                    "No label is present in one validation image and absent in another, so no "
                    "threshold can be chosen. Give more validation images."
                )
        return train, val

    def _held_out(
        self, seed: int, share: float, fold: tuple[int, int] | None
    ) -> tuple[ConceptData, ConceptData]:
        y, groups = self.train.strata, self.train.groups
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
    if (targets := train.targets) is None:
        if len(classes) < 2:
            raise CbmError(f"The labels hold only one class, {classes[0]!r}. Two are needed.")
    elif always := np.flatnonzero(~has_both_values(targets)).tolist():
        raise CbmError(
            f"No training example is known to lack {some(classes[i] for i in always)}. Mark some "
            "with 0, or leave the label out."
        )


def _require_same_columns(data: ConceptData, train: ConceptData, split: str) -> None:
    for name in data.sources.keys() & train.sources.keys():
        shape, wanted = data.sources[name].shape[1:], train.sources[name].shape[1:]
        if shape != wanted:
            raise CbmError(f"A row of {name} has shape {wanted} in train, and {shape} in {split}.")
        data.require_columns(train.origins[name])
