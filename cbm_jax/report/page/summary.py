"""The overview's tables, which the page shows without its scripts."""

from collections.abc import Iterator
from typing import NamedTuple

from cbm_jax.data.origin import Json
from cbm_jax.methods.settings import dotted
from cbm_jax.models.provenance import Provenance
from cbm_jax.report import caveats
from cbm_jax.report.findings import Fact, faithfulness_figures
from cbm_jax.report.page.names import head_phrase, without_folders
from cbm_jax.report.survey import Survey
from cbm_jax.report.tables import GATED_ROWS, LEVEL_NAMES, anec_title, percent
from cbm_jax.report.task_tables import Grid, attribute_grid, label_grid, label_heads, task_figures

_SOLVER_TERMS = (
    "λ is the penalty that left so few weights. Each classifier was solved a little denser than "
    "its NEC, and then pruned. The optimality error (kkt) would be 0 for an exact solution."
)
_GATE_TERMS = (
    "Gates open by chance, so a decision averages several draws, of which some may disagree. "
    "Matching accuracy is the share of concepts that are open just when they should be, by the "
    "class's list or by the image's true labels. The Jaccard index leaves out those rightly shut."
)
_LABEL_TERMS = (
    "A label is predicted when its probability is above its threshold. Precision is the share of "
    "those predictions that are right, recall the share of the label's images that are found, and "
    "F1 their harmonic mean. AUROC and average precision (AP) judge the order of the images at "
    "any threshold, and are 1 at best."
)
_ATTRIBUTE_TERMS = (
    "An attribute is a group of concepts of which one holds, or a lone concept that is present or "
    "absent. Macro F1 counts each of its values equally, so it is low if a rare one is missed."
)
_MEANINGS = {
    "balanced accuracy": "each class counts equally, however rare",
    "macro F1": "precision and recall together, averaged over the classes",
    "top-5 accuracy": "the true class is among the five likeliest",
    "AUROC": "how often an image of a class outscores one of another; 0.5 is chance",
}
_OF_REASONS = {
    "not_reasons": (
        "Reasons by absence",
        "of the five largest reasons, those with a negative score",
    ),
    "top5_changed": (
        "Reliance on small weights",
        "decisions that change if a class keeps only its five largest weights",
    ),
}


class CaptionedTable(NamedTuple):
    grid: Grid
    notes: list[str]


class HeadSummary(NamedTuple):
    """The parts of the overview that are drawn once for each head."""

    faithfulness: list[Fact]
    measures: list[Fact]
    labels: CaptionedTable | None


def head_summary(survey: Survey, key: str, figures: Json) -> HeadSummary:
    """`figures` are those of the head `key`, from `head_figures`."""
    judged = survey.metrics.get("faithfulness", {}) | {"true_evidence": figures["true_evidence"]}
    measures, labels = [], None
    if "labels" in figures:
        labels = CaptionedTable(label_grid(figures, head_phrase(key)), [_LABEL_TERMS])
    else:
        for name, value in task_figures(figures).items():
            measures.append(Fact(name[0].upper() + name[1:], value, _MEANINGS[name]))
    for name, (title, meaning) in _OF_REASONS.items():
        if figures.get(name) is not None:
            measures.append(Fact(title, percent(figures[name]), meaning))
    return HeadSummary(faithfulness_figures({"faithfulness": judged}), measures, labels)


def tables(metrics: Json) -> Iterator[CaptionedTable]:
    """The table that sets the heads side by side, and that of the concepts' accuracy."""
    rough = list(caveats.small_sample_notes(metrics))
    if "levels" in metrics:
        yield CaptionedTable(_levels(metrics), [*rough, _GATE_TERMS])
    else:
        notes = [*rough, *caveats.unreached_notes(metrics), _SOLVER_TERMS]
        yield CaptionedTable((label_heads if metrics.get("multilabel") else _heads)(metrics), notes)
    if attributes := metrics.get("attributes"):
        yield CaptionedTable(attribute_grid(attributes), [_ATTRIBUTE_TERMS])


def facts(survey: Survey) -> Iterator[Fact]:
    """What the run was made from."""
    provenance, metrics = survey.model.provenance, survey.metrics
    splits = {"train": "training", "val": "validation", "test": "test"}
    yield Fact("Images", ", ".join(f"{n:,} {splits[k]}" for k, n in metrics["images"].items()))
    backbone = without_folders(provenance.origin.backbone.get("model") or "given as arrays")
    yield Fact("Features", backbone, "the numbers that stand for an image")
    if patches := provenance.origin.patches:
        source = f"from {patches['mode']}" if patches["mode"] else "given as arrays"
        yield Fact("Patches", f"{patches['grid']} × {patches['grid']}, {source}")
    if detector := provenance.detector:
        model = detector.get("model")
        source = f"model-labelled by {without_folders(model)}" if model else "imported"
        yield Fact("Concept labels", source)
    if dropped := provenance.training.get("dropped_concepts"):
        yield Fact("Concepts dropped in training", f"{len(dropped):,}", "run.json names them")


def settings(provenance: Provenance) -> list[Fact]:
    """The settings that decide the model. Folders are left out, as the page may be shared."""
    deciding = {k: v for k, v in provenance.settings.items() if k in ("seed", "train", "head")}
    given = {key: value for key, value in dotted(deciding).items() if value is not None}
    return [Fact(k, without_folders(str(v))) for k, v in (given | provenance.versions).items()]


def _heads(metrics: Json) -> Grid:
    columns = {"this model": metrics}
    if "baselines" in metrics:
        columns["random concepts"] = metrics["baselines"]["random"]
    rows = []
    for nec in caveats.shown_necs(metrics):
        evidence = ["", "", ""]
        if head := metrics["heads"].get(nec):
            kkt = f"{head['kkt']:.2g}" + ("" if head["converged"] else " (not converged)")
            evidence = [f"{head['lam']:.2e}", f"{head['source_nec']:.1f}", kkt]
        scores = (percent(each["anec"].get(nec), "not reached") for each in columns.values())
        rows.append([nec, *scores, *evidence])
    if metrics["anec_avg"] is not None and len(rows) > 1:
        rows.append(["mean", *(percent(each["anec_avg"]) for each in columns.values()), "", "", ""])
    if "accuracy_dense" in metrics:
        rows.append(["dense", percent(metrics["accuracy_dense"]), *[""] * (len(columns) + 2)])
    header = ["NEC", *columns, "λ", "NEC before pruning", "optimality error"]
    return Grid(anec_title(metrics), header, rows)


def _levels(metrics: Json) -> Grid:
    levels = metrics["levels"]
    rows = [
        [name, *(percent(metrics.get(f"{key}_{level}")) for level in levels)]
        for key, name in GATED_ROWS.items()
    ]
    header = [metrics["method"], *(LEVEL_NAMES[level] for level in levels)]
    return Grid("On the test images", header, [row for row in rows if any(row[1:])])
