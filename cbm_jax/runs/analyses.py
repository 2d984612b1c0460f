"""`audit`, `correct` and `ban`. Each takes a model, or opens a run's folder and writes into it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cbm_jax import devices
from cbm_jax.analyses.audit import audit_model
from cbm_jax.analyses.audit.results import Audit
from cbm_jax.analyses.banning import ban_concepts, check_ban
from cbm_jax.analyses.baselines import with_warnings
from cbm_jax.analyses.corrections.curves import Corrections, correction_curves
from cbm_jax.analyses.corrections.display import plot_corrections
from cbm_jax.analyses.corrections.evidence import evidence_if_known
from cbm_jax.analyses.evaluation import held_out_data
from cbm_jax.data.data import ConceptData
from cbm_jax.data.names import concept_key
from cbm_jax.data.splits import Splits
from cbm_jax.errors import (
    CbmError,
    argument,
    keeping_warnings,
    some,
    warn,
    warnings_from_now,
)
from cbm_jax.io import checksums, remote
from cbm_jax.io.files import write_json
from cbm_jax.io.outputs import Output, another_folder
from cbm_jax.io.store.dataset import Wanted, choose_entry
from cbm_jax.io.store.entry import Entry
from cbm_jax.models.model import Model, Nec
from cbm_jax.precompute.detecting import in_all_training_photos
from cbm_jax.runs import run_folder
from cbm_jax.runs.checkpoints import resumable
from cbm_jax.runs.claims import claimed
from cbm_jax.runs.reopening import Run, open_run, refuse_run_arguments
from cbm_jax.runs.reports import refresh_report
from cbm_jax.runs.run_folder import CORRECTIONS, CORRECTIONS_PLOT, EVIDENCE
from cbm_jax.runs.runs import evaluate_run
from cbm_jax.runs.saving import require_no_model, write_model
from cbm_jax.training.checkpoints import Checkpoints


@remote.uploading()
@keeping_warnings()
def audit(
    run: str | Path | Model,
    data: Splits | None = None,
    *,
    truth: str | Path | None = None,
    labels: str | None = None,
    store: str | Path | None = None,
    hide_in_photos: bool = False,
) -> Audit:
    """Tell a model's real concepts from renamed class logits.

    It trains controls whose concepts mean nothing, and asks of each concept whether it tells
    images of one class apart. `docs/audit.md` has the method. Without true labels, a run that has
    boxes on only a few photos first runs its detector on the others.

    Args:
        run: a model; or a run's folder, into which `audit.json` is then written.
        data: for a model, the data that it was trained on, with a test split.
        truth: for a run, true concept labels to judge by: a table, or CUB's folder.
        labels: for a run, the name of its store's detections to judge by, if not its own.
        store: where the run's store is, if it has moved.
        hide_in_photos: test the concepts' places by painting over the photos. This runs the
            backbone. Without it, only a located model is tested, on its tokens.

    Examples:
        >>> findings = cbm.audit(model, cbm.Splits(train=train, test=test))
        >>> {each.concept: each.verdict for each in findings.concepts}["ruler"]
        'concept'
    """
    if isinstance(run, Model):
        refuse_run_arguments(truth=truth, labels=labels, store=store)
        if not isinstance(data, Splits):
            raise CbmError("The audit trains controls. Give `data` as Splits(train=…, test=…).")
        return audit_model(run, data, hide_in_photos=hide_in_photos)
    opened = open_run(run, data, store, truth)
    opened.output_of("audit")
    opened.model.task.require_one_class("The audit")
    warnings = warnings_from_now()
    for role in (*opened.experiment.train.needs, "boxes"):
        if role != "features" and role in opened.record["sources"]:
            opened.sources.entry(role)  # the controls need it
    judged = None
    if labels or opened.has_concepts:
        judged = opened.splits_with(labels=_detections(opened, labels), truth=opened.truth)
    random = _saved_baseline(opened)
    result = audit_model(opened.model, opened.splits, judged, bool(labels), hide_in_photos, random)
    if devices.is_main_host():
        with opened.saving("audit", warnings()) as draft:
            write_json(draft / run_folder.AUDIT, result.to_json())
        refresh_report(opened)
    return result


def _saved_baseline(run: Run) -> dict[str, np.ndarray] | None:
    """Which test images the run's random baseline got right, unless it was tested without one."""
    if not (run.path / run_folder.BASELINE).exists():
        return None
    digits = checksums.read_checked_json(run.path, run_folder.BASELINE)
    return {key: np.array(list(is_right), np.int8) for key, is_right in digits.items()}


