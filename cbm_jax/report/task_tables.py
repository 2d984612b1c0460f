"""The tables of a run's other figures: of its classes or labels, and of its concepts."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from cbm_jax.data.origin import Json
from cbm_jax.report.caveats import shown_necs

TASK_FIGURES = {
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "top5_accuracy": "top-5 accuracy",
    "auroc": "AUROC",
    "average_precision": "average precision",
}
_BY_NEC = ("auroc", "average_precision", "macro_f1")


class Grid(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def task_grids(metrics: Json) -> Iterator[Grid]:
    """Those that apply to a run with this `metrics.json`. The last row of each has the means."""
    if metrics.get("multilabel"):
        yield label_grid(metrics, f"at NEC {metrics['nec']}")
    if attributes := metrics.get("attributes"):
        yield attribute_grid(attributes)


def task_figures(metrics: Json) -> dict[str, str]:
    """The figures that go with `accuracy`, by their names."""
    held = {key: metrics[key] for key in TASK_FIGURES if metrics.get(key) is not None}
    return {TASK_FIGURES[key]: _figure(key, value) for key, value in held.items()}


def label_heads(metrics: Json) -> Grid:
    """With several labels an image, each head's means over the labels."""
    columns = [(TASK_FIGURES[key], key, metrics[f"{key}_by_nec"]) for key in _BY_NEC]
    if random := metrics.get("baselines", {}).get("random"):
        columns.append(("random CBL's AUROC", "auroc", random["auroc_by_nec"]))
    rows, necs, heads = [], shown_necs(metrics), metrics.get("heads", {})
    of_solver = ["λ", "kkt"] if heads else []  # a test on another store does not repeat them
    for nec in necs:
        evidence = [""] * len(of_solver)
        if head := heads.get(nec):
            kkt = f"{head['kkt']:.2g}" + ("" if head["converged"] else " (not converged)")
            evidence = [f"{head['lam']:.2e}", kkt]
        cells = (_figure(key, by_nec.get(nec), "not reached") for _, key, by_nec in columns)
        rows.append([nec, *cells, *evidence])
    means = (
        _figure(key, fmean(by_nec[nec] for nec in necs) if set(necs) <= set(by_nec) else None)
        for _, key, by_nec in columns
    )
    rows.append(["mean", *means, *[""] * len(of_solver)])
    variant = f" ({', '.join(metrics['variant'])})" if metrics["variant"] else ""
    title = f"{metrics['method']}{variant} on the test split: means over the labels"
    return Grid(title, ["NEC", *(name for name, _, _ in columns), *of_solver], rows)


def label_grid(metrics: Json, head: str) -> Grid:
    """Each label's figures. `head` says whose they are, as in "at NEC 5"."""
    keys = ("auroc", "average_precision", "threshold", "precision", "recall", "f1")
    rows = [
        [str(row["label"]), f"{row['positives']:,}", *(_figure(key, row[key]) for key in keys)]
        for row in metrics["labels"]
    ]
    auroc, precision, f1 = (_figure(key, metrics[key]) for key in _BY_NEC)
    rows.append([f"mean of {len(rows):,}", "", auroc, precision, "", "", "", f1])
    header = ["label", "positives", "AUROC", "AP", "threshold", "precision", "recall", "F1"]
    return Grid(f"Each label {head}, by thresholds from validation", header, rows)


def attribute_grid(attributes: Json) -> Grid:
    """Each group of concepts, or lone concept, against its true labels."""

    def figures(row: Json) -> list[str]:
        return [_figure(key, row[key]) for key in ("accuracy", "macro_f1")]

    rows = [
        [row["name"], str(row["values"]), f"{row['labelled']:,}", *figures(row)]
        for row in attributes["each"]
    ]
    rows.append([f"mean of {len(rows):,}", "", "", *figures(attributes)])
    header = ["attribute", "values", "labelled", "accuracy", "macro F1"]
    return Grid("Concepts against their true labels, on the test split", header, rows)


def _figure(key: str, value: float | None, otherwise: str = "–") -> str:
    if value is None:
        return otherwise
    return f"{value:.3f}" if key in ("auroc", "average_precision", "threshold") else f"{value:.2%}"
