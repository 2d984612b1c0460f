"""The HTML report of a model or of a run, and a run's figures."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from cbm_jax.analyses.audit.results import Audit
from cbm_jax.analyses.corrections.curves import Corrections
from cbm_jax.analyses.corrections.display import plot_corrections
from cbm_jax.analyses.evaluation import evaluate, held_out_data
from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Json
from cbm_jax.data.splits import Splits
from cbm_jax.errors import CbmError, keeping_warnings, warn, warnings_from_now
from cbm_jax.io import checksums, remote
from cbm_jax.io.files import reading_saved, write_text
from cbm_jax.io.outputs import Output
from cbm_jax.io.store.sources import images_of
from cbm_jax.models.model import Model
from cbm_jax.models.names import positions
from cbm_jax.report import figures
from cbm_jax.report.decision_figure import draw_decision
from cbm_jax.report.page.render import render
from cbm_jax.report.results import plot_search, with_warnings
from cbm_jax.report.survey import Survey
from cbm_jax.runs import run_folder
from cbm_jax.runs.reopening import Run, open_run, refuse_run_arguments

_DEFAULT_CONCEPTS = 6
_AUDITED = ("concept", "class_variance", "within_class_auc", "verdict")


@remote.uploading()
@keeping_warnings()
def write_report(
    run: str | Path | Model,
    data: ConceptData | Splits | None = None,
    out: str | Path | None = None,
    *,
    audit: Audit | None = None,
    corrections: Corrections | None = None,
    store: str | Path | None = None,
) -> Path:
    """Write the HTML report, one file in which decisions can be browsed and corrected.

    Args:
        run: a model, or the folder of a tested run.
        data: for a model, its test data. With `Splits`, baselines are fitted and shown too.
        out: the file to write. For a run it is `report.html` in its folder by default.
        audit: findings to show. A run's own are shown by default.
        corrections: curves to show, from `correct`. A run's own are shown by default.
        store: where the run's store is, if it has moved.

    Returns:
        The path of the file.

    Examples:
        >>> cbm.write_report(model, test, "report.html").exists()
        True
    """
    path = None if out is None else remote.local_copy(out)
    if path and path.is_dir():
        path /= run_folder.REPORT
    if not isinstance(run, Model):
        opened = open_run(run, data, store)
        return write_run_report(opened, saved_metrics(opened), path, audit, corrections)
    refuse_run_arguments(store=store)
    if data is None or path is None:
        raise CbmError("For a model, give its test `data`, and the file to write as `out`.")
    output, warnings = Output.of_file(path), warnings_from_now()
    metrics = evaluate(run, data, baselines=isinstance(data, Splits)).to_json()
    metrics = with_warnings(metrics, [*_of_training(run), *warnings()])
    survey = Survey(run, metrics, held_out_data(run, data))
    page = render(path.stem, survey, audit.to_json() if audit else None, corrections)
    with output.replacing() as draft:
        write_text(draft / path.name, page)
    return path


def write_run_report(
    run: Run,
    metrics: Json,
    path: Path | None = None,
    audit: Audit | None = None,
    corrections: Corrections | None = None,
) -> Path:
    """Write `report.html`, with the run's warnings, and its audit and corrections if it has any."""
    own = run.path / run_folder.REPORT
    is_the_runs = path is None or path.resolve() == own.resolve()
    path = path or own
    output = Output(run.path, [own.name]) if is_the_runs else Output.of_file(path)
    warnings = dict(run.record.get("warnings", {}))
    saved: Json = {"audit": _read_audit(run), "corrections": _read_corrections(run)}
    for step, command in {"audit": "audit", "corrections": "correct"}.items():
        if saved[step] and run.is_outdated(step):
            saved[step] = None
            warnings[step] = [
                f"The results of `cbm {command}` are left out, as the true labels have changed "
                "since. Run it again."
            ]
    texts = [*_of_training(run.model), *(text for each in warnings.values() for text in each)]
    survey = survey_of(run, with_warnings(metrics, texts))
    findings = audit.to_json() if audit else saved["audit"]
    page = render(run.path.resolve().name, survey, findings, corrections or saved["corrections"])
    with output.replacing() as draft:
        write_text(draft / (own.name if is_the_runs else path.name), page)
    return path


def _of_training(model: Model) -> list[str]:
    return model.provenance.training.get("warnings", [])


def refresh_report(run: Run) -> None:
    """Write `report.html` again with the run's latest findings, if the run has been tested."""
    if run.is_outdated("evaluation"):
        warn(f"The report is not written again. {_outdated(run)}")
    elif (run.path / run_folder.METRICS).exists():
        write_run_report(run, saved_metrics(run))


