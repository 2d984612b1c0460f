"""`correct`, of a model or of a run's folder."""

from pathlib import Path

from cbm_jax import devices
from cbm_jax.analyses.corrections import Corrections, correction_curves
from cbm_jax.analyses.evaluation import held_out_data
from cbm_jax.analyses.evidence import fit_evidence
from cbm_jax.data.data import ConceptData
from cbm_jax.data.data_splits import Splits
from cbm_jax.errors import CbmError, MissingDataError, keeping_warnings, warn, warnings_from_now
from cbm_jax.io import remote
from cbm_jax.io.files import write_json
from cbm_jax.models.base import Model, Nec
from cbm_jax.models.evidence import Evidence
from cbm_jax.report.corrections import plot_corrections
from cbm_jax.runs.reopening import open_run, refuse_run_arguments
from cbm_jax.runs.reports import refresh_report
from cbm_jax.runs.run_folder import CORRECTIONS, CORRECTIONS_PLOT, EVIDENCE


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
        whose training images have true labels, `"as_evidence"` has the same for corrections that
        are taken as evidence (see `fit_evidence`), and `"trust"` says how far they were trusted.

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
        evidence = _evidence(run, truth, nec) if isinstance(truth, Splits) else None
        return correction_curves(run, test, nec, seed, evidence, by_group)
    if isinstance(truth, ConceptData | Splits):
        raise CbmError("A run has its own test images. For other data, give cbm.load(run).")
    opened = open_run(run, None, store, truth)
    opened.output_of("corrections")
    warnings = warnings_from_now()
    splits = opened.splits_with(truth=opened.truth)
    test = splits.require_test()
    evidence = _evidence(opened.model, splits, nec)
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


def _evidence(model: Model, splits: Splits, nec: Nec) -> Evidence | None:
    """The evidence of corrections, or `None` if the training images have no true labels."""
    if splits.train.true_labels is None or model.multilabel:
        return None
    try:
        return fit_evidence(model, splits, nec)
    except MissingDataError as error:
        warn(f"Only overwriting is measured. {error}")
        return None