def _detections(run: Run, name: str | None) -> Entry | None:
    """The detections to judge by.

    Those of this name; else the run's own; else, unless it learnt true labels, the store's.
    """
    if name is None and run.sources.boxes:
        return _in_all_photos(run, is_needed=not any(_has_true_labels(run, run.model.concepts)))
    if name is None and (run.sources.labels or "truth" in run.experiment.train.needs):
        return run.sources.labels
    names = [entry.name for entry in run.store.entries("detections", "labels")]
    if name not in names and (name or len(names) > 1):
        raise CbmError(
            f"Choose {argument('labels')} among those of {run.store.path}: {some(names, 20)}."
        )
    return choose_entry(run.store, ("detections", "labels"), Wanted(name), "use.labels")


def _in_all_photos(run: Run, is_needed: bool) -> Entry | None:
    """The detections of all training photos, for a run that learnt from the boxes of a few.

    If the store lacks them and they are needed, the run's detector makes them now.
    """
    few, entries = run.sources.entry("boxes"), run.store.entries("detections")
    if held := [each for each in entries if each.recipe["concepts"] == few.recipe["concepts"]]:
        return max(held, key=lambda each: (each.recipe["prompts"] == "all", each.recipe["rows"]))
    if not is_needed:
        return None
    try:
        return in_all_training_photos(run.store, few, run.record["config"].get("device"))
    except (CbmError, OSError) as error:
        warn(f"Going on without concept labels, as the detector cannot be run: {error}")
        return None


def _has_true_labels(run: Run, concepts: list[str]) -> list[bool]:
    known = set(map(concept_key, run.truth.recipe["concepts"] if run.truth else ()))
    return [concept_key(concept) in known for concept in concepts]


@remote.uploading()
@keeping_warnings()
def correct(
    run: str | Path | Model,
    truth: str | Path | ConceptData | Splits | None = None,
    *,
    nec: Nec = None,
    seed: int = 0,
    by_group: bool = False,
    store: str | Path | None = None,
) -> Corrections:
    """Test accuracy as each image's concepts are set to their true values, one after another.

    Args:
        run: a model; or a run's folder, into which `corrections.json` and a plot are then written.
        truth: for a model, test data with `concept_labels`. For a run, a table or CUB's folder;
            by default the store's true or imported concept labels.
        nec: the head, as in `ConceptModel.predict`.
        seed: of the random order.
        by_group: correct all the values of an attribute, such as CUB's wing colour, at once. The
            model's own `concept_groups` always are.
        store: where the run's store is, if it has moved.

    Returns:
        A dictionary: `"corrected"` lists numbers of concepts, and `"accuracy"` has a list beside
        it for each order, `"random"`, `"uncertain"` and `"influential"`. With `Splits` or a run
        whose training images have true labels, corrections are taken as evidence (see
        `fit_evidence`): that is `"as_evidence"` too, and `"trust"` says how far they were trusted.
        Otherwise they overwrite the scores, which is always measured as `"overwriting"`.

    Examples:
        >>> curves = cbm.correct(model, test)
        >>> curves["corrected"][0], curves["accuracy"]["uncertain"][-1] > 0.95
        (0, True)
    """
    if isinstance(run, Model):
        refuse_run_arguments(store=store)
        if not isinstance(truth, ConceptData | Splits):
            raise CbmError("Give `truth` as a ConceptData of test examples with concept_labels.")
        test = held_out_data(run, truth)
        evidence = evidence_if_known(run, truth, nec) if isinstance(truth, Splits) else None
        return correction_curves(run, test, nec, seed, evidence, by_group)
    if isinstance(truth, ConceptData | Splits):
        raise CbmError("A run has its own test images. For other data, give cbm.load(run).")
    opened = open_run(run, None, store, truth)
    opened.output_of("corrections")
    warnings = warnings_from_now()
    splits = opened.splits_with(truth=opened.truth)
    test = splits.require_test()
    evidence = evidence_if_known(opened.model, splits, nec)
    result = correction_curves(opened.model, test, nec, seed, evidence, by_group)
    if devices.is_main_host():
        with opened.saving("corrections", warnings()) as draft:
            if evidence:
                fitted = {"nec": result["nec"], "evidence": evidence.to_json()}
                write_json(draft / EVIDENCE, fitted)
            plot_corrections(result, draft / CORRECTIONS_PLOT)
            write_json(draft / CORRECTIONS, result)
        refresh_report(opened)
    return result


