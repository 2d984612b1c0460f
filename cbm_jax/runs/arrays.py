"""`cbm anec` and `cbm path`: from anyone's concept activations to a folder of results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cbm_jax import devices, progress
from cbm_jax.data.checks import as_labels
from cbm_jax.data.origin import Json
from cbm_jax.data.table import Moments, Table
from cbm_jax.drawing import in_every_format, save_figure
from cbm_jax.errors import CbmError, argument, some
from cbm_jax.io.arrays import read_bundle
from cbm_jax.io.checksums import checksum
from cbm_jax.io.files import staged, write_csv, write_json
from cbm_jax.io.outputs import Output
from cbm_jax.methods.base import HeadSettings
from cbm_jax.methods.bottleneck import search_history
from cbm_jax.metrics.anec import accuracies, anec, anec_record
from cbm_jax.report.paths import plot_cv, plot_path
from cbm_jax.report.results import Results
from cbm_jax.runs import run_folder
from cbm_jax.runs.checkpoints import UNFINISHED, resumable
from cbm_jax.runs.claims import claimed
from cbm_jax.solver.cross_validation import CrossValidation, Stability, cv_path, stability
from cbm_jax.solver.inputs import label_matrix
from cbm_jax.solver.path import elastic_net_path
from cbm_jax.training.checkpoints import Checkpoints

_NAMES = ("X_train", "y_train", "X_test", "y_test")
_OPTIONAL_FOR_PATH = ("X_test", "y_test", "concepts", "groups", "penalty_factor")
_HEADS, _STABILITY = "heads.npz", "stability.csv"
_ANEC_FILES = (UNFINISHED, _HEADS, *in_every_format("anec"), run_folder.METRICS)
_PATH_FILES = (_HEADS, *in_every_format("cv", "path"), _STABILITY, run_folder.METRICS)


def anec_of_file(data: Path, out: Path, settings: HeadSettings, overwrite: bool) -> Json:
    """Accuracy by NEC, written to `out`. Returns the content of `metrics.json`."""
    output = _output(out, _ANEC_FILES, overwrite)
    with claimed(out), resumable(out) as checkpoints:
        return _fit_heads(data, output, settings, checkpoints)


def _fit_heads(
    data: Path, output: Output, settings: HeadSettings, checkpoints: Checkpoints
) -> Json:
    arrays = read_bundle(data, _NAMES, ("X_val", "y_val"))
    history = search_history(checkpoints.about(_checksums_of(data)), settings)
    try:
        validation = _held_out(arrays, "val")
        result = anec(*(arrays[name] for name in _NAMES), history=history, **settings.for_solver())
    except CbmError as error:
        raise CbmError(f"{data}: {error}") from error

    metrics = anec_record(result.accuracy, result.heads, settings.nec)
    if validation:
        standardize = Moments(result.mean, result.std).standardizer()
        found = accuracies(result.heads, validation[0].then(standardize), validation[1])
        metrics["val_anec"] = {str(nec): accuracy for nec, accuracy in found.items()}
    saved: Json = {"mean": result.mean, "std": result.std}
    for nec, head in result.heads.items():
        saved |= {"classes": head.classes, f"weight_{nec}": head.weight, f"bias_{nec}": head.bias}
    if devices.is_main_host():
        with output.replacing() as draft:
            _write_heads(draft, saved)
            Results(metrics).plot(draft / "anec")
            write_json(draft / run_folder.METRICS, metrics)
    return metrics


def _checksums_of(data: Path) -> dict[str, str]:
    """Of the file, or of the files in the folder."""
    files = data.glob("[!.]*") if data.is_dir() else [data]
    return {file.name: checksum(file) for file in files if file.is_file()}


def path_of_file(data: Path, out: Path, *, overwrite: bool, **settings: Any) -> Json:
    """A cross-validated path, written to `out`. Returns the content of `metrics.json`."""
    output = _output(out, _PATH_FILES, overwrite)
    with claimed(out):
        return _fit_path(data, output, **settings)


def _fit_path(
    data: Path,
    output: Output,
    *,
    l1_ratio: Sequence[float],
    label: str | None,
    resamples: int | None,
    cross_validation: dict[str, Any],
    **options: Any,
) -> Json:
    """`cross_validation` holds the arguments of `cv_path` alone, and `options` the solver's."""
    arrays = read_bundle(data, ("X_train", "y_train"), _OPTIONAL_FOR_PATH)
    options |= {name: arrays.get(name) for name in ("concepts", "penalty_factor")}
    y, groups = arrays["y_train"], arrays.get("groups")
    try:
        raw = Table.of(arrays["X_train"], "X_train")
        X = raw.then(raw.moments.standardizer())
        test = _held_out(arrays, "test", options["multilabel"])
        test = test and (test[0].then(raw.moments.standardizer()), test[1])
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
        with output.replacing() as draft:
            _write_heads(draft, saved)
            save_figure(plot_cv(cv), draft / "cv", dpi=150)
            save_figure(plot_path(heads, drawn), draft / "path", dpi=150)
            if firmness and (rows := _stability_rows(firmness)):
                write_csv(draft / _STABILITY, rows)
            write_json(draft / run_folder.METRICS, metrics)
    return metrics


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


def _output(out: Path, names: Sequence[str], overwrite: bool) -> Output:
    if run_folder.is_run(out):
        raise CbmError(f"{out} holds a run. Name another {argument('out')}.")
    return Output(out, names, overwrite)


def _write_heads(folder: Path, arrays: Json) -> None:
    with staged(folder / _HEADS) as draft:
        np.savez_compressed(draft, **arrays)


def _held_out(
    arrays: dict[str, np.ndarray], split: str, multilabel: bool = False
) -> tuple[Table, np.ndarray] | None:
    """The file's rows of a split, if any. They are only scored: nothing is chosen on them."""
    X, y = f"X_{split}", f"y_{split}"
    if not (given := [name for name in (X, y) if name in arrays]):
        return None
    if len(given) == 1:
        raise CbmError(f"{X} and {y} go together, and only {given[0]} is there.")
    table, width = Table.of(arrays[X], X), Table.of(arrays["X_train"], "X_train").width
    if table.width != width:
        raise CbmError(f"X_train has {width} columns, and {X} has {table.width}.")
    table.require_finite()
    labels = (label_matrix if multilabel else as_labels)(arrays[y], len(table), y)
    if multilabel and labels.shape[1:] != arrays["y_train"].shape[1:]:
        raise CbmError(f"{y} and y_train have different numbers of labels.")
    return table, labels
