"""What a head is fitted on: the options, and the rows with their targets and weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from cbm_jax import devices
from cbm_jax.data.checks import as_numbers, column_names
from cbm_jax.data.limits import require_memory
from cbm_jax.data.table import Moments, Table
from cbm_jax.errors import CbmError, some
from cbm_jax.solver.inputs import ClassWeight, in_order, require_positive, row_weights
from cbm_jax.solver.losses import Loss, choose_loss
from cbm_jax.solver.solution import Params
from cbm_jax.strata import shuffled_place

_SAMPLE_ROWS = 50_000
_SAMPLE_ROWS_OF_A_CLASS = 500


@dataclass(frozen=True)
class Options:
    """What shapes the problem and its solutions. `elastic_net_path` describes each."""

    l1_ratio: float = 0.99
    tol: float = 1e-2
    max_iter: int = 1000
    nonnegative: bool = False
    sample_weight: Any = None
    class_weight: ClassWeight = None
    multilabel: bool = False
    penalty_factor: Any = None
    grouped: bool = False
    concepts: Sequence[str] | None = None
    own_loss: Loss | None = None  # for a kind of target that `multilabel` cannot name

    def __post_init__(self) -> None:
        require_positive("l1_ratio", self.l1_ratio, most=1)
        require_positive("tol", self.tol)
        require_positive("max_iter", self.max_iter)

    @property
    def l1_scale(self) -> float:
        """Which weights are zero turns on the L1 term, so a small one needs a smaller error."""
        return min(1, 2 * self.l1_ratio)

    @property
    def variant(self) -> tuple[str, ...]:
        """The names of the options that set the problem apart from the paper's."""
        chosen = {
            "nonnegative": self.nonnegative,
            "weighted": self.sample_weight is not None or self.class_weight is not None,
            "penalty_factor": self.penalty_factor is not None,
            "grouped": self.grouped,
        }
        return tuple(name for name, is_on in chosen.items() if is_on)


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

    @classmethod
    def of(cls, X: Any, y: Any, options: Options) -> Self:
        """Check and read what the user gave. The loss is chosen here, and nothing later asks."""
        table, loss = Table.of(X), choose_loss(options.multilabel, options.own_loss)
        names = column_names(X) if options.concepts is None else list(options.concepts)
        if names is not None and len(names) != table.width:
            raise CbmError(f"concepts has {len(names)} names, and X has {table.width} columns.")
        weights = row_weights(options.sample_weight, len(table))
        classes, targets, weights = loss.read(y, weights, options.class_weight)
        require_memory(  # before the first pass over X, for its moments
            8 * len(classes) * table.width * table.dtype.itemsize,  # weights, gradients, steps
            f"Solving for {len(classes):,} classes × {table.width:,} columns",
            "Check that y holds classes, or use fewer columns.",
        )
        (mean, std), centre = table.moments, table.moments.mean
        if mean.dtype != table.dtype:
            table, centre = table.then(Moments(mean, np.ones_like(mean)).standardizer()), 0 * mean
        return cls(
            table=table,
            centre=centre.astype(table.dtype),
            mean=mean.astype(float),
            std=std.astype(table.dtype),
            loss=loss,
            targets=targets.astype(table.dtype if targets.dtype.kind == "f" else np.int32),
            weights=weights / weights.sum(axis=-1, keepdims=True),
            classes=classes,
            concepts=None if names is None else tuple(map(str, names)),
        )

    @property
    def moments(self) -> Moments:
        """Of X as it was given, in the precision of the rounds."""
        return Moments(self.mean.astype(self.table.dtype), self.std)

    def centred(self) -> Self:
        """As if X had been given centred."""
        return replace(self, mean=np.zeros_like(self.mean))

    def derivatives_in_float64(self, params: Params, second: bool) -> tuple[Params, np.ndarray]:
        """As `Rounds.derivatives_in_float64`, by NumPy: slow, but it sees all the digits of X."""
        classes, share = len(params.bias), devices.host_share(len(self.table))
        sums = [np.zeros(params.weight.shape), np.zeros(classes), np.zeros((classes, classes))]
        for at, rows in self.table.batches(share, in_float64=True):
            x, weights = rows - self.centre, self.weights[..., at]
            logits = params.logits(x.T)
            residual = self.loss.value_and_residual(logits, self.targets[..., at], weights)[1]
            sums[0] += residual @ x
            sums[1] += residual.sum(axis=1)
            if second:
                sums[2] += self.loss.bias_hessian(logits, weights)
        weight, bias, hessian = (devices.gather_hosts(part).sum(axis=0) for part in sums)
        return Params(weight, bias), hessian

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

    def padded(self, rows: range, size: int, dtype: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The targets and weights of `rows`, filled up to `size` with rows of no weight."""
        padding = [(0, 0)] * (self.targets.ndim - 1) + [(0, size - len(rows))]
        targets = self.targets[..., rows.start : rows.stop]
        weights = self.weights[..., rows.start : rows.stop].astype(dtype or self.table.dtype)
        return np.pad(targets, padding), np.pad(weights, padding)

    def sample(self) -> Self | None:
        """Random rows of each stratum, with its whole weight; `None` if that saves little.

        With several hosts it is `None` too, as each would have to read the others' rows.
        """
        if len(self.table) < 4 * _SAMPLE_ROWS or jax.process_count() > 1:
            return None
        strata, weights = self.loss.strata(self.targets), self.row_weights()
        quota = max(_SAMPLE_ROWS_OF_A_CLASS, _SAMPLE_ROWS // len(self.classes))
        weighted = np.flatnonzero(weights)
        rows = weighted[shuffled_place(strata[weighted], seed=0) < quota]
        if 4 * len(rows) > len(self.table):
            return None
        whole, kept = np.bincount(strata, weights), np.bincount(strata[rows], weights[rows])
        sample = self.take(rows)
        if not sample.weights.sum(axis=-1).all():  # a label that is hardly ever known
            return None
        return sample.reweighted(whole[strata[rows]] / kept[strata[rows]])

    def row_weights(self) -> np.ndarray:
        return np.atleast_2d(self.weights).mean(axis=0)


def penalty_factors(options: Options, data: TrainingSet) -> np.ndarray:
    """What broadcasts to classes × concepts."""
    given, shape = options.penalty_factor, (len(data.classes), data.table.width)
    if given is None:
        return np.ones(())
    if hasattr(given, "items") and np.ndim(given) < 2:  # a mapping or a Series, by concept
        names, by_name = data.concepts or range(shape[1]), dict(given.items())
        if unknown := [name for name in by_name if name not in names]:
            raise CbmError(f"penalty_factor names {some(unknown)}, and X has {some(names)}.")
        given = [by_name.get(name, 1) for name in names]
    elif column_names(given):
        given = in_order(given, data.concepts or column_names(given) or (), "penalty_factor")
        if set(getattr(given, "index", ())) == set(data.classes.tolist()):
            given = given.loc[data.classes.tolist()]
    factor = np.array(as_numbers(given, "penalty_factor"), float)
    if factor.shape not in (shape[1:], shape):
        raise CbmError(
            f"penalty_factor must have a number for each of {shape[1]} concepts, or be {shape[0]} "
            f"classes × {shape[1]} concepts, but has shape {factor.shape}."
        )
    if len(bad := np.argwhere(~(factor >= 0))):
        place = ", ".join(map(str, bad[0]))
        raise CbmError(
            f"penalty_factor[{place}] is {factor[tuple(bad[0])]}. It must be at least 0."
        )
    if options.grouped and (np.atleast_2d(factor) != np.atleast_2d(factor)[0]).any():
        raise CbmError("With grouped=True, penalty_factor must be the same for every class.")
    return factor
