"""The rows that a head is fitted on, with their targets and weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np

from cbm_jax import devices
from cbm_jax.data.splits import place_in_class, rarest_label
from cbm_jax.data.table import Moments, Table
from cbm_jax.solver.losses import Loss, Sigmoids
from cbm_jax.solver.solution import Params

_SAMPLE_ROWS = 50_000
_SAMPLE_ROWS_OF_A_CLASS = 500


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The rounds see `table − centre`, and X as it was given is that plus `mean`.

    The two differ where X has more digits than the rounds: `table` is then centred as it is read.
    A subset keeps the whole's. `targets` and `weights` are as `loss` takes them, with rows last.
    """

    table: Table
    centre: np.ndarray
    mean: np.ndarray  # in float64
    std: np.ndarray
    loss: Loss
    targets: np.ndarray
    weights: np.ndarray
    classes: np.ndarray  # what each row of a head's weights stands for
    concepts: tuple[str, ...] | None

    @property
    def multilabel(self) -> bool:
        return isinstance(self.loss, Sigmoids)

    @property
    def moments(self) -> Moments:
        """Of X as it was given, in the precision of the rounds."""
        return Moments(self.mean.astype(self.table.dtype), self.std)

    def centred(self) -> Self:
        """As if X had been given centred."""
        return replace(self, mean=np.zeros_like(self.mean))

    def centred_batches(self) -> Iterator[tuple[slice, np.ndarray]]:
        """This host's rows, in float64."""
        for at, rows in self.table.batches(devices.host_share(len(self.table)), in_float64=True):
            yield at, rows - self.centre

    def frequencies(self) -> np.ndarray:
        return self.loss.frequencies(self.targets, self.weights, len(self.classes))

    def null_params(self) -> Params:
        weight = np.zeros((len(self.classes), self.table.width), self.table.dtype)
        return Params(weight, self.loss.null_bias(self.frequencies()).astype(weight.dtype))

    def take(self, rows: np.ndarray) -> Self:
        """These rows, with their weights as they are."""
        targets, weights = self.targets[..., rows], self.weights[..., rows]
        return replace(self, table=self.table.take(rows), targets=targets, weights=weights)

    def reweighted(self, factors: np.ndarray) -> Self:
        """With each row's weight multiplied by its factor."""
        weights = self.weights * factors
        totals = weights.sum(axis=-1, keepdims=True)
        return replace(self, weights=weights / np.where(totals > 0, totals, 1))

    def padded(self, rows: range, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The targets and weights of `rows`, filled up to `size` with rows of no weight."""
        padding = [(0, 0)] * (self.targets.ndim - 1) + [(0, size - len(rows))]
        targets = self.targets[..., rows.start : rows.stop]
        weights = self.weights[..., rows.start : rows.stop].astype(self.table.dtype)
        return np.pad(targets, padding), np.pad(weights, padding)

    def sample(self) -> Self | None:
        """Random rows of each stratum, with its whole weight; `None` if that saves little.

        With several hosts it is `None` too, as each would have to read the others' rows.
        """
        if len(self.table) < 4 * _SAMPLE_ROWS or jax.process_count() > 1:
            return None
        strata, weights = self.strata(), self.row_weights()
        quota = max(_SAMPLE_ROWS_OF_A_CLASS, _SAMPLE_ROWS // len(self.classes))
        weighted = np.flatnonzero(weights)
        rows = weighted[place_in_class(strata[weighted], seed=0) < quota]
        if 4 * len(rows) > len(self.table):
            return None
        whole, kept = np.bincount(strata, weights), np.bincount(strata[rows], weights[rows])
        sample = self.take(rows)
        if not sample.weights.sum(axis=-1).all():  # a label that is hardly ever known
            return None
        return sample.reweighted(whole[strata[rows]] / kept[strata[rows]])

    def row_weights(self) -> np.ndarray:
        return np.atleast_2d(self.weights).mean(axis=0)

    def strata(self) -> np.ndarray:
        """Each row's class or, with several labels, its rarest one."""
        return rarest_label(self.targets.T >= 0.5) if self.multilabel else self.targets
