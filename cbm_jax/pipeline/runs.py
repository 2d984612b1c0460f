"""Training and evaluating a run, and skipping what its folder already holds."""

import platform
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np

from cbm_jax import __version__, devices, progress
from cbm_jax.data import run_folder
from cbm_jax.data.dataset import Dataset, Sources
from cbm_jax.data.entry import Record
from cbm_jax.data.files import read_json, write_csv, write_json
from cbm_jax.data.store import Store
from cbm_jax.errors import CbmError, some
from cbm_jax.methods import METHODS
from cbm_jax.methods.base import add_heads
from cbm_jax.methods.experiment import Experiment
from cbm_jax.methods.settings import dotted, validated
from cbm_jax.metrics.anec import anec_record
from cbm_jax.models.fitted import ConceptModel, load, model_accuracies, save
from cbm_jax.pipeline.config import Config
from cbm_jax.pipeline.fill import sources_for
from cbm_jax.report.plots import plot_anec
from cbm_jax.studies.baselines import baselines

SAMPLE_STORE = Path(run_folder.__file__).parent / "sample" / "store"
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def run(config: Config, overwrite: bool = False) -> Record:
    """Every stage that is not done yet. Returns the metrics."""
    out = config.required("out")
    if not overwrite:
        _is_trained(out, config.experiment())  # refuse before hours of precomputing, not after
    sources = sources_for(config)
    model, record, fresh = train(config, sources, overwrite)
    if not fresh and (out / run_folder.METRICS).exists():
        metrics = read_json(out / run_folder.METRICS)
        if "baselines" in metrics or not config.baselines:
            return metrics
    return _evaluate(out, model, record, config, config.trial(sources).dataset, config.baselines)


def train(config: Config, sources: Sources, overwrite: bool) -> tuple[ConceptModel, Record, bool]:
    """The model, its record, and whether it had to be trained."""
    out = config.required("out")
    if not overwrite and _is_trained(out, config.experiment() | {"sources": sources.identity()}):
        progress.say(f"{out} is already trained with these settings")
        return load(out), run_folder.read_record(out), False
    trial = config.trial(sources)
    (bottleneck,) = METHODS[config.method].fit([trial], None)
    progress.say(f"Fitting sparse heads at NEC {', '.join(map(str, config.head.nec))}")
    model = add_heads(bottleneck, trial.dataset, config.head)

    store, here = sources.store.path.resolve(), out.resolve()
    # Without images no model ran: `backbone` and `detector` say what made the store.
    unused = {"sweep"} if config.images else {"sweep", "preset", "embed", "annotate"}
    record = {
        "config": config.model_dump(mode="json", exclude=unused),
        "versions": {"cbm-jax": __version__, "python": platform.python_version()}
        | {name: version(name) for name in _LIBRARIES},
        "devices": [device.device_kind for device in jax.devices()],
        "store": (store.relative_to(here) if store.is_relative_to(here) else store).as_posix(),
        "sources": sources.identity(),
        "backbone": sources.features.origin,
        "detector": sources.labels.origin if sources.labels else None,
        "training": bottleneck.training,
    }
    save(model, out, record)
    return model, record, True


def evaluate(path: Path, store: Path | None = None, with_baselines: bool = True) -> Record:
    """Test the run at `path`. `store` says where its store is, if that has moved."""
    record = run_folder.read_record(path)
    experiment = _experiment(record, path)
    dataset = experiment.trial(_sources(record, path, store)).dataset
    return _evaluate(path, load(path), record, experiment, dataset, with_baselines)


def _evaluate(
    path: Path,
    model: ConceptModel,
    record: Record,
    experiment: Experiment,
    dataset: Dataset,
    with_baselines: bool,
) -> Record:
    splits = {"train": dataset.train, "val": dataset.val, "test": dataset.test}
    val, test = (model_accuracies(model, s.features, s.y) for s in (dataset.val, dataset.test))
    metrics = {
        "method": experiment.method,
        **anec_record(test, model.heads, experiment.head.nec),
        "val_anec": {str(nec): accuracy for nec, accuracy in val.items()},
        "images": {name: len(split.rows) for name, split in splits.items()},
    }
    columns = record["training"].get("by_concept")
    if columns:
        means = {name: _mean(values) for name, values in columns.items() if "positives" not in name}
        metrics["concepts"] = {"count": len(model.concepts), **means}
    if with_baselines:
        metrics["baselines"] = baselines(dataset, len(model.concepts), experiment.head)
    if devices.is_main_host():
        if columns:
            columns = {"concept": model.concepts, **columns}
            rows = [
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            ]
            write_csv(path / run_folder.CONCEPT_SCORES, rows)
        plot_anec(metrics, path / run_folder.PLOT)
        write_json(path / run_folder.METRICS, metrics)
    return metrics


def _is_trained(out: Path, wanted: Record) -> bool:
    """Whether `out` holds the wanted run. Raises if it holds another."""
    if not run_folder.is_run(out):
        run_folder.require_no_results(out)
        return False
    record = run_folder.read_record(out)
    held = dotted(_experiment(record, out).experiment() | {"sources": record["sources"]})
    if changed := [key for key, value in dotted(wanted).items() if held.get(key) != value]:
        raise CbmError(
            f"{out} holds a run that differs in {some(changed)}. Name another --out (with --store "
            f"{out / record['store']}, to share the store), or pass --overwrite."
        )
    return True


def _experiment(record: Record, path: Path) -> Experiment:
    own = {key: value for key, value in record["config"].items() if key in Experiment.model_fields}
    return validated(Experiment, own, str(path / "run.json"))


def _sources(record: Record, path: Path, moved: Path | None) -> Sources:
    names = record["sources"]
    location = moved or path / record["store"]
    if moved is None and not Store.exists(location):
        location = SAMPLE_STORE  # a demo's store moves with the package
        if Store(location).digest != names["rows"]:
            raise CbmError(f"The store of {path} is not at {path / record['store']}. Give --store.")
    store = Store(location)
    if store.digest != names["rows"]:
        raise CbmError(f"{location} has other rows than the store that {path} was trained on.")
    return Sources(store, store.entry(names["features"]))


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
