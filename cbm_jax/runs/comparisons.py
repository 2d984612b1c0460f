"""`compare`, on data or on a store, with its tables and its plot."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from cbm_jax import devices, progress
from cbm_jax.analyses.baselines import prefixed_warnings
from cbm_jax.analyses.comparison import Comparison, compare_fitted, compare_seeds
from cbm_jax.analyses.trials import ResultFolder
from cbm_jax.data.data import ConceptData
from cbm_jax.data.data_splits import Splits
from cbm_jax.errors import CbmError, MissingDataError, some, warn
from cbm_jax.io import remote
from cbm_jax.io.files import write_csv, write_text
from cbm_jax.io.store.loading import splits_of
from cbm_jax.methods import METHODS
from cbm_jax.methods.settings import dotted, validated, with_changes
from cbm_jax.models.base import Model
from cbm_jax.report.comparison import as_latex, as_markdown, plot_comparison
from cbm_jax.runs.checkpoints import resumable
from cbm_jax.runs.config import Config, config_of
from cbm_jax.runs.data import load_data
from cbm_jax.runs.fill import checked_stages, claim_out, sources_for, with_truth
from cbm_jax.training.checkpoints import Checkpoints


@remote.uploading()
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
            `{"joint": {"method": "supervised", "train.scheme": "joint"}}`.
        out: a folder for the tables, in CSV, Markdown and LaTeX, and the plot.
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
    if rows or not models:
        if isinstance(data, ConceptData):
            raise CbmError("Methods must be trained and tested. Give Splits(train=…, test=…).")
        result = _train_rows(config, data if isinstance(data, Splits) else None)
    for name, model in models.items():
        test = load_data(data) if isinstance(data, str | Path) else data
        result += compare_fitted(name, model, test)
    return _written(result, config)


def compare_config(config: Config) -> Comparison:
    """The comparison that the config's `[compare]` asks for, on its store or its images."""
    config.required("out")
    return _written(_train_rows(config, None), config)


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
    for name, row in rows.items():  # so that a mistake shows before hours of embedding
        if row.images and not splits:
            with _as_row(name, ()):
                checked_stages(row, () if optional else row.needs)
    ready: dict[str, tuple[Splits, ResultFolder | None]] = {}
    for name, row in rows.items():  # all first, so that a mistake shows before hours of training
        with _as_row(name, MissingDataError if optional else ()):
            if splits:
                row.require_needs(splits.train)
                ready[name] = splits, None
            else:
                sources = sources_for(row)
                if METHODS[row.method].has_concepts:
                    sources = with_truth(sources)
                folder = None
                if out and checkpoints:
                    folder = ResultFolder(out / "trials", sources.identity(), checkpoints)
                ready[name] = splits_of(sources), folder
    result = Comparison(summary=[], runs=[])
    for name, (data, folder) in ready.items():
        with _as_row(name, CbmError if optional else ()), prefixed_warnings(name):
            row, published = rows[name], asked.published.get(name, {})
            found = compare_seeds(name, row, row.sweep.grid, data, asked.seeds, folder)
            result += found.beside(published)
    if not result.summary and splits:
        raise CbmError("The data serves no method. The warnings say what each one lacks.")
    if not result.summary:
        raise CbmError(f"{config.store_path} serves no method. Run `cbm embed` or `cbm import`.")
    return result


def _written(result: Comparison, config: Config) -> Comparison:
    if (out := config.out) and devices.is_main_host():
        write_csv(out / "runs.csv", result.runs)
        write_csv(out / "comparison.csv", result.summary)
        write_text(out / "comparison.md", as_markdown(result.summary))
        write_text(out / "comparison.tex", as_latex(result.summary))
        plot_comparison(result.summary, out / "comparison.png")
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
