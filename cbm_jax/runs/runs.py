"""Training and evaluating a run, and skipping what its folder already holds."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cbm_jax import devices, progress
from cbm_jax.analyses.evaluation import evaluate_resumably
from cbm_jax.data.origin import Json
from cbm_jax.errors import argument, warn
from cbm_jax.io import checksums, remote
from cbm_jax.io.checksums import read_checked_json
from cbm_jax.io.files import write_csv, write_json
from cbm_jax.io.store.dataset import Sources
from cbm_jax.io.store.loading import splits_of
from cbm_jax.methods import METHODS
from cbm_jax.methods.fitting import fit_experiment
from cbm_jax.models.base import Model
from cbm_jax.models.results import Evaluation
from cbm_jax.report.plots import plot_anec, plot_search
from cbm_jax.runs import reruns, run_folder
from cbm_jax.runs.checkpoints import resumable
from cbm_jax.runs.claims import claimed
from cbm_jax.runs.config import Config, config_of
from cbm_jax.runs.fill import claim_out, learns_from_places, sources_for
from cbm_jax.runs.reopening import Run
from cbm_jax.runs.reports import write_run_report
from cbm_jax.runs.saving import load, write_model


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
def run_config(config: Config, overwrite: bool = False) -> Json:
    """Every stage that is not done yet. Returns the content of `metrics.json`."""
    config.required("out")
    with claim_out(config, may_be_done=not overwrite):
        return _run_stages(config, overwrite)


def _run_stages(config: Config, overwrite: bool) -> Json:
    out = config.required("out")
    held = None if overwrite else reruns.held_run(out, config)
    approve = partial(reruns.allow_only_its_sources, held) if held else None
    sources = sources_for(config, approve=approve)
    trained = train_run(config, sources, overwrite)
    is_truth_given = config.truth or config.table.concepts or config.table.categorical
    if config.places or (is_truth_given and "truth" not in config.train.needs):
        # The files may have changed, and they only judge the model.
        trained = replace(trained, truth_entry=sources.truth, places_file=config.places)
    elif (out / run_folder.METRICS).exists():  # training anew removes it
        metrics = read_checked_json(out, run_folder.METRICS)
        if "baselines" in metrics or not config.baselines:
            return metrics
    return evaluate_run(trained, config.baselines)


def train_run(config: Config, sources: Sources, overwrite: bool) -> Run:
    """Fit the config's model on a store's entries and save it, unless that is done."""
    out = config.required("out")
    trained_on = sources if "truth" in config.train.needs else sources._replace(truth=None)
    if not learns_from_places(config, config.train.needs):
        trained_on = trained_on._replace(places=None)

    # Without images no pretrained model ran: `backbone` and `detector` say what made the store.
    stages = set() if config.images else {"preset", "embed", "annotate", "encode"}
    urls = {key: remote.location_of(at) for key, at in config if key in ("store", "out") and at}
    about_the_run = {
        "config": config.model_dump(mode="json", exclude={"sweep", "compare"} | stages) | urls,
        "store": run_folder.way_to(sources.store.path, out),
        "sources": sources.identity(),
    }
    with claimed(out, may_be_done=not overwrite):
        if not overwrite and (held := reruns.held_run(out, config)):
            reruns.require_same_sources(held, trained_on)
            progress.say(f"{out} is already trained with these settings")
        else:
            with resumable(out) as checkpoints:
                of_data = checkpoints.about(trained_on.identity())
                model = fit_experiment(config, splits_of(trained_on), of_data)
                progress.stage("Saving the model", announce=False)
                write_model(model, out, about_the_run)
    return Run(out, sources.store.path)


def evaluate_run(run: Run, with_baselines: bool = True) -> Json:
    """Test the run, and write its metrics, tables and plots."""
    has_concepts = METHODS[run.experiment.method].has_concepts
    if (run.truth_file or run.places_file) and not has_concepts:
        warn(f"The outputs of a {run.experiment.method} run are not concepts, so none is judged.")
    if run.places_file and run.truth is None:
        warn(f"The places are not used without true labels. Give {argument('truth', 'PATH')}.")
    splits = run.judged_splits if has_concepts else run.splits
    progress.stage("Testing", announce=False)
    with claimed(run.path), resumable(run.path) as checkpoints:
        of_run = checkpoints.about(run.record["checkpoint"])
        result = evaluate_resumably(run.model, splits, with_baselines, of_run)
        metrics = result.to_json()
        if devices.is_main_host():
            with checksums.recording(run.path, *run_folder.OF_EVALUATION):
                _write_results(run, result, metrics)
    return metrics


def _write_results(run: Run, result: Evaluation, metrics: Json) -> None:
    progress.stage("Writing the report", announce=False)
    if result.by_concept:
        columns = {"concept": run.model.concepts, **result.by_concept}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        write_csv(run.path / run_folder.CONCEPT_SCORES, rows)
    if result.baselines and (correct := result.baselines.random_correct):
        digits = {key: "".join(map(str, is_right)) for key, is_right in correct.items()}
        write_json(run.path / run_folder.BASELINE, digits)
    if run.model.heads:
        plot_anec(metrics, run.path / run_folder.PLOT)
    if search := run.model.provenance.training.get("search"):
        plot_search(search, run.path / run_folder.SPARSITY_PLOT)
    write_run_report(run, metrics)
    write_json(run.path / run_folder.METRICS, metrics)  # last, as it marks the run as finished
