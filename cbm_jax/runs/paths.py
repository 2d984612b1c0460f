"""A cross-validated path on anyone's concept activations, from a file to a folder of results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cbm_jax import devices, progress
from cbm_jax.data.labels import as_labels
from cbm_jax.data.origin import Json
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError, argument, some
from cbm_jax.io import checksums
from cbm_jax.io.arrays import read_bundle
from cbm_jax.io.files import staged, write_csv, write_json
from cbm_jax.metrics.anec import accuracies
from cbm_jax.report.lettering import save_figure
from cbm_jax.report.paths import plot_cv, plot_path
from cbm_jax.runs import run_folder
from cbm_jax.runs.claims import claimed
from cbm_jax.solver.cross_validation import CrossValidation, cv_path
from cbm_jax.solver.inputs import label_matrix
from cbm_jax.solver.path import elastic_net_path
from cbm_jax.solver.resampling import Stability, stability

_STABILITY = "stability.csv"
_FILES = ("heads.npz", "cv.png", "path.png", _STABILITY, run_folder.METRICS)
_OPTIONAL = ("X_test", "y_test", "concepts", "groups", "penalty_factor")


def path_of_file(data: Path, out: Path, *, overwrite: bool, **settings: Any) -> Json:
    if run_folder.is_run(out):
        raise CbmError(f"{out} holds a run. Name another {argument('out')}.")
    if not overwrite:
        run_folder.require_no_results(out)
    with claimed(out):
        return _fit_and_write(data, out, **settings)


def _fit_and_write(
    data: Path,
    out: Path,
    *,
    l1_ratio: Sequence[float],
    label: str | None,
    resamples: int | None,
    cross_validation: dict[str, Any],
    **options: Any,
) -> Json:
    """`cross_validation` holds the arguments of `cv_path` alone, and `options` the solver's."""
    arrays = read_bundle(data, ("X_train", "y_train"), _OPTIONAL)
    options |= {name: arrays.get(name) for name in ("concepts", "penalty_factor")}
    y, groups = arrays["y_train"], arrays.get("groups")
    try:
        raw = Table.of(arrays["X_train"], "X_train")
        X = raw.then(raw.moments.standardizer())
        test = _test_rows(arrays, raw, options["multilabel"])
        drawn = _class_named(label, y, len(X), options["multilabel"])
        progress.say("Cross-validating the path")
        cv = cv_path(X, y, l1_ratio=l1_ratio, groups=groups, **cross_validation, **options)
    except CbmError as error:
        raise CbmError(f"{data}: {error}") from error

    row = list(l1_ratio).index(cv.best.l1_ratio)
    options["l1_ratio"] = cv.best.l1_ratio
    heads = elastic_net_path(X, y, cv.lambdas[row], **options)
    metrics = _record(cv, row, test)
    firmness = None
    if resamples:
        drawing = {"resamples": resamples, "groups": groups, "seed": cross_validation["seed"]}
        firmness = stability(X, y, lam=cv.one_se.lam, **drawing, **options)
    if devices.is_main_host():
        mean, std = raw.moments
        saved: Json = {"mean": mean, "std": np.where(std > 0, std, 1), "classes": cv.best.classes}
        for name, head in {"best": cv.best, "one_se": cv.one_se}.items():
            saved |= {f"weight_{name}": head.weight, f"bias_{name}": head.bias}
        with checksums.recording(out, *_FILES):
            with staged(out / "heads.npz") as draft:
                np.savez_compressed(draft, **saved)
            save_figure(plot_cv(cv), out / "cv.png", dpi=150)
            save_figure(plot_path(heads, drawn), out / "path.png", dpi=150)
            (out / _STABILITY).unlink(missing_ok=True)
            if firmness and (rows := _stability_rows(firmness)):
                write_csv(out / _STABILITY, rows)
            write_json(out / run_folder.METRICS, metrics)
    return metrics


def _test_rows(
    arrays: dict[str, np.ndarray], train: Table, multilabel: bool
) -> tuple[Table, np.ndarray] | None:
    """The file's held-out rows, if any. They are only scored: nothing is chosen on them."""
    if not (given := [name for name in ("X_test", "y_test") if name in arrays]):
        return None
    if len(given) == 1:
        raise CbmError(f"X_test and y_test go together, and only {given[0]} is there.")
    table = Table.of(arrays["X_test"], "X_test")
    if table.width != train.width:
        raise CbmError(f"X_train has {train.width} columns, and X_test has {table.width}.")
    table.require_finite()
    y = (label_matrix if multilabel else as_labels)(arrays["y_test"], len(table), "y_test")
    if multilabel and y.shape[1:] != arrays["y_train"].shape[1:]:
        raise CbmError("y_test and y_train have different numbers of labels.")
    return table.then(train.moments.standardizer()), y


def _class_named(text: str | None, y: np.ndarray, rows: int, multilabel: bool) -> Any:
    if text is None:
        return None
    if multilabel:
        classes = list(range(label_matrix(y, rows, "y_train").shape[1]))
    else:
        classes = np.unique(as_labels(y, rows, "y_train")).tolist()
    if text not in (by_text := {str(label): label for label in classes}):
        raise CbmError(f"There is no class {text!r}. y_train has {some(classes)}.")
    return by_text[text]


def _record(cv: CrossValidation, row: int, test: tuple[Table, np.ndarray] | None) -> Json:
    curves = ("lambdas", "mean", "standard_error", "nec")
    record: Json = {"measure": cv.measure, "folds": int(cv.folds.max()) + 1}
    record |= {"l1_ratio": cv.l1_ratio} | {name: getattr(cv, name).tolist() for name in curves}
    for name, head in {"best": cv.best, "one_se": cv.one_se}.items():
        at = row, cv.lambdas[row].tolist().index(head.lam)
        record[name] = head.evidence() | {
            "mean": cv.mean[at],
            "standard_error": cv.standard_error[at],
        }
        if test and head.multilabel:
            right = head.predict(test[0]) == (test[1] >= 0.5)
            record[name]["test_accuracy"] = float(right[~np.isnan(test[1])].mean())
        elif test:
            record[name]["test_accuracy"] = accuracies({0: head}, *test)[0]
    return record


def _stability_rows(found: Stability) -> list[Json]:
    """For each class, the concepts that were ever chosen, the firmest first."""
    head, frequency = found.head, found.frequency
    concepts = head.concepts or range(frequency.shape[1])
    return [
        {
            "class": label,
            "concept": concepts[k],
            "frequency": frequency[c, k],
            "weight": float(head.weight[c, k]),
        }
        for c, label in enumerate(head.classes.tolist())
        for k in np.argsort(-frequency[c], kind="stable").tolist()
        if frequency[c, k] or head.weight[c, k]
    ]
