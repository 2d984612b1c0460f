"""Training and evaluating a run, and skipping what its folder already holds."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from cbm_jax import devices, progress
from cbm_jax.analyses.baselines import with_warnings
from cbm_jax.analyses.evaluation import evaluate_resumably
from cbm_jax.data.origin import Json
from cbm_jax.errors import argument, keeping_warnings, warn, warnings_from_now
from cbm_jax.io import remote
from cbm_jax.io.checksums import read_checked_json
from cbm_jax.io.files import write_csv, write_json
from cbm_jax.io.outputs import Output
from cbm_jax.io.store.dataset import Sources
from cbm_jax.io.store.loading import splits_of
from cbm_jax.methods.fitting import fit_experiment
from cbm_jax.models.evaluation import Evaluation
from cbm_jax.models.model import Model
from cbm_jax.report.results import Results, plot_search
from cbm_jax.runs import reruns, run_folder
from cbm_jax.runs.checkpoints import resumable
from cbm_jax.runs.claims import claimed, is_archived
from cbm_jax.runs.config import Config, config_of
from cbm_jax.runs.fill import claim_out, sources_for
from cbm_jax.runs.reopening import Run
from cbm_jax.runs.reports import write_run_report
from cbm_jax.runs.saving import load, write_model
from cbm_jax.runs.stored import stored_sources
from cbm_jax.runs.truth import learns_from_places

# The config keys that say what judges a run. They may change without training it again.
_JUDGING_KEYS = ("truth", "truth_majority", "places", "table", "use")


@remote.uploading()
def run(config: str | Path | None = None, *, overwrite: bool = False, **settings: Any) -> Model:
    """From photos to a tested model in a folder, as `cbm run` does. Finished stages are skipped.

    Args:
        config: a TOML file, whose values the keywords override.
        overwrite: replace the results that `out` holds.
        **settings: the options of `cbm run`, such as `images`, `concepts`, `store`, `out`,
            `method`, `backbone` and `nec`; any other key of the config; and its tables as
            dictionaries, as in `train={"epochs": 40}`.

    Returns:
        The model. Its metrics and its report are in `out`.

    Examples:
        >>> cbm.run(images="photos", concepts="concepts.json", out="runs/a")  # doctest: +SKIP
    """
    run_config(resolved := config_of(config, settings), overwrite)
    return load(resolved.required("out"))


@progress.keep_talking()
@keeping_warnings()
def run_config(config: Config, overwrite: bool = False) -> Json:
    """Every stage that is not done yet. Returns the content of `metrics.json`."""
    out = _require_room(config, overwrite)
    with claim_out(config, may_be_done=not overwrite):
        held = None if overwrite else reruns.held_run(out, config)
        approve = partial(reruns.allow_only_its_sources, held) if held else None
        trained = _train(config, partial(sources_for, config, approve=approve), held)
        if (metrics := _current_metrics(trained, config.baselines)) is None:
            return evaluate_run(trained, config.baselines)
        if devices.is_main_host() and not (is_archived(out) or (out / run_folder.REPORT).exists()):
            write_run_report(trained, metrics)
        return metrics


@keeping_warnings()
def train_config(config: Config, overwrite: bool) -> Run:
    """Fit the config's model on a store as it is, and save it, unless that is done."""
    out = _require_room(config, overwrite)
    with claim_out(config, may_be_done=not overwrite):
        held = None if overwrite else reruns.held_run(out, config)
        return _train(config, partial(stored_sources, config), held)


def _require_room(config: Config, overwrite: bool) -> Path:
    """Returns `out`. A run that it holds already may be the very one that is asked for."""
    out = config.required("out")
    if overwrite or not run_folder.is_run(out):
        Output(out, run_folder.FILES, overwrite)
    return out


def _train(config: Config, find_sources: Callable[[], Sources], held: Run | None) -> Run:
    """Train and save, or check that the run that is `held` was trained on the same data."""
    out, of_reading = config.required("out"), warnings_from_now()
    sources = find_sources()
    trained_on = _learnt_from(config, sources)
    about_the_run = describe_run(config, sources, of_reading())
    if held:
        reruns.require_same_sources(held, trained_on)
        progress.say(f"{out} is already trained with these settings")
        _note_judges(held, about_the_run)
        return Run(out, sources.store.path)
    with resumable(out) as checkpoints:
        of_training = warnings_from_now()
        of_data = checkpoints.about(trained_on.identity(), about_the_run["digests"])
        model = fit_experiment(config, splits_of(trained_on), of_data)
        progress.stage("Saving the model", announce=False)
        write_model(with_warnings(model, of_training()), out, about_the_run)
    return Run(out, sources.store.path)