def _outdated(run: Run) -> str:
    return f"The true labels or places have changed since the test. Run: cbm evaluate {run.path}"


def write_figures(
    run: Run,
    metrics: Json,
    folder: Path,
    suffix: str = "png",
    nec: int | None = None,
    image: str | None = None,
    concepts: Sequence[str] = (),
) -> list[Path]:
    """Write those of the papers' figures that the run has. `image` is a row's id."""
    survey, model = survey_of(run, metrics), run.model
    key, row = model.classifier_key(nec), _row_of(run, image)
    chosen = [at for name in concepts for at in positions(name, survey.concepts)]
    chosen = chosen or survey.by_use(key)[:_DEFAULT_CONCEPTS].tolist()
    (explanation,) = model.explain(model.inputs(run.test.with_(rows=np.array([row])), key))

    plots: dict[str, Callable[[Path], None]] = {}
    if model.heads:
        plots["anec"] = survey.results.plot
        plots["nonzero_weights"] = partial(figures.plot_nonzero_weights, survey, key)
        plots["path"] = partial(figures.plot_path, survey, model.classes.index(explanation.label))
    if search := model.provenance.training.get("search"):
        plots["sparsity"] = partial(plot_search, search)
    if (curves := _read_corrections(run)) and not run.is_outdated("corrections"):
        plots["corrections"] = partial(plot_corrections, curves)
    picture = _pictures(run, [row], "The decision is drawn without its picture").get(row)
    frame = model.provenance.origin.backbone.get("frame", "whole")
    plots["decision"] = partial(draw_decision, explanation, picture, frame)
    top_rows = survey.findings.examples.row[:, chosen].ravel().tolist()
    if pictures := _pictures(run, top_rows, "The top images are left out"):
        plots["top_images"] = partial(figures.plot_top_images, survey, chosen, pictures)

    names = [f"{name}.{suffix}" for name in plots]
    with Output(folder, names).replacing() as draft:
        for plot, name in zip(plots.values(), names, strict=True):
            plot(draft / name)
    return [folder / name for name in names]


def survey_of(run: Run, metrics: Json) -> Survey:
    splits = run.judged_splits if run.has_concepts else run.splits
    return Survey(run.model, metrics, splits.require_test())


def saved_metrics(run: Run) -> Json:
    method, path = run.record["config"]["method"], run.path / run_folder.METRICS
    again = f"move it away and run: cbm evaluate {run.path}"
    if not path.exists():
        raise CbmError(f"{run.path} has not been tested yet. Run: cbm evaluate {run.path}")
    if run.is_outdated("evaluation"):
        raise CbmError(_outdated(run))
    metrics = checksums.read_checked_json(run.path, path.name, again)
    if not isinstance(metrics, dict) or metrics.get("method") != method:
        raise CbmError(f"{path} is not this run's. To mend that, {again}")
    return run_folder.with_classifiers(metrics)


def _row_of(run: Run, image: str | None) -> int:
    first = int(run.test.rows[0])
    ids = run.store.rows["id"]
    if (row := first if image is None else ids.index(image).as_py()) < 0:
        raise CbmError(
            f"{run.store.path} has no image {image!r}. Give its id as the report shows it, such "
            f"as {ids[first].as_py()!r}."
        )
    if not run.sources.features.array("readable")[row]:
        raise CbmError(f"{image} could not be decoded, so it has no decision. Name another image.")
    return row


def _pictures(run: Run, rows: list[int], otherwise: str) -> dict[int, Image.Image]:
    """The pictures of these rows. If any cannot be opened, none and a warning."""
    try:
        return dict(zip(rows, map(images_of(run.store), rows), strict=True))
    except CbmError as error:
        warn(f"{otherwise}: {error}")
        return {}


def _read_audit(run: Run) -> Json | None:
    if not (path := run.path / run_folder.AUDIT).exists():
        return None
    audit = checksums.read_checked_json(run.path, path.name)
    with reading_saved(path):
        concepts = [{key: row[key] for key in _AUDITED} for row in audit["concepts"]]
        verdict, labels = list(audit["verdict"]), audit.get("labels")
        return {"verdict": verdict, "concepts": concepts, "labels": labels}


def _read_corrections(run: Run) -> Corrections | None:
    path = run.path / run_folder.CORRECTIONS
    if not path.exists():
        return None
    saved = checksums.read_checked_json(run.path, path.name)
    return {"overwriting": saved["accuracy"]} | saved  # until format 3, that was the default
