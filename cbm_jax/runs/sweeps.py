"""`sweep`, on data or on a store, with its tables and its plot."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from cbm_jax import devices
from cbm_jax.analyses.sweep import SweepResult, plan_sweep, summarise
from cbm_jax.analyses.trials import ResultFolder, run_points
from cbm_jax.data.data import ConceptData
from cbm_jax.data.data_splits import Splits
from cbm_jax.errors import keeping_warnings
from cbm_jax.io import remote
from cbm_jax.io.files import write_csv, write_json
from cbm_jax.io.outputs import Output
from cbm_jax.io.store.loading import splits_of
from cbm_jax.methods.settings import dotted
from cbm_jax.report.plots import plot_sweep, plot_sweep_sparsity
from cbm_jax.runs.checkpoints import UNFINISHED, resumable
from cbm_jax.runs.config import Config, config_of
from cbm_jax.runs.fill import claim_out, sources_for
from cbm_jax.runs.reruns import digests_of
from cbm_jax.runs.run_folder import is_run

_FILES = (UNFINISHED, "trials/", "trials.csv", "summary.csv", "sweep.png", "best.json")
_SPARSITY_PLOT = "sparsity.png"


@remote.uploading()
def sweep(
    store: str | Path | ConceptData | Splits,
    grid: Mapping[str, Iterable[Any]],
    out: str | Path | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    folds: int | None = None,
    vmap: bool | None = None,
) -> SweepResult:
    """Train at every combination in `grid`, and choose the best on validation.

    Args:
        store: the data, or a store's folder. Without a test split there are no test figures.
        grid: values by config key, as in `{"train.threshold": [0.1, 0.2], "seed": [0, 1, 2]}`.
        out: a folder for the tables and the plot. Runs on a store that it holds are not repeated.
        settings: config keys that hold for every run, as in `{"method": "cdm", "head.nec": [5]}`.
        folds: repeat each run with each of this many folds as its validation split.
        vmap: whether to train runs of one shape together; by default, if that measures faster.

    Examples:
        >>> grid = {"train.learning_rate": [1e-5, 0.05]}
        >>> result = cbm.sweep(train, grid, settings={"head.nec": [1], "train.epochs": 20})
        >>> [row["train.learning_rate"] for row in result.summary]
        [1e-05, 0.05]
    """
    axes = {key: _plain(values) for key, values in dotted(grid).items()}
    asked = {**(settings or {}), "out": out, "sweep.folds": folds, "sweep.vmap": vmap}
    asked |= {f"sweep.grid.{key}": values for key, values in axes.items()}
    if isinstance(store, str | Path):
        return sweep_config(config_of(None, asked | {"store": store}))
    splits = store if isinstance(store, Splits) else Splits(train=store)
    return sweep_config(config_of(None, asked), splits)


@keeping_warnings()
def sweep_config(config: Config, splits: Splits | None = None) -> SweepResult:
    """Run the sweep that a config describes.

    On `splits`, or else on the config's store. Files are written if the config has an `out`.
    """
    out, folder = config.out and config.required("out"), None
    points = plan_sweep(config, config.sweep.grid, config.sweep.folds)
    if out:
        Output(out, (*_FILES, _SPARSITY_PLOT))
    with claim_out(config), ExitStack() as stack:
        if splits is None:
            needs = {role for point in points for role in point.experiment.train.needs}
            splits = splits_of(sources := sources_for(config, needs))
            if out:
                checkpoints = stack.enter_context(resumable(out))
                identity = sources.identity() | {"digests": digests_of(sources)}
                folder = ResultFolder(out / "trials", identity, checkpoints)
        result = summarise(points, run_points(points, splits, config.sweep.vmap, folder))
        if out and devices.is_main_host():
            _write(result, out)
    return result


def _write(result: SweepResult, out: Path) -> None:
    # A run in the same folder may have a plot of that name, which is not this sweep's to remove.
    names = _FILES if result.scored_nec and is_run(out) else (_SPARSITY_PLOT, *_FILES)
    with Output(out, names).replacing() as draft:
        write_csv(draft / "trials.csv", result.trials)
        write_csv(draft / "summary.csv", result.summary)
        write_json(draft / "best.json", result.best)
        plot_sweep(result, draft / "sweep.png")
        if not result.scored_nec:
            plot_sweep_sparsity(result, draft / _SPARSITY_PLOT)


def _plain(values: Any) -> Any:
    """Ranges and arrays as lists of Python values."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        return values
    return [value.item() if isinstance(value, np.generic) else value for value in values]
