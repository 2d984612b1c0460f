"""Checks on what users hand to the solver."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cbm_jax.data.checks import as_numbers, column_names
from cbm_jax.data.labels import encode_labels
from cbm_jax.data.limits import require_memory
from cbm_jax.data.table import Moments, Table
from cbm_jax.errors import CbmError, some
from cbm_jax.solver.columns import in_order
from cbm_jax.solver.losses import Sigmoids, Softmax
from cbm_jax.solver.training_set import TrainingSet

ClassWeight = Literal["balanced"] | Mapping[Any, float] | None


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


def require_positive(name: str, value: Any, most: float = np.inf) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) <= most or value == np.inf:
        limit = "" if most == np.inf else f" and at most {most:g}"
        raise CbmError(f"{name} must be a number above 0{limit}, but is {value!r}.")


def nec_targets(nec: int | Iterable[int]) -> list[int]:
    """Distinct targets, in rising order."""
    targets = list(nec) if isinstance(nec, Iterable) else [nec]
    if not targets or not all(
        isinstance(t, numbers.Real) and t >= 1 and t % 1 == 0 for t in targets
    ):
        raise CbmError(f"nec must be one or more whole numbers from 1 up, but is {nec!r}.")
    return sorted({int(target) for target in targets})


def checked_lambdas(lambdas: Any) -> list[float]:
    try:
        values = np.array(list(lambdas) if np.iterable(lambdas) else [lambdas], float)
    except (TypeError, ValueError) as error:
        raise CbmError(f"lambdas must be numbers: {error}") from error
    if values.ndim != 1 or not len(values):
        raise CbmError(f"lambdas must be a list of numbers, but has shape {values.shape}.")
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values <= 0))):
        raise CbmError(f"lambdas[{bad[0]}] is {values[bad[0]]}. Each must be finite and above 0.")
    return values.tolist()


def training_set(X: Any, y: Any, options: Options) -> TrainingSet:
    table = Table.of(X)
    names = column_names(X) if options.concepts is None else list(options.concepts)
    if names is not None and len(names) != table.width:
        raise CbmError(f"concepts has {len(names)} names, and X has {table.width} columns.")
    weights = np.ones(len(table))
    if options.sample_weight is not None:
        weights = np.asarray(options.sample_weight, float)
    if weights.shape != (len(table),):
        raise CbmError(f"sample_weight has shape {weights.shape}, and X has {len(table)} rows.")
    _require_weights("sample_weight", weights)
    read_targets = _several_labels if options.multilabel else _one_class
    classes, targets, weights = read_targets(y, weights, options.class_weight)
    require_memory(  # before the first pass over X, for its moments
        8 * len(classes) * table.width * table.dtype.itemsize,  # weights, gradients, steps
        f"Solving for {len(classes):,} classes × {table.width:,} columns",
        "Check that y holds classes, or use fewer columns.",
    )
    (mean, std), centre = table.moments, table.moments.mean
    if mean.dtype != table.dtype:
        table, centre = table.then(Moments(mean, np.ones_like(mean)).standardizer()), 0 * mean
    return TrainingSet(
        table=table,
        centre=centre.astype(table.dtype),
        mean=mean.astype(float),
        std=std.astype(table.dtype),
        loss=Sigmoids() if options.multilabel else Softmax(),
        targets=targets.astype(table.dtype if options.multilabel else np.int32),
        weights=weights / weights.sum(axis=-1, keepdims=True),
        classes=classes,
        concepts=None if names is None else tuple(map(str, names)),
    )


def label_matrix(y: Any, rows: int, name: str = "y") -> np.ndarray:
    """Rows × labels, from 0 to 1, with NaN where a label is blank or −1 (uncertain)."""
    labels = np.array(as_numbers(y, name), np.float64)
    if labels.ndim != 2 or len(labels) != rows or not labels.size:
        raise CbmError(
            f"With multilabel=True, {name} must be {rows:,} rows × labels, but has shape "
            f"{labels.shape}."
        )
    if (labels == -1).any() and not (labels == 0).any():
        raise CbmError(
            f"{name} holds −1 and no 0. −1 means uncertain here. For absent, pass {name} > 0."
        )
    labels[labels == -1] = np.nan
    if len(bad := np.argwhere((labels < 0) | (labels > 1))):
        row, column = bad[0]
        raise CbmError(
            f"{name}[{row}, {column}] is {labels[row, column]:g}. A label is from 0 to 1, or NaN "
            "or −1 if it is unknown."
        )
    return labels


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


def _one_class(y: Any, weights: np.ndarray, class_weight: ClassWeight) -> tuple[np.ndarray, ...]:
    """The classes, each row's index into them, and the rows' weights."""
    classes, labels = encode_labels(y, len(weights))
    if len(classes) < 2:
        raise CbmError(f"y holds only one class, {classes.tolist()[0]!r}. Two are needed.")
    totals = np.bincount(labels, weights)
    factors = _class_factors(class_weight, classes.tolist(), totals)
    if not (totals * factors).all():
        empty = classes[totals * factors == 0].tolist()
        raise CbmError(f"Every row of class {some(empty)} has zero weight. Drop those rows.")
    return classes, labels, weights * factors[labels]


def _several_labels(
    y: Any, weights: np.ndarray, class_weight: ClassWeight
) -> tuple[np.ndarray, ...]:
    """The labels' names, and targets and weights as labels × rows."""
    labels = label_matrix(y, len(weights)).T
    classes = np.array(column_names(y) or range(len(labels)))
    targets, weights = np.nan_to_num(labels), weights * ~np.isnan(labels)
    present, absent = (targets * weights).sum(axis=1), ((1 - targets) * weights).sum(axis=1)
    for total, never in ((present, "present"), (absent, "absent")):
        if not total.all():
            raise CbmError(
                f"The label {some(classes[total == 0].tolist())} is never {never} in y, so nothing "
                "can be learnt about it. Drop that column."
            )
    if class_weight == "balanced":
        factors = absent / present
    else:
        factors = _class_factors(class_weight, classes.tolist(), present)
        if not factors.all():
            raise CbmError("With multilabel=True, every factor of class_weight must be above 0.")
    # A factor weighs a label's positive part, and a soft label is partly positive.
    positive = factors[:, None] * targets
    return classes, positive / (positive + 1 - targets), weights * (positive + 1 - targets)


def _class_factors(class_weight: ClassWeight, classes: list[Any], totals: np.ndarray) -> np.ndarray:
    if class_weight == "balanced":
        return 1 / np.where(totals > 0, totals, 1)
    if class_weight is not None and not isinstance(class_weight, Mapping):
        raise CbmError(f'class_weight must be "balanced" or a mapping, but is {class_weight!r}.')
    given = class_weight or {}
    if unknown := [label for label in given if label not in classes]:
        raise CbmError(f"class_weight names {some(unknown)}, and y holds {some(classes)}.")
    factors = np.array([given.get(label, 1) for label in classes], float)
    _require_weights("class_weight", factors)
    return factors


def _require_weights(name: str, weights: np.ndarray) -> None:
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise CbmError(f"{name}[{bad[0]}] is {weights[bad[0]]}. Weights are finite and at least 0.")
