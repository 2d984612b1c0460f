"""What a run's metrics say of its concepts, in words that the terminal and the page share."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cbm_jax.data.origin import Json
from cbm_jax.methods import METHODS


class Fact(NamedTuple):
    title: str
    value: str
    meaning: str = ""


_FAITHFULNESS = {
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
    "pointing": Fact(
        "Concepts placed rightly", "{:.1%}", "the model points at or near their true place"
    ),
    "pointing_centre": Fact(
        "Placed rightly by the centre", "{:.1%}", "what always pointing at the middle would get"
    ),
}
_LABELS = {
    "detector": "the detector",
    "combined": "the model-made labels that it learnt from",
    "class-blind": "the model-made labels that it learnt from",
    "lists": "the classes' lists",
}
_STANDARD_ERRORS = 1.96


def baseline_warning(metrics: Json, nec: str | None = None) -> str | None:
    """Says so if a head does no better than a random concept layer, within the test's noise."""
    by_nec = "auroc_by_nec" if metrics.get("multilabel") else "anec"
    random = metrics.get("baselines", {}).get("random", {}).get(by_nec, {})
    nec = nec or str(metrics.get("nec"))
    if nec not in random or not METHODS[metrics["method"]].has_concepts:
        return None
    ours, theirs, images = metrics[by_nec][nec], random[nec], metrics["images"]["test"]
    if metrics.get("multilabel"):
        figures = f"AUROC {ours:.3f} against {theirs:.3f} at NEC {nec}"
        warning = f"This run does no better than a random concept layer ({figures})."
        return warning if ours <= theirs else None
    figures = f"{ours:.1%} against {theirs:.1%} at NEC {nec}"
    meaning = "so its accuracy is no evidence that its concepts mean anything"
    if ours <= theirs:
        return f"This run does no better than a random concept layer ({figures}), {meaning}."
    noise = math.sqrt((ours * (1 - ours) + theirs * (1 - theirs)) / images)
    if ours - theirs < _STANDARD_ERRORS * noise:
        return (
            f"This run is not clearly better than a random concept layer ({figures}, on "
            f"{images:,} test images), {meaning}."
        )
    return None


def agreement_note(metrics: Json) -> str | None:
    """The validation AUC, with the labels and the number of images that it rests on."""
    concepts = metrics.get("concepts", {})
    if concepts.get("val_auc") is None:
        return None
    source, images = metrics.get("label_source"), metrics["images"].get("val")
    labels = _LABELS.get(source or "", "the labels that it learnt from")
    count = "the" if images is None else f"{images:,}"
    caveat = ". That does not show that they are true" if source in _LABELS else ""
    return (
        f"{concepts['count']} concepts; agreement with {labels}, on {count} validation images: "
        f"mean AUC {concepts['val_auc']:.3f}, average precision "
        f"{concepts['val_average_precision']:.3f}{caveat}"
    )


def faithfulness_figures(metrics: Json) -> list[Fact]:
    """Each figure against true labels that the run has."""
    found = metrics.get("faithfulness", {})
    return [
        figure._replace(value=figure.value.format(found[key]))
        for key, figure in _FAITHFULNESS.items()
        if found.get(key) is not None
    ]


def faithfulness_notes(metrics: Json) -> Iterator[str]:
    if figures := faithfulness_figures(metrics):
        found = metrics["faithfulness"]
        concepts, images = found["concepts"], found["images"]
        yield f"Against true labels of {concepts:,} concepts in {images:,} test images:"
        yield from (f"  {figure.title}: {figure.value}" for figure in figures)
