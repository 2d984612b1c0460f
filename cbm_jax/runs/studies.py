"""`sweep` and `compare`, on data or on a store, with their files."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from cbm_jax import devices, progress
from cbm_jax.analyses.baselines import prefixed_warnings
from cbm_jax.analyses.comparison.plots import plot_compared_corrections, plot_comparison
from cbm_jax.analyses.comparison.results import Comparison, compare_fitted, compare_seeds
from cbm_jax.analyses.comparison.tables import as_latex, as_markdown
from cbm_jax.analyses.sweep import (
    SweepResult,
    plan_sweep,
    plot_sweep,
    plot_sweep_sparsity,
    summarise,
)
from cbm_jax.analyses.trials import ResultFolder, run_points
from cbm_jax.data.data import ConceptData
from cbm_jax.data.splits import Splits
from cbm_jax.drawing import in_every_format
from cbm_jax.errors import CbmError, MissingDataError, keeping_warnings, some, warn
from cbm_jax.io import remote
from cbm_jax.io.files import write_csv, write_json, write_text
from cbm_jax.io.outputs import Output
from cbm_jax.io.store.loading import splits_of
from cbm_jax.methods import METHODS
from cbm_jax.methods.settings import dotted, validated, with_changes
from cbm_jax.models.model import Model
from cbm_jax.runs.checkpoints import UNFINISHED, resumable
from cbm_jax.runs.config import Config, config_of
from cbm_jax.runs.data import load_data
from cbm_jax.runs.fill import checked_stages, claim_out, sources_for
from cbm_jax.runs.kept import RUNS, KeptModels, folder_names
from cbm_jax.runs.reruns import digests_of
from cbm_jax.runs.run_folder import is_run
from cbm_jax.runs.stored import Demand
from cbm_jax.runs.truth import with_truth
from cbm_jax.training.checkpoints import Checkpoints

_TABLES = ("trials.csv", "summary.csv", "best.json")
_FILES = (UNFINISHED, "trials/", *in_every_format("sweep"), *_TABLES)
_SPARSITY_PLOT = in_every_format("sparsity")
_CURVES = "comparison-corrections"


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
        >>> grid = {"head.l1_ratio": [0.1, 0.99]}
        >>> result = cbm.sweep(train, grid, settings={"head.nec": [1], "train.epochs": 20})
        >>> result.best
        {'head.l1_ratio': 0.99}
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
        Output(out, (*_FILES, *_SPARSITY_PLOT))
    with claim_out(config), ExitStack() as stack:
        if splits is None:
            splits = splits_of(sources := sources_for(config, Demand.of(config, points)))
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
    has_gates = "val_active" in result.summary[0]
    names = _FILES if is_run(out) and not has_gates else (*_SPARSITY_PLOT, *_FILES)
    with Output(out, names).replacing() as draft:
        write_csv(draft / "trials.csv", result.trials)
        write_csv(draft / "summary.csv", result.summary)
        write_json(draft / "best.json", result.best)
        plot_sweep(result, draft / "sweep")
        if has_gates:
            plot_sweep_sparsity(result, draft / "sparsity")


def _plain(values: Any) -> Any:
    """Ranges and arrays as lists of Python values."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        return values
    return [value.item() if isinstance(value, np.generic) else value for value in values]


@remote.uploading()
@keeping_warnings()
def compare(
    data: str | Path | ConceptData | Splits,
    methods: Iterable[str] | Mapping[str, Mapping[str, Any] | Model] = (),
    out: str | Path | None = None,
    *,
    seeds: Iterable[int] = (0, 1, 2),
    settings: Mapping[str, Any] | None = None,
) -> Comparison:
    """Train several methods on the same data with several seeds, and tabulate their test figures.

    Args:
        data: `Splits` with a test split, or a store's folder. For fitted models, test data will do.
        methods: their names; by default all that the data can serve. Or a mapping from the name
            of each row to a fitted model or to its config keys, as in
            `{"joint": {"method": "supervised", "train.scheme": "joint"}}`. Fitted models are tested
            on the classes that they all have.
        out: a folder for the tables, the figures, and the models that are trained.
        settings: config keys that hold for every row, as in `{"head.nec": [5, 10]}`.

    Examples:
        >>> splits = cbm.Splits(train=train, test=test)
        >>> found = cbm.compare(splits, ["random", "probe"], seeds=[0], settings={"head.nec": [1]})
        >>> [row["method"] for row in found.summary]
        ['random', 'probe']
        >>> fitted = cbm.compare(test, {"mine": model})
    """
    rows = dict(methods) if isinstance(methods, Mapping) else {}
    models = {name: row for name, row in rows.items() if isinstance(row, Model)}
    rows = {name: row for name, row in rows.items() if name not in models}
    names = (
        [] if isinstance(methods, Mapping) else [methods] if isinstance(methods, str) else methods
    )
    asked = {**(settings or {}), "out": out, "compare.seeds": list(seeds)}
    config = config_of(None, asked | ({"store": data} if isinstance(data, str | Path) else {}))
    chosen = config.compare.model_copy(update={"methods": list(names), "rows": rows})
    config, result = config.model_copy(update={"compare": chosen}), Comparison(summary=[], runs=[])
    output = _comparison_output(config)
    if rows or not models:
        if isinstance(data, ConceptData):
            raise CbmError("Methods must be trained and tested. Give Splits(train=…, test=…).")
        result = _train_rows(config, data if isinstance(data, Splits) else None)
    if models:
        result += compare_fitted(models, load_data(data) if isinstance(data, str | Path) else data)
    return _written(result, output)