@remote.uploading()
@keeping_warnings()
def ban(
    run: str | Path | Model,
    concepts: str | Iterable[str],
    out: str | Path | None = None,
    *,
    data: ConceptData | Splits | None = None,
    store: str | Path | None = None,
    overwrite: bool = False,
) -> Model:
    """A model without some concepts. `run` is not changed.

    Where the data has labels of them, their directions in the features are projected out of the
    concept layer, and `provenance.training["bans"]` says how much of each is left. Sparse heads are
    then fitted again at the same NECs. A gated model loses those gates, as if they were always
    shut, and keeps its other weights. A run may first need its detector, as in `audit`.

    Args:
        run: a model, or a run's folder.
        concepts: the names of those to remove.
        out: a folder for the result. A run needs one, and is tested there.
        data: for a model with sparse heads, the data that it was trained on.
        store: where the run's store is, if it has moved.
        overwrite: replace what `out` holds.

    Examples:
        >>> cbm.ban(model, ["ruler"], data=train).concepts
        ['red wings', 'crest', 'long tail']
    """
    names = [concepts] if isinstance(concepts, str) else list(concepts)
    if isinstance(run, Model):
        refuse_run_arguments(store=store)
        splits = data if data is None or isinstance(data, Splits) else Splits(train=data)
        if out is not None:
            require_no_model(remote.local_copy(out), overwrite)
        narrower = _narrowed(run, names, splits)
        if out is not None:
            narrower.save(out, overwrite=overwrite)
        return narrower
    if out is None:
        raise CbmError(f"A ban makes a new run. Name its folder as {argument('out')}.")
    source, out = open_run(run, data, store), remote.local_copy(out)
    check_ban(source.model, names)
    _require_room(out, source.path, overwrite)
    about_the_run = {
        "config": source.record["config"] | {"out": remote.location_of(out)},
        "store": run_folder.store_location(source.store.path, out),
        "sources": source.record["sources"],
        "digests": source.record.get("digests", {}),
        "warnings": {"data": source.record.get("warnings", {}).get("data", [])},
    }
    with claimed(out):
        with resumable(out) as checkpoints:
            of_ban = checkpoints.about(source.record["checkpoint"], sorted(names))
            labels = source.sources.labels
            if source.sources.boxes:
                labels = _in_all_photos(source, is_needed=not all(_has_true_labels(source, names)))
            labelled = source.splits_with(labels=labels, truth=source.truth)
            narrower = _narrowed(source.model, names, labelled, of_ban)
            write_model(narrower, out, about_the_run)
        evaluate_run(Run(out, source.store.path), source.record["config"]["baselines"])
    return narrower


def _narrowed(
    model: Model, names: list[str], splits: Splits | None, checkpoints: Checkpoints | None = None
) -> Model:
    earlier, warnings = model.provenance.training.get("warnings", []), warnings_from_now()
    narrower = ban_concepts(model, names, splits, checkpoints)
    return with_warnings(narrower, list(dict.fromkeys([*earlier, *warnings()])))


def _require_room(out: Path, source: Path, overwrite: bool) -> None:
    if out.resolve() == source.resolve():
        raise CbmError(f"A ban makes a new run. Name another {argument('out')} than {source}.")
    if not overwrite and run_folder.is_run(out):
        record = Run(out).record
        is_unfinished_ban = "banned" in record and not (out / run_folder.METRICS).exists()
        if not (is_unfinished_ban and record["store"]):
            raise CbmError(f"{out} already holds a run. {another_folder()}")
    Output(out, run_folder.FILES, overwrite)
