"""What each measure is called, how it is written, and what it means."""

from collections.abc import Iterable
from typing import NamedTuple

from cbm_jax.data.origin import Json


class Fact(NamedTuple):
    """A named figure. In the tables of measures below, `value` is how to format it."""

    title: str
    value: str
    meaning: str = ""


MEASURES = {
    "accuracy": Fact("accuracy", "{:.2%}"),
    "balanced_accuracy": Fact(
        "balanced accuracy", "{:.2%}", "each class counts equally, however rare"
    ),
    "macro_f1": Fact(
        "macro F1", "{:.2%}", "precision and recall together, averaged over the classes"
    ),
    "top5_accuracy": Fact("top-5 accuracy", "{:.2%}", "the true class is among the five likeliest"),
    "auroc": Fact(
        "AUROC", "{:.3f}", "how often an image of a class outscores one of another; 0.5 is chance"
    ),
    "average_precision": Fact("average precision", "{:.3f}"),
    "calibration_error": Fact(
        "calibration error", "{:.3f}", "the mean gap between confidence and accuracy"
    ),
    "residual_share": Fact(
        "share of the residual", "{:.1%}", "how much of a decision bypasses the concepts' scores"
    ),
    "not_reasons": Fact(
        "reasons by absence", "{:.2%}", "of the five largest reasons, those with a negative score"
    ),
    "top5_changed": Fact(
        "reliance on small weights",
        "{:.2%}",
        "decisions that change if a class keeps only its five largest weights",
    ),
    "active": Fact("gates open", "{:.2%}", "concepts in use at a time"),
    "uncertainty": Fact("draws that disagree", "{:.2%}"),
    "matching_class": Fact("matching accuracy, by class", "{:.2%}"),
    "jaccard_class": Fact("Jaccard index, by class", "{:.2%}"),
    "matching_example": Fact("matching accuracy, by example", "{:.2%}"),
    "jaccard_example": Fact("Jaccard index, by example", "{:.2%}"),
}
OF_DECISIONS = (
    *("balanced_accuracy", "macro_f1", "top5_accuracy", "auroc"),
    *("calibration_error", "residual_share"),
)
FAITHFULNESS = {
    "auc": Fact(
        "Concept AUC",
        "{:.3f}",
        "how often an image with a concept outscores one without; 0.5 is chance",
    ),
    "within_class_auc": Fact(
        "Concept AUC within a class",
        "{:.3f}",
        "the same among images of one class, where knowing the class is no help",
    ),
    "true_evidence": Fact(
        "Evidence that is true",
        "{:.1%}",
        "of the support that seen concepts give a decision, the share from those truly present",
    ),
    "true_support": Fact(
        "Support that is true",
        "{:.1%}",
        "of all that speaks for a decision, the share from concepts that are believed and present",
    ),
    "pointing": Fact(
        "Concepts placed rightly", "{:.1%}", "the model points at or near their true place"
    ),
    "pointing_centre": Fact(
        "Placed rightly by the centre", "{:.1%}", "what always pointing at the middle would get"
    ),
}


def facts(known: dict[str, Fact], figures: Json, names: Iterable[str] | None = None) -> list[Fact]:
    """Those of the `known` measures, or just of `names`, that `figures` has a value of."""
    held = [name for name in (known if names is None else names) if figures.get(name) is not None]
    return [known[name]._replace(value=known[name].value.format(figures[name])) for name in held]
