"""ANEC of anyone's concept activations, from a file to a folder of results."""

from pathlib import Path

import numpy as np

from cbm_jax import devices
from cbm_jax.data.labels import as_labels
from cbm_jax.data.origin import Json
from cbm_jax.data.table import Moments, Table
from cbm_jax.errors import CbmError, argument
from cbm_jax.io import checksums
from cbm_jax.io.arrays import read_bundle
from cbm_jax.io.files import staged, write_json
from cbm_jax.methods.base import HeadSettings
from cbm_jax.methods.bottleneck import search_history
from cbm_jax.metrics.anec import accuracies, anec, anec_record
from cbm_jax.report.plots import plot_anec
from cbm_jax.runs import run_folder
from cbm_jax.runs.checkpoints import resumable
from cbm_jax.runs.claims import claimed
from cbm_jax.training.checkpoints import Checkpoints

_NAMES = ("X_train", "y_train", "X_test", "y_test")
_VALIDATION = ("X_val", "y_val")


def anec_of_file(data: Path, out: Path, settings: HeadSettings, overwrite: bool) -> Json:
    if run_folder.is_run(out):
        raise CbmError(f"{out} holds a run. Name another {argument('out')}.")
    if not overwrite:
        run_folder.require_no_results(out)
    with claimed(out), resumable(out) as checkpoints:
        return _fit_and_write(data, out, settings, checkpoints)


def _fit_and_write(data: Path, out: Path, settings: HeadSettings, checkpoints: Checkpoints) -> Json:
    arrays = read_bundle(data, _NAMES, _VALIDATION)
    history = search_history(checkpoints.about(_versions_of_files(data)), settings)
    try:
        validation = _validation(arrays)
        result = anec(
            *(arrays[name] for name in _NAMES), history=history, **settings.of_any_matrix()
        )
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
        with checksums.recording(out, "heads.npz", run_folder.PLOT, run_folder.METRICS):
            with staged(out / "heads.npz") as draft:
                np.savez_compressed(draft, **saved)
            plot_anec(metrics, out / run_folder.PLOT)
            write_json(out / run_folder.METRICS, metrics)
    return metrics


def _versions_of_files(data: Path) -> list[tuple[str, int, int]]:
    """Their names, sizes and dates stand for the data, which may be too large to read again."""
    files = sorted(data.iterdir()) if data.is_dir() else [data]
    return [
        (f.name, f.stat().st_size, f.stat().st_mtime_ns)
        for f in files
        if f.is_file() and f.name[0] != "."
    ]


def _validation(arrays: dict[str, np.ndarray]) -> tuple[Table, np.ndarray] | None:
    """The file's validation rows, if any.

    These rows are only scored: nothing is fitted or chosen on them.
    """
    if not (given := [name for name in _VALIDATION if name in arrays]):
        return None
    if len(given) == 1:
        raise CbmError(f"X_val and y_val go together, and only {given[0]} is there.")
    table, width = Table.of(arrays["X_val"], "X_val"), Table.of(arrays["X_train"], "X_train").width
    if table.width != width:
        raise CbmError(f"X_train has {width} columns, and X_val has {table.width}.")
    table.require_finite()
    return table, as_labels(arrays["y_val"], len(table), "y_val")