@keeping_warnings()
def compare_config(config: Config) -> Comparison:
    """The comparison that the config's `[compare]` asks for, on its store or its images."""
    config.required("out")
    output = _comparison_output(config)
    return _written(_train_rows(config, None), output)


def _comparison_output(config: Config) -> Output | None:
    """Raises before any work if a file of the user's is in the way."""
    figures = in_every_format("comparison", _CURVES)
    tables = (RUNS, f"{_CURVES}.csv", "comparison.md", "comparison.tex", "comparison.csv")
    return Output(config.out, (UNFINISHED, "trials/", *figures, *tables)) if config.out else None


def _train_rows(config: Config, splits: Splits | None) -> Comparison:
    with claim_out(config), resumable(config.out) if config.out else nullcontext() as checkpoints:
        return _train_claimed(config, splits, checkpoints)


def _train_claimed(
    config: Config, splits: Splits | None, checkpoints: Checkpoints | None
) -> Comparison:
    asked, out = config.compare, config.out and config.required("out")
    rows = row_configs(config)
    if unused := [name for name in asked.rows if name not in rows]:
        progress.say(f"Not run, as they are not among the methods: the rows {some(unused)}.")
    if unknown := [name for name in asked.published if name not in {*asked.rows, *METHODS}]:
        raise CbmError(f"compare.published has figures of {some(unknown)}, which is no row.")
    optional = not (asked.methods or asked.rows)
    keepers, folders = dict[str, KeptModels](), folder_names(rows)
    demands: dict[str, Demand] = {}
    for name, row in rows.items():  # so that a mistake shows before hours of embedding
        with _as_row(name, ()):
            points = plan_sweep(row, {**row.sweep.grid, "seed": asked.seeds}, folds=None)
            demands[name] = Demand.of(row, points)
            if out:
                keepers[name] = KeptModels.of(row, folders[name], asked.seeds)
            if row.images and not splits:
                checked_stages(row, () if optional else row.needs)
    ready: dict[str, tuple[Splits, ResultFolder | None]] = {}
    # All are prepared first, so that a mistake shows before hours of training. Those that can do
    # with few boxes go last, and take all if another row has had them detected.
    for name, row in sorted(rows.items(), key=lambda item: demands[item[0]].few_boxes):
        with _as_row(name, MissingDataError if optional else ()):
            if splits:
                row.require_needs(splits.train)
                ready[name] = splits, None
            else:
                sources = sources_for(row, demands[name])
                if out:
                    keepers[name].sources = sources
                if METHODS[row.method].has_concepts:
                    sources = with_truth(sources)
                folder = None
                if out and checkpoints:
                    identity = sources.identity() | {"digests": digests_of(sources)}
                    folder = ResultFolder(out / "trials", identity, checkpoints)
                ready[name] = splits_of(sources), folder
    result = Comparison(summary=[], runs=[])
    for name in filter(ready.__contains__, rows):
        data, folder = ready[name]
        with _as_row(name, CbmError if optional else ()), prefixed_warnings(name):
            row, keeper = rows[name], keepers.get(name)
            found = compare_seeds(name, row, row.sweep.grid, data, asked.seeds, folder, keeper)
            result += found.beside(asked.published.get(name, {}))
    if not result.summary and splits:
        raise CbmError("The data serves no method. The warnings say what each one lacks.")
    if not result.summary:
        raise CbmError(f"{config.store_path} serves no method. Run `cbm embed` or `cbm import`.")
    return result


def _written(result: Comparison, output: Output | None) -> Comparison:
    if output and devices.is_main_host():
        with output.replacing() as draft:
            write_csv(draft / RUNS, result.runs)
            write_csv(draft / "comparison.csv", result.summary)
            write_text(draft / "comparison.md", as_markdown(result))
            write_text(draft / "comparison.tex", as_latex(result))
            plot_comparison(result, draft / "comparison")
            if result.corrections:
                write_csv(draft / f"{_CURVES}.csv", result.corrections)
                plot_compared_corrections(result, draft / _CURVES)
    return result


@contextmanager
def _as_row(name: str, tolerated: type[CbmError] | tuple[()]) -> Iterator[None]:
    """Name the table's row in any error. A `tolerated` error only leaves the row out."""
    try:
        yield
    except CbmError as error:
        if not isinstance(error, tolerated):
            raise CbmError(f"{name}: {error}") from error
        warn(f"Left out {name}: {error}")


def row_configs(config: Config) -> dict[str, Config]:
    """The config of each row that the comparison has, by the row's name."""
    names = config.compare.methods or config.compare.rows or METHODS
    return {name: _row_config(config, name) for name in names}


def _row_config(config: Config, name: str) -> Config:
    """`[train]` and `[sweep]` belong to the config's own method. Others start from defaults."""
    changes: dict[str, Any] = {"method": name} | dotted(config.compare.rows.get(name, {}))
    if store := changes.get("store"):
        changes["store"] = remote.local_copy(str(store))
    values = config.model_dump(exclude_unset=True, exclude={"compare", "train", "sweep"})
    for key in {key.partition(".")[0] for key in changes} & {"concepts", "class_names"}:
        values.pop(key, None)  # a file replaces the config's, however each is given
    if changes["method"] == config.method:
        values |= config.model_dump(exclude_unset=True, include={"train", "sweep"})
    return validated(Config, with_changes(values, changes), f"The comparison's row {name!r}")
