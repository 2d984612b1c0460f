"""Accuracy at a fixed number of effective concepts (Srivastava, Yan and Weng 2024)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cbm_jax import devices
from cbm_jax.data.checks import as_labels, column_names
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.metrics.concepts import rank
from cbm_jax.solver.head import Head
from cbm_jax.solver.inputs import in_order, label_matrix, nec_targets
from cbm_jax.solver.nec import NEC_TARGETS, heads_at_nec

DEFAULT_NEC = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class AnecResult:
    """Test accuracy by NEC.

    Attributes:
        accuracy: a fraction for each target that was reached.
        average: the mean over the targets, or `None` if one was not reached.
        heads: by NEC. They take `(X - mean) / std`.
        mean: of each training column.
        std: likewise, but 1 for a constant column.
        auroc: with `multilabel`, the area under the ROC curve for each target, as a mean over the
            labels. `accuracy` is then a mean over the labels too, at a probability of one half.
        average_precision: likewise.
    """

    accuracy: dict[int, float]
    average: float | None
    heads: dict[int, Head] = field(repr=False)
    mean: np.ndarray = field(repr=False)
    std: np.ndarray = field(repr=False)
    auroc: dict[int, float] | None = None
    average_precision: dict[int, float] | None = None


def anec(
    X_train: Any,
    y_train: Any,
    X_test: Any,
    y_test: Any,
    nec: int | Iterable[int] = NEC_TARGETS,
    **options: Any,
) -> AnecResult:
    """Standardise on the training rows, fit a head at each NEC, and test it.

    `options` are those of `fit_at_nec`. The columns of DataFrames are matched by name.
    """
    targets = nec_targets(nec)
    if names := column_names(X_train):
        X_test, options = in_order(X_test, names, "X_test"), {"concepts": names} | options
    train, test = Table.of(X_train, "X_train"), Table.of(X_test, "X_test")
    if train.width != test.width:
        raise CbmError(f"X_train has {train.width} columns, and X_test has {test.width}.")
    if multilabel := options.get("multilabel", False):
        y_test = _test_label_matrix(y_train, len(train), y_test, len(test))
    else:
        y_train = as_labels(y_train, len(train), "y_train")
        y_test = as_labels(y_test, len(test), "y_test")
        _check_test_labels(np.unique(y_train).tolist(), np.unique(y_test).tolist())
    _ = test.moments  # finds a NaN before the solver runs, each host in its own rows

    mean, std = train.moments
    standardize = train.moments.standardizer()
    heads = heads_at_nec(train.then(standardize), y_train, targets, **options)
    test = test.then(standardize)
    measures: dict[str, Any] = (
        _means_over_labels(heads, test, y_test)
        if multilabel
        else {"accuracy": accuracies(heads, test, y_test)}
    )
    return AnecResult(
        **measures,
        average=average(measures["accuracy"], targets),
        heads=heads,
        mean=mean,
        std=np.where(std > 0, std, 1),
    )


def accuracies(heads: Mapping[int, Head], table: Table, y: np.ndarray) -> dict[int, float]:
    """The accuracy of each head, from one pass over the rows."""
    right = np.zeros(len(heads), np.int64)
    for at, rows in table.batches(devices.host_share(len(table)), in_float64=table.is_rounded):
        for i, head in enumerate(heads.values()):
            right[i] += (head.predict(rows) == y[at]).sum()
    totals = devices.gather_hosts(right).sum(axis=0) if heads else right
    return dict(zip(heads, (totals / len(table)).tolist(), strict=True))


def average(accuracy: Mapping[int, float], targets: list[int]) -> float | None:
    if any(target not in accuracy for target in targets):
        return None
    return float(np.mean([accuracy[target] for target in targets]))


def default_nec(reached: Iterable[int]) -> int:
    """The NEC that stands for a model: 5, or the nearest that it has."""
    return min(reached, key=lambda nec: (abs(nec - DEFAULT_NEC), nec))


def anec_record(
    accuracy: Mapping[int, float], heads: Mapping[int, Head], targets: list[int]
) -> dict[str, Any]:
    """The part of `metrics.json` that every set of heads has."""
    nec = default_nec(accuracy) if accuracy else None
    return {
        "accuracy": None if nec is None else accuracy[nec],
        "nec": nec,
        "classifier": str(nec),
        "by_classifier": {str(target): {"accuracy": value} for target, value in accuracy.items()},
        "anec": {str(target): value for target, value in accuracy.items()},
        "anec_avg": average(accuracy, targets),
        "unreached": [target for target in targets if target not in accuracy],
        "variant": sorted({label for head in heads.values() for label in head.variant}),
        "heads": {str(target): head.evidence() for target, head in heads.items()},
    }


def _check_test_labels(train: list[Any], test: list[Any]) -> None:
    known = set(train)
    unseen = [label for label in test if label not in known]
    if unseen == test:
        raise CbmError(f"y_test holds {some(test)} and y_train {some(train)}: none is in both.")
    if unseen:
        warn(f"y_train has no row of {some(unseen)}, so those rows of y_test count as wrong.")


def _test_label_matrix(y_train: Any, train_rows: int, y_test: Any, test_rows: int) -> np.ndarray:
    """The test labels as a matrix whose columns are in the order of those of `y_train`."""
    count, names = label_matrix(y_train, train_rows, "y_train").shape[1], column_names(y_train)
    labels = label_matrix(
        in_order(y_test, names, "y_test") if names else y_test, test_rows, "y_test"
    )
    if labels.shape[1] != count:
        raise CbmError(f"y_train has {count} labels, and y_test has {labels.shape[1]}.")
    one_sided = ~((labels >= 0.5).any(axis=0) & (labels < 0.5).any(axis=0))
    if one_sided.all():
        raise CbmError("No label of y_test is present in one row and absent in another.")
    if one_sided.any():
        left_out = np.array(names or range(count))[one_sided].tolist()
        warn(
            f"In y_test the label {some(left_out)} is never present or never absent, so the means "
            "leave it out."
        )
    return np.where(one_sided, np.nan, labels)


def _means_over_labels(
    heads: Mapping[int, Head], table: Table, labels: np.ndarray
) -> dict[str, dict[int, float]]:
    means: dict[str, dict[int, float]] = {"accuracy": {}, "auroc": {}, "average_precision": {}}
    for nec, head in heads.items():
        by_label = []
        for logits, label in zip(head.logits(table).T, labels.T, strict=True):
            if (known := ~np.isnan(label)).any():
                score, present = logits[known], label[known] >= 0.5
                _, auroc, precision = rank(score, present)
                by_label.append((np.mean((score > 0) == present), auroc, precision))
        for by_nec, value in zip(means.values(), np.mean(by_label, axis=0).tolist(), strict=True):
            by_nec[nec] = value
    return means
