"""A run's HTML report, and its figures."""

from pathlib import Path

from cbm_jax.data import run_folder
from cbm_jax.data.entry import Record
from cbm_jax.data.files import read_json, reading_saved, staged
from cbm_jax.errors import CbmError
from cbm_jax.pipeline.reopening import Run
from cbm_jax.report.page.render import render
from cbm_jax.report.survey import Survey

_AUDITED = ("concept", "class_variance", "within_class_auc", "verdict")


def write_report(run: Run, metrics: Record) -> Path:
    """Write `report.html`, with the audit's findings if the run has been audited."""
    page = render(run.path.resolve().name, survey_of(run, metrics), _read_audit(run))
    with staged(path := run.path / run_folder.REPORT) as draft:
        draft.write_text(page, encoding="utf-8")
    return path


def survey_of(run: Run, metrics: Record) -> Survey:
    return Survey(run.model, run.record, metrics, run.sources, run.dataset.test)


def saved_metrics(run: Run) -> Record:
    method, path = run.record["config"]["method"], run.path / run_folder.METRICS
    if not path.exists():
        raise CbmError(f"{run.path} has not been tested yet. Run: cbm evaluate {run.path}")
    metrics = read_json(path)
    if not isinstance(metrics, dict) or metrics.get("method") != method:
        raise CbmError(f"{path} is not this run's. Write it again with: cbm evaluate {run.path}")
    return metrics


def _read_audit(run: Run) -> Record | None:
    if not (path := run.path / run_folder.AUDIT).exists():
        return None
    audit = read_json(path)
    with reading_saved(path):
        concepts = [{key: row[key] for key in _AUDITED} for row in audit["concepts"]]
        return {"verdict": list(audit["verdict"]), "concepts": concepts}
