"""`audit`, of a model or of a run's folder."""

from pathlib import Path

import numpy as np

from cbm_jax import devices
from cbm_jax.analyses.audit import audit_model
from cbm_jax.analyses.audit.results import Audit
from cbm_jax.data.data_splits import Splits
from cbm_jax.errors import CbmError, argument, keeping_warnings, some, warnings_from_now
from cbm_jax.io import checksums, remote
from cbm_jax.io.files import write_json
from cbm_jax.io.store.dataset import Wanted, choose_entry
from cbm_jax.io.store.entry import Entry
from cbm_jax.models.base import Model
from cbm_jax.runs import run_folder
from cbm_jax.runs.reopening import Run, open_run, refuse_run_arguments
from cbm_jax.runs.reports import refresh_report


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
    images of one class apart. `docs/audit.md` has the method.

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
    warnings = warnings_from_now()
    for role in opened.experiment.train.needs:
        if role != "features":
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
    if name is None and (run.sources.labels or "truth" in run.experiment.train.needs):
        return run.sources.labels
    names = [entry.name for entry in run.store.entries("detections", "labels")]
    if name not in names and (name or len(names) > 1):
        raise CbmError(
            f"Choose {argument('labels')} among those of {run.store.path}: {some(names, 20)}."
        )
    return choose_entry(run.store, ("detections", "labels"), Wanted(name), "use.labels")