def _learnt_from(config: Config, sources: Sources) -> Sources:
    """The sources, less those that only judge the model."""
    if "truth" not in config.train.needs:
        sources = sources._replace(truth=None)
    if not learns_from_places(config, config.train.needs):
        sources = sources._replace(places=None)
    return sources


def describe_run(config: Config, sources: Sources, warnings: list[str]) -> Json:
    """What `run.json` says of the config and the data. `warnings` came as the data was read."""
    trained_on = _learnt_from(config, sources)
    # Without images no pretrained model ran: `backbone` and `detector` say what made the store.
    stages = set() if config.images else {"preset", "embed", "annotate", "encode"}
    urls = {key: remote.location_of(at) for key, at in config if key in ("store", "out") and at}
    # Unless the config names its true labels, the run is judged by the store's latest.
    if not (config.truth or config.use.truth or config.table.concepts or config.table.categorical):
        sources = sources._replace(truth=trained_on.truth)
    earlier = [] if config.images else list(sources.store.warnings)  # else they were read just now
    earlier += [text for entry in sources[1:] if entry for text in entry.warnings]
    return {
        "config": config.model_dump(mode="json", exclude={"sweep", "compare"} | stages) | urls,
        "store": run_folder.store_location(sources.store.path, config.required("out")),
        "sources": sources.identity(),
        "digests": reruns.digests_of(trained_on),
        "warnings": {"data": sorted({*earlier, *warnings})},
    }


def _note_judges(held: Run, about_the_run: Json) -> None:
    """Have `run.json` follow the true labels and places, which may have been corrected."""
    before, now = held.record, about_the_run
    sources = {role: name for role, name in before["sources"].items() if role not in reruns.JUDGES}
    changes = {
        "sources": sources | now["sources"],
        "warnings": before.get("warnings", {}) | now["warnings"],
    }
    has_changed = any(before.get(key) != value for key, value in changes.items())
    if has_changed and not is_archived(held.path) and devices.is_main_host():
        settings = {key: now["config"][key] for key in _JUDGING_KEYS}
        held.amend(changes | {"config": before["config"] | settings})
    if changes["sources"] != before["sources"]:
        Output(held.path, [run_folder.METRICS])  # if it is archived, it cannot be tested again
    run_folder.share_with_hosts()


def _current_metrics(run: Run, with_baselines: bool) -> Json | None:
    """The saved figures, if testing the run now would be the same work."""
    if not (run.path / run_folder.METRICS).exists():
        return None
    judged_by = run.record.get("judged_by", {}).get("evaluation")  # earlier releases did not say
    if judged_by != run.judged_by("evaluation") and not (
        judged_by is None and is_archived(run.path)
    ):
        return None
    metrics = run_folder.with_classifiers(read_checked_json(run.path, run_folder.METRICS))
    return metrics if "baselines" in metrics or not with_baselines else None


@keeping_warnings()
def evaluate_run(run: Run, with_baselines: bool = True) -> Json:
    """Test the run, and write its metrics, tables, plots and report."""
    run.output_of("evaluation")
    warnings = warnings_from_now()
    has_places = run.places_file or "places" in run.record["sources"]
    if (run.truth_file or has_places) and not run.has_concepts:
        warn(f"The outputs of a {run.experiment.method} run are not concepts, so none is judged.")
    elif has_places and run.truth is None:
        warn(f"The places judge nothing without true labels. Give {argument('truth', 'PATH')}.")
    splits = run.judged_splits if run.has_concepts else run.splits
    progress.stage("Testing", announce=False)
    with claimed(run.path), resumable(run.path) as checkpoints:
        of_run = checkpoints.about(run.record["checkpoint"])
        result = evaluate_resumably(run.model, splits, with_baselines, of_run)
        metrics = result.to_json()
        if devices.is_main_host():
            progress.stage("Writing the report", announce=False)
            with run.saving("evaluation", warnings()) as draft:
                _write_results(run.model, result, metrics, draft)
            write_run_report(run, metrics)
    return metrics


def _write_results(model: Model, result: Evaluation, metrics: Json, folder: Path) -> None:
    if result.by_concept:
        columns = {"concept": model.concepts, **result.by_concept}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        write_csv(folder / run_folder.CONCEPT_SCORES, rows)
    if result.baselines and (correct := result.baselines.random_correct):
        digits = {key: "".join(map(str, is_right)) for key, is_right in correct.items()}
        write_json(folder / run_folder.BASELINE, digits)
    if model.necs:
        Results(metrics).plot(folder / run_folder.PLOT)
    if search := model.provenance.training.get("search"):
        plot_search(search, folder / run_folder.SPARSITY_PLOT)
    write_json(folder / run_folder.METRICS, metrics)
